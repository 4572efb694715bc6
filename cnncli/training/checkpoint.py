"""The one file from which a run goes on. Every other record of its progress is rewritten from it."""

from dataclasses import dataclass

from torch import Tensor

from cnncli.nn.store import load_tensors, save_tensors
from cnncli.runs.folder import Run
from cnncli.runtime.card import Card
from cnncli.runtime.errors import UserError
from cnncli.runtime.upgrade import STATE_KEY, upgrade
from cnncli.training.state import TrainState

StateDict = dict[str, dict[str, Tensor]]  # the tensors of the model, the optimizer, the average and the scaler


@dataclass(frozen=True)
class Checkpoint:
    card: Card
    state: TrainState
    tensors: StateDict

    def save(self, run: Run) -> None:
        flat = {f"{part}.{name}": tensor for part, tensors in self.tensors.items() for name, tensor in tensors.items()}
        save_tensors(run.checkpoint_file, flat, self.card.to_metadata() | {STATE_KEY: self.state.model_dump_json()})
        run.starting_file.unlink(missing_ok=True)


def read_checkpoint(run: Run) -> Checkpoint | None:
    if not run.checkpoint_file.exists():
        return None
    flat, metadata = load_tensors(run.checkpoint_file)
    card = Card.from_metadata(metadata, run.checkpoint_file)
    tensors: StateDict = {}
    for key, tensor in flat.items():
        part, _, name = key.partition(".")
        tensors.setdefault(part, {})[name] = tensor
    try:
        return Checkpoint(card, TrainState.model_validate_json(upgrade(metadata)[STATE_KEY]), tensors)
    except (KeyError, ValueError):
        raise UserError(f"{run.checkpoint_file} is damaged: it does not say where training stood.") from None
