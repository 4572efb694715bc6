"""The labels and classes of a session. Every change is in the file before it is here, and can be undone."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from cnncli.data.manifest import Sample, canonical, sorted_classes
from cnncli.data.origins import NO_LABELS, Origin
from cnncli.labelling.file import SEPARATOR, Label, LabelFile
from cnncli.runtime.errors import UserError
from cnncli.support.text import counted, printable

_UNDO_STEPS = 500
_LONGEST_NAME = 100
_CODES = {origin: code for code, origin in enumerate(Origin, 1)}  # 0 is an image without a label


@dataclass(frozen=True)
class _Step:
    before: dict[str, Label | None]
    after: dict[str, Label | None]
    classes: list[str]  # as they were before


@dataclass(frozen=True)
class Loss:
    """Labels that an outside edit took out of the file: on purpose, or because the editor held an older copy."""

    labels: int
    step: str  # undoing this puts them back


class Ledger:
    """The labels of `samples`, by row. Those in `file` overrule the samples' own, which the first save copies there."""

    def __init__(self, file: LabelFile, samples: Sequence[Sample], multi_label: bool = False) -> None:
        self.file, self.multi_label = file, multi_label
        self.paths = [sample.path for sample in samples]
        self.version = 0  # rises with every change
        self.loss: Loss | None = None
        self._rows = {path: row for row, path in enumerate(self.paths)}
        self._unsaved = {
            s.path: Label(s.labels, s.origin) for s in samples if s.is_labelled and s.path not in file.labels
        }
        self._steps: dict[str, _Step] = {}
        # A class keeps its number key from one session to the next, since the file keeps its order.
        self.classes = list(dict.fromkeys(name for label in file.labels.values() for name in label.classes))
        if not file.labels or any(label.origin is Origin.GIVEN for label in file.labels.values()):
            self.classes = sorted_classes(name for label in self._all().values() for name in label.classes)
        for name in self.classes:
            _refuse_bad_name(name)
        self._rebuild()

    def label(self, row: int) -> Label | None:
        """The label of the image in `row`, if it has one."""
        return self._label(self.paths[row])

    def having(self, *origins: Origin) -> np.ndarray:
        """A mask of the images whose label has one of these origins."""
        return np.array([False, *(origin in origins for origin in Origin)])[self._origins]

    def column(self, name: str) -> int:
        """Where `multi_hot` has the class `name`. Another tab may have renamed it, which is an error."""
        if name not in self.classes:
            raise UserError(f"There is no class {name!r} any more. Choose another, or add it again.")
        return self.classes.index(name)

    @property
    def unlabelled(self) -> np.ndarray:
        return self._origins == 0

    @property
    def is_all_saved(self) -> bool:
        """Whether the file has every label, the data's own included."""
        return not self._unsaved

    def refresh(self) -> None:
        """Take in what anyone else has written to the file."""
        before = self.file.labels
        if not self.file.refresh():
            return
        after = self.file.labels
        self._unsaved = {path: label for path, label in self._unsaved.items() if path not in after}
        in_use = {name for label in self._all().values() for name in label.classes}
        dropped = {name for label in before.values() for name in label.classes} - in_use
        earlier = self._steps[self.loss.step].before if self.loss and self.loss.step in self._steps else {}
        gone = {path: label for path, label in {**earlier, **before}.items() if path not in self.file.cells}
        self.loss = Loss(len(gone), self._remember(_Step(gone, dict.fromkeys(gone), self.classes))) if gone else None
        self.classes = [name for name in self.classes if name not in dropped]
        self._rebuild()

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Changes are decided and made inside this, so that they start from the file as it is now."""
        with self.file.lock():
            self.refresh()
            yield

    def write(self, changes: Mapping[int, Label | None]) -> str:
        """Save these rows' labels, where None takes one away. Returns the step, for `undo`."""
        for label in set(filter(None, changes.values())):
            for name in label.classes:
                self.column(name)
            if not self.multi_label and _is_list(label):
                raise UserError("Each image has one label. Allow several labels first.")
        return self._commit({self.paths[row]: label for row, label in changes.items()}, self.classes)

    def undo(self, step: str) -> str:
        """Take back `step`, except for the images that have changed again since. Returns the step that does so."""
        if step not in self._steps:
            raise UserError("That can no longer be undone.")
        done = self._steps.pop(step)
        if self.loss and self.loss.step == step:
            self.loss = None
        changes = {path: label for path, label in done.before.items() if self._label(path) == done.after[path]}
        in_use = {name for label in (self._all() | changes).values() if label for name in label.classes}
        made = {name for label in done.after.values() if label for name in label.classes} - in_use
        return self._commit(changes, [*done.classes, *(n for n in self.classes if n not in {*done.classes, *made})])

    def add_class(self, name: str) -> str:
        """Add the class `name` unless it is there already. Returns it as it is spelt from now on."""
        name = self._spelling(name, self.classes)
        if name not in self.classes:
            self.classes = [*self.classes, name]
            self._rebuild()
        return name

    def rename_class(self, old: str, new: str) -> str:
        """Rename `old` in every label, which merges it if `new` exists. Returns the step, for `undo`."""
        self.column(old)
        new = self._spelling(new, [name for name in self.classes if name != old])

        def renamed(names: Sequence[str]) -> tuple[str, ...]:
            return tuple(dict.fromkeys(new if name == old else name for name in names))

        changes = {
            p: label._replace(classes=renamed(label.classes))
            for p, label in self._all().items()
            if old in label.classes
        }
        is_merge = new != old and new in self.classes
        return self._commit(changes, [n for n in self.classes if n != old] if is_merge else list(renamed(self.classes)))

    def remove_class(self, name: str) -> str:
        """Remove the class `name`, which no image may have. Returns the step, for `undo`."""
        self.column(name)
        if count := sum(name in label.classes for label in self._all().values()):
            raise UserError(f"{name!r} is the label of {counted(count, 'image')}. Merge it into another class instead.")
        return self._commit({}, [other for other in self.classes if other != name])

    def allow_several(self, multi_label: bool) -> None:
        """Switch between one label for each image and, with `multi_label`, any number."""
        if not multi_label and (count := self.lists()):
            raise UserError(f"First give one label to the {counted(count, 'image')} with several, or with none.")
        self.multi_label = multi_label
        self.version += 1

    def lists(self) -> int:
        """How many labels name several classes, or none."""
        return sum(map(_is_list, self._all().values()))

    def _label(self, path: str) -> Label | None:
        return self.file.labels.get(path) or self._unsaved.get(path)

    def _all(self) -> dict[str, Label]:
        return self._unsaved | self.file.labels

    def _commit(self, changes: Mapping[str, Label | None], classes: list[str]) -> str:
        step = _Step({path: self._label(path) for path in changes}, dict(changes), self.classes)
        if changes:
            self.file.save({**self._unsaved, **changes})
            self._unsaved = {}
        self.classes = classes
        labels = set(filter(None, changes.values()))
        if classes != step.classes or any(not set(label.classes) <= set(classes) for label in labels):
            self._rebuild()
        else:
            self._encode(changes)
        return self._remember(step)

    def _remember(self, step: _Step) -> str:
        name = secrets.token_hex(8)  # not a count, or a tab from before a restart could undo another's step
        self._steps[name] = step
        if len(self._steps) > _UNDO_STEPS:
            del self._steps[next(iter(self._steps))]
        return name

    def _rebuild(self) -> None:
        labels = self._all()
        self.classes = list(dict.fromkeys([*self.classes, *(n for label in labels.values() for n in label.classes)]))
        self.multi_hot = np.zeros((len(self.paths), len(self.classes)), bool)
        self.is_checked = np.zeros(len(self.paths), bool)
        self._origins = np.zeros(len(self.paths), np.int8)
        self._encode(labels)

    def _encode(self, labels: Mapping[str, Label | None]) -> None:
        """Bring the arrays up to date."""
        rows_with: dict[Label | None, list[int]] = {}
        for path, label in labels.items():
            rows_with.setdefault(label, []).extend([self._rows[path]] if path in self._rows else [])
        for label, rows in rows_with.items():
            self.multi_hot[rows] = [label is not None and name in label.classes for name in self.classes]
            self._origins[rows] = _CODES[label.origin] if label else 0
            self.is_checked[rows] = label is not None and label.is_checked
            self.multi_label |= label is not None and _is_list(label)
        self.version += 1

    @staticmethod
    def _spelling(name: str, known: Sequence[str]) -> str:
        """Cat is the class cat, if there is one. But A and a may well be two classes."""
        name = canonical(name)
        _refuse_bad_name(name)
        return next((other for other in known if len(name) > 2 and other.casefold() == name.casefold()), name)


def _is_list(label: Label) -> bool:
    return len(label.classes) != 1 and label.origin is not Origin.UNUSABLE


def _refuse_bad_name(name: str) -> None:
    if not 0 < len(name) <= _LONGEST_NAME or name == NO_LABELS or SEPARATOR in name or printable(name) != name:
        raise UserError(
            f"{name[:_LONGEST_NAME]!r} cannot name a class. A name is one line of up to {_LONGEST_NAME} characters, "
            f"with no {SEPARATOR!r}."
        )
