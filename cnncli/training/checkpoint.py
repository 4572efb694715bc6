"""The one file from which a run goes on. Every other record of its progress is rewritten from it."""

import json
from dataclasses import asdict, dataclass

from torch import Tensor

from cnncli.nn.store import load_tensors, save_tensors
from cnncli.runs.folder import Run
from cnncli.runtime.card import Card
from cnncli.runtime.errors import UserError
from cnncli.training.schedule import Position


@dataclass(frozen=True)
class Checkpoint:
    card: Card
    position: Position
    tensors: dict[str, Tensor]

    def save(self, run: Run) -> None:
        metadata = self.card.to_metadata() | {"position": json.dumps(asdict(self.position))}
        save_tensors(run.checkpoint_file, self.tensors, metadata)


def read_checkpoint(run: Run) -> Checkpoint | None:
    if not run.checkpoint_file.exists():
        return None
    tensors, metadata = load_tensors(run.checkpoint_file)
    card = Card.from_metadata(metadata, run.checkpoint_file)
    try:
        return Checkpoint(card, Position(**json.loads(metadata["position"])), tensors)
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{run.checkpoint_file} is damaged: it does not say where training stood.") from None
