"""Tensors on disk. Files are safetensors, so loading one never runs code from it."""

import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from cnncli.layers.base import LayerPlan
from cnncli.nn.device import free_memory
from cnncli.nn.familiarity import Familiarity
from cnncli.nn.network import Network
from cnncli.runtime.card import Card
from cnncli.runtime.errors import UserError, unreadable_weights
from cnncli.support import files

_CHECKSUM = "crc32"
_FAMILIARITY = "familiarity."


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    plain = {name: t.detach().to("cpu").clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    files.write(path, safetensors.torch.save(plain, metadata | {_CHECKSUM: checksum(plain)}))


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            # Copies, because Windows cannot replace a file that is still mapped.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
    except SafetensorError as error:
        raise unreadable_weights(path, error) from None
    if _CHECKSUM in metadata and metadata[_CHECKSUM] != checksum(tensors):
        raise UserError(f"{path} is damaged: its weights do not match their checksum.")
    return tensors, metadata


def checksum(tensors: Mapping[str, Tensor]) -> str:
    value = 0
    for name in sorted(tensors):
        value = zlib.crc32(tensors[name].detach().cpu().flatten().contiguous().numpy().data, value)
    return f"{value:08x}"


def save_model(path: Path, network: Network, card: Card, familiarity: Familiarity | None = None) -> None:
    beside = familiarity.state_dict(prefix=_FAMILIARITY) if familiarity else {}
    save_tensors(path, {**network.state_dict(), **beside}, card.to_metadata())


def load_weights(path: Path) -> tuple[dict[str, Tensor], Familiarity | None]:
    """The network's tensors. A model of format 1 or of an unfinished run has no familiarity."""
    tensors, _ = load_tensors(path)
    beside = {key.removeprefix(_FAMILIARITY): tensors.pop(key) for key in list(tensors) if key.startswith(_FAMILIARITY)}
    return tensors, Familiarity(**beside) if beside else None


def load_model(path: Path, plan: Callable[[], list[LayerPlan]]) -> tuple[Network, Familiarity | None]:
    """The network that `plan` gives the layers of, with a file's weights, on the CPU and ready to predict."""
    tensors, familiarity = load_weights(path)
    try:
        layers = plan()
        if 4 * sum(layer.parameters for layer in layers) > free_memory(torch.device("cpu")):
            raise UserError(f"The model in {path} is too large for this machine's free memory.")
        with torch.random.fork_rng([]):  # the first weights are overwritten, and must not use up random numbers
            network = Network(layers)
        network.load_state_dict(tensors)
    except (ValueError, RuntimeError, LookupError, TypeError) as error:
        raise UserError(f"{path} is damaged: its weights and layers do not fit together ({error}).") from error
    return network.eval(), familiarity
