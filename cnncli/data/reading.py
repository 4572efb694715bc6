"""How the data was read: for the user to check, and for a later command to repeat."""

import os
from dataclasses import dataclass, field
from typing import Any, Literal

from cnncli.config.data import Data
from cnncli.runtime.errors import listed
from cnncli.support.text import counted


@dataclass(frozen=True)
class TableSettings:
    """The `data.` settings that read a table the same way again."""

    image_column: str | None = None
    label_column: str | list[str] | None = None
    label_separator: str | None = None
    is_given: bool = False  # the user chose the label column, so no other may stand in for it

    @classmethod
    def of(cls, data: Data) -> "TableSettings":
        """Those that `data` sets itself."""
        return cls(data.image_column, data.label_column, data.label_separator, bool(data.label_column))


@dataclass
class Evidence:
    """What the readers went by and what they left aside, in words. They fill it in as they go."""

    labels: list[str] = field(default_factory=list)
    splits: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)  # files that look like labels or splits
    left_out: list[str] = field(default_factory=list)  # images, folders and rows, each with the reason
    missing: set[str] = field(default_factory=set)  # images that a table lists, and that are not there
    table: TableSettings | None = None


@dataclass(frozen=True)
class Reading:
    task: Literal["single", "multi"]
    classes: list[str]
    splits: dict[str, int]  # labelled images in train, val and test, before any automatic split
    unlabelled: int
    groups: int
    evidence: Evidence

    @property
    def unused(self) -> list[str]:
        """The files that look like labels or splits, and were not used."""
        return list(dict.fromkeys(self.evidence.unused))

    def to_json(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("task", "classes", "splits", "unlabelled", "groups", "unused")}

    def lines(self) -> list[str]:
        """What was found, what it was read from, and, if anything, what was not used."""
        return [*self.found(), *self.not_used()]

    def found(self) -> list[str]:
        if not self.classes:
            return [f"Read {counted(self.unlabelled, 'image')} without labels."]
        sizes = [f"{count:,} {name}" for name, count in {**self.splits, "unlabelled": self.unlabelled}.items() if count]
        kind = counted(len(self.classes), "class") + (", multi-label" if self.task == "multi" else "")
        sources = {
            "Labels": self.evidence.labels,
            "splits": self.evidence.splits if sum(map(bool, self.splits.values())) > 1 else [],
            counted(self.groups, "group"): self.evidence.groups if self.groups else [],
        }
        origins = "; ".join(
            f"{what} from {listed(dict.fromkeys(where), 3)}" for what, where in sources.items() if where
        )
        return [f"Read {kind} ({listed(self.classes, 6)}): {', '.join(sizes)}.", *([f"{origins}."] if origins else [])]

    def not_used(self) -> list[str]:
        missing = sorted(self.evidence.missing)
        parts = [
            listed(map(os.path.basename, self.unused)),
            *dict.fromkeys(self.evidence.left_out),
            f"{counted(len(missing), 'listed image')} not found, such as {missing[0]}" if missing else "",
        ]
        return [f"Not used: {'; '.join(filter(None, parts))}."] if any(parts) else []
