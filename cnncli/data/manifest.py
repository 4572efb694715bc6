"""A list of labelled images, as every data layout yields it."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cnncli.data.origins import Origin
from cnncli.data.reading import Evidence, Reading, TableSettings
from cnncli.data.split_names import split_named as split_named
from cnncli.runtime.errors import UserError
from cnncli.runtime.pixels import Source
from cnncli.runtime.task import Task, make_task

SPLITS = ("train", "val", "test")


class Sample(NamedTuple):
    """One image, with whatever the data says about it."""

    path: str  # for an image that is no file, a name to show
    labels: tuple[str, ...] = ()
    split: str = "train"
    group: str | None = None
    uncertain: tuple[str, ...] = ()  # multi-label: the labels that it may or may not have
    is_labelled: bool = True  # tells an image that nobody labelled from one that shows none of the labels
    image: Source | None = None  # the image itself, if it is no file
    origin: Origin = Origin.GIVEN  # how the label came about

    @property
    def source(self) -> Source:
        return self.path if self.image is None else self.image


@dataclass(frozen=True)
class Manifest:
    samples: list[Sample]
    multi_label: bool = False
    declared: tuple[str, ...] = ()  # classes that exist even without an image, such as a table's columns
    groups_given: bool = False  # `data.group` says what the groups are; otherwise they are guessed from the data
    evidence: Evidence = field(default_factory=Evidence)

    @property
    def labelled(self) -> list[Sample]:
        return [sample for sample in self.samples if sample.is_labelled]

    @property
    def table(self) -> TableSettings | None:
        """The settings that read the label table this way again, if there is one."""
        return self.evidence.table

    @property
    def reading(self) -> Reading:
        labelled = [sample for sample in self.labelled if sample.path not in self.evidence.missing]
        return Reading(
            task="multi" if self.multi_label else "single",
            classes=sorted_classes({*self.declared, *(label for sample in labelled for label in sample.labels)}),
            splits={split: sum(sample.split == split for sample in labelled) for split in SPLITS},
            unlabelled=sum(not sample.is_labelled for sample in self.samples),
            groups=len({sample.group for sample in self.samples} - {None}),
            evidence=self.evidence,
        )

    def task(self, classes: list[str]) -> Task:
        return make_task(classes, self.multi_label)


def canonical(name: str) -> str:
    """macOS stores accents apart from their letters; names must match whichever system wrote them."""
    return unicodedata.normalize("NFC", name.strip())


def sorted_classes(names: Iterable[str]) -> list[str]:
    """In reading order, with 2 before 10."""
    return sorted(set(names), key=lambda name: (re.sub(r"\d+", lambda n: n[0].zfill(20), name), name))


def encode(samples: Sequence[Sample], task: Task) -> np.ndarray:
    """The task's targets for these samples. Classes match by name."""
    targets = []
    for sample in samples:
        try:
            targets.append(task.encode(sample.labels, sample.uncertain))
        except UserError as error:
            raise UserError(f"{sample.path}: {error}") from None
    return np.array(targets)
