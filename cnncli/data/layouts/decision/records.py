"""What goes into the decision, and what comes out."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from cnncli.config.data import Data
from cnncli.data.layouts.folders import may_be_classes
from cnncli.data.manifest import Sample
from cnncli.data.reading import TableSettings


@dataclass(frozen=True)
class Request:
    """What the data is read with."""

    data: Data
    known: Collection[str] = ()  # the classes of a model, or of the training split
    trained: TableSettings | None = None  # how that model's own table was read
    ignored: str | None = None  # a file that is taken not to be there


@dataclass(frozen=True)
class Layout:
    """What the folders say, before any table."""

    samples: list[Sample] = field(default_factory=list)  # the images that count even if no table lists them
    splits: Mapping[str, str | None] = field(default_factory=dict)  # by image
    labels: Mapping[str, str] = field(default_factory=dict)  # by image
    class_names: Mapping[Path, Mapping[str, str]] = field(default_factory=dict)  # files that name numbered classes

    @cached_property
    def has_classes(self) -> bool:
        """Whether the folders could well be the classes."""
        classes = set(self.labels.values())
        return len(classes) > 1 and may_be_classes(classes)


class Verdict(NamedTuple):
    samples: list[Sample]
    multi_label: bool = False
    asked: tuple[str, ...] = ()  # the labels with a 0/1 column, if all labels come from such columns
    used: frozenset[Path] = frozenset()  # the files that had a say
    uses_folders: bool = True  # whether some label comes from a folder or a file name
    has_group_column: bool = False
    has_split_column: bool = False
