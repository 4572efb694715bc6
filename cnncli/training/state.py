"""Where a run stands. With the tensors, this is all that a checkpoint holds."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel


class EpochRecord(BaseModel):
    """A line of metrics.jsonl. Epoch 0 is the head that was fitted on a frozen backbone."""

    epoch: int
    train_loss: float
    train_accuracy: float
    lr: float | None = None
    images_per_second: float | None = None
    seconds: float
    val_loss: float | None = None
    val_accuracy: float | None = None
    val_balanced_accuracy: float | None = None
    val_map: float | None = None

    @property
    def val_score(self) -> float:
        """The figure in which every class counts equally."""
        return self.val_map or self.val_balanced_accuracy or 0.0

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True) | {"val_loss": self.val_loss, "val_accuracy": self.val_accuracy}

    def describe(self, epochs: int | None, is_best: bool) -> str:
        name = f"Epoch {self.epoch}{f'/{epochs}' if epochs else ''}" if self.epoch else "Head"
        parts = [name, f"loss {self.train_loss:.3f}"]
        if self.val_loss is not None:
            figure = f"accuracy {self.val_accuracy:.1%}" if self.val_map is None else f"mAP {self.val_map:.3f}"
            parts += [f"val loss {self.val_loss:.3f}", f"val {figure}"]
        if self.images_per_second:
            parts.append(f"{self.images_per_second:,.0f} img/s")
        return "  ".join(
            [*parts, f"{self.seconds:.1f} s", *(["best"] if is_best and self.val_loss is not None else [])]
        )


OnEpoch = Callable[[EpochRecord, float], None]  # gets the epoch, and the share of the schedule that is done


class EpochTotals(BaseModel):
    """Sums over the steps of an unfinished epoch."""

    images: float = 0
    loss: float = 0
    hits: float = 0  # images answered right
    lr: float = 0
    seconds: float = 0


class BestEpoch(BaseModel):
    epoch: int
    score: float  # by `train.best_by`; larger is better
    loss: float  # calibrated; it breaks ties, which are common on few images


class TrainState(BaseModel):
    planned_epochs: int  # these two are what the schedule was laid out for
    planned_seconds: float | None
    progress: float = 0.0  # the share of the schedule that is done, of which the learning rate is a function
    stopped_early: bool = False  # by `train.patience`, or because the budget left no time for steps
    epoch: int = 0  # epochs done
    batch: int = 0  # batches done of the next epoch
    step: int = 0
    micro_batches: int = 1  # into which each batch is split, to save memory
    seconds: float = 0.0  # spent on this schedule until the last checkpoint
    earlier_seconds: float = 0.0  # spent on the schedules before it, if the run was extended
    totals: EpochTotals = EpochTotals()
    history: list[EpochRecord] = []
    best: BestEpoch | None = None
    epochs_since_best: int = 0

    @property
    def is_done(self) -> bool:
        return self.stopped_early or not self.planned_epochs or (self.progress >= 1 and not self.batch)
