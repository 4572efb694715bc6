"""What a run is for: itself, or a sweep or a cross-validation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

OnEpoch = Callable[[dict[str, Any], float], None]  # gets the epoch's metrics, and the share of the schedule done


@dataclass(frozen=True)
class Role:
    is_part: bool = False  # trials and folds skip the export and the report
    scored: tuple[str, ...] = ("val", "test")
    on_epoch: OnEpoch | None = None
