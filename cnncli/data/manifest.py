"""A list of labelled images, as every data layout yields it."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cnncli.runtime.errors import UserError
from cnncli.runtime.pixels import Source
from cnncli.runtime.task import Task, make_task

SPLITS = ("train", "val", "test")

_SPLIT_NAME = re.compile(
    r"(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id(?:ation)?)?|dev)|(?P<test>test(?:ing|1)?|eval(?:uation)?))"
    r"(?:[_ -]?(?:set|data|images))?",
    re.I,
)


class Sample(NamedTuple):
    """One image, with whatever the data says about it."""

    path: str  # for an image that is no file, a name to show
    labels: tuple[str, ...] = ()
    split: str = "train"
    group: str | None = None
    uncertain: tuple[str, ...] = ()  # multi-label: the labels that it may or may not have
    is_labelled: bool = True  # tells an image that nobody labelled from one that shows none of the labels
    image: Source | None = None  # the image itself, if it is no file

    @property
    def source(self) -> Source:
        return self.path if self.image is None else self.image


@dataclass(frozen=True)
class Manifest:
    samples: list[Sample]
    multi_label: bool = False
    declared: tuple[str, ...] = ()  # classes that exist even without an image, such as a table's columns

    @property
    def labelled(self) -> list[Sample]:
        return [sample for sample in self.samples if sample.is_labelled]

    def task(self, classes: list[str]) -> Task:
        return make_task(classes, self.multi_label)


def split_named(name: str) -> str | None:
    """train, val or test, if this is one of the names that people give them."""
    match = _SPLIT_NAME.fullmatch(name.strip())
    return match.lastgroup if match else None


def split_within(name: str) -> str | None:
    """The split that a longer name mentions, as `seg_train` and `trainLabels` do."""
    words = re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", name)
    return next(filter(None, map(split_named, reversed(words))), None)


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
