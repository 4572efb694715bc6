"""Tensors on disk. Files are safetensors, so loading one never runs code from it."""

import zlib
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from cnncli.layers.base import parse_layer
from cnncli.layers.stack import LayerPlan
from cnncli.nn.builder import assemble, plan
from cnncli.nn.device import free_memory
from cnncli.runtime.card import Card
from cnncli.runtime.errors import UserError
from cnncli.support import files

_CHECKSUM = "crc32"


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
        raise UserError(f"{path} is damaged, or is a foreign file that cnn did not write ({error}).") from None
    if _CHECKSUM in metadata and metadata[_CHECKSUM] != checksum(tensors):
        raise UserError(f"{path} is damaged: its weights do not match their checksum.")
    return tensors, metadata


def checksum(tensors: Mapping[str, Tensor]) -> str:
    value = 0
    for name in sorted(tensors):
        value = zlib.crc32(tensors[name].detach().cpu().flatten().contiguous().numpy().data, value)
    return f"{value:08x}"


def save_model(path: Path, model: nn.Module, card: Card) -> None:
    save_tensors(path, model.state_dict(), card.to_metadata())


def load_model(path: Path) -> tuple[nn.Sequential, Card]:
    """The network that a file describes, with its weights, on the CPU and ready to predict."""
    tensors, metadata = load_tensors(path)
    card = Card.from_metadata(metadata, path)
    try:
        steps = steps_of(card)
        if 4 * sum(step.parameters for step in steps) > free_memory(torch.device("cpu")):
            raise UserError(f"The model in {path} is too large for this machine's free memory.")
        with torch.random.fork_rng([]):  # the first weights are overwritten, and must not use up random numbers
            model = assemble(steps)
        model.load_state_dict(tensors)
    except (ValueError, RuntimeError, LookupError, TypeError) as error:
        raise UserError(f"{path} is damaged: its weights and layers do not fit together ({error}).") from error
    return model.eval(), card


def read_card(path: Path) -> Card:
    return Card.from_metadata(load_tensors(path)[1], path)


def steps_of(card: Card) -> list[LayerPlan]:
    height, width, channels = card.preprocessing.shape
    layers = [parse_layer(layer) for layer in card.layers]
    return plan(layers, (channels, height, width), len(card.classes), card.multi_label)
