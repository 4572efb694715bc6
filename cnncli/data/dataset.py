"""A manifest made ready for training: decoded, cleared of unreadable files, and split."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field

import numpy as np

from cnncli.config.data import Data
from cnncli.config.data.splits import DEFAULT_VAL
from cnncli.data import splits
from cnncli.data.fitting import load_as_before, load_fitted
from cnncli.data.groups import Exposure, Groups, find_groups
from cnncli.data.images import Images
from cnncli.data.layouts.folders import EXPECTED_LAYOUT
from cnncli.data.manifest import SPLITS, Manifest, Sample, encode, sorted_classes
from cnncli.data.origins import Origin, may_score
from cnncli.data.reading import TableSettings
from cnncli.data.signatures import NO_SIGNATURES, are_among, signatures_of
from cnncli.runtime.errors import UserError, listed
from cnncli.runtime.pixels import Preprocessing
from cnncli.runtime.task import Task
from cnncli.support.progress import log

_TRAIN, _VAL, _TEST, _UNUSED = range(4)


@dataclass(frozen=True)
class Earlier:
    """What an earlier run settled, and this one keeps."""

    classes: list[str] = field(default_factory=list)
    splits: Mapping[str, Set[str]] = field(default_factory=dict)  # each one's hashes and fingerprints
    ancestors: np.ndarray = field(default_factory=NO_SIGNATURES.copy)  # of all that earlier models were trained on
    is_resumed: bool = False  # it is this very run, so no image may change its split


@dataclass(frozen=True)
class Dataset:
    """Arrays have a row for each sample. `rows` lists each split's, and unreadable images are in none."""

    samples: list[Sample]
    task: Task
    targets: np.ndarray
    images: Images
    signatures: np.ndarray
    ancestors: np.ndarray  # the signatures of all that earlier models were trained on
    groups: Groups  # with the exposure that the ancestors alone give
    rows: dict[str, np.ndarray]
    table: TableSettings | None  # how the label table was read, if there is one

    @property
    def classes(self) -> list[str]:
        return self.task.classes

    @property
    def group_id(self) -> np.ndarray:
        return self.groups.group_id

    def counts(self, split: str) -> np.ndarray:
        return self.task.counts(self.targets[self.rows[split]])

    def groups_after_learning(self, splits: Sequence[str]) -> Groups:
        """The groups, with each image's exposure to a model that has also learnt these `splits`."""
        fingerprints, rows = self.images.facts["fingerprint"], np.concatenate([self.rows[name] for name in splits])
        return self.groups.knowing(np.isin(fingerprints, fingerprints[rows]))


def training_task(manifest: Manifest, samples: list[Sample] | None = None) -> Task:
    """The task that the training images set: all of the manifest's, or only those among `samples`."""
    found = {label for s in samples or manifest.samples if s.split == "train" for label in s.labels}
    task = manifest.task(sorted_classes(found.union(manifest.declared)))
    if len(task.classes) < task.fewest_classes:
        what = f"only one class, {task.classes[0]!r}" if task.classes else "no classes"
        raise UserError(f"The training images have {what}, and a classifier needs two.\n\n{EXPECTED_LAYOUT}")
    if samples is None:
        encode([sample for sample in manifest.labelled if sample.split != "train"], task)  # refuses unknown classes
    return task


def named_groups(samples: Sequence[Sample], data: Data) -> list[str | None]:
    """The groups that the `data` names for its `samples`. Without `data.group` they are guesses, which can be off."""
    return [sample.group if data.related or data.group else None for sample in samples]


def may_score_samples(samples: Sequence[Sample]) -> np.ndarray:
    """A mask of the `samples` that may be held out: all, unless a label file says that some were picked on purpose."""
    origins = [sample.origin for sample in samples]
    is_fair = may_score(origins)
    return is_fair if is_fair.any() else np.array([origin is Origin.CHOSEN for origin in origins])


def prepare(
    manifest: Manifest, data: Data, preprocessing: Preprocessing, seed: int, earlier: Earlier | None = None
) -> Dataset:
    earlier, samples = earlier or Earlier(), manifest.labelled
    listed_task = training_task(manifest)
    if earlier.is_resumed:
        images = load_as_before(samples, preprocessing, {name for names in earlier.splits.values() for name in names})
    else:
        images = load_fitted(samples, preprocessing, data)
    _report_unreadable(images)
    readable = np.ones(len(samples), bool)
    readable[list(images.errors)] = False
    kept = [sample for sample, is_readable in zip(samples, readable, strict=True) if is_readable]
    found = training_task(manifest, kept).classes
    if lost := set(listed_task.classes) - set(found):
        log.warning(f"No readable image is left of {listed(sorted(lost))}, so the model will not know it.")
    task = manifest.task(list(dict.fromkeys([*(name for name in earlier.classes if name in found), *found])))
    encoded = encode(kept, task)
    targets = np.zeros((len(samples), *encoded.shape[1:]), encoded.dtype)
    targets[readable] = encoded

    place = np.where(readable, [SPLITS.index(sample.split) for sample in samples], _UNUSED)
    strata, is_divided = task.strata(targets), (place == _TRAIN) | ((place == _VAL) & bool(data.fold))
    signatures = signatures_of(images, named_groups(samples, data), look=data.related)
    groups = find_groups(signatures, earlier.ancestors, np.where(is_divided, strata, -1))
    groups = groups.knowing(are_among(images.facts, earlier.ancestors))
    _Splitter(place, strata, groups, may_score_samples(samples), seed).split(data, images, earlier)
    rows = {name: np.flatnonzero(place == number) for number, name in enumerate(SPLITS)}

    dataset = Dataset(samples, task, targets, images, signatures, earlier.ancestors, groups, rows, manifest.table)
    _report_splits(dataset, data)
    return dataset


def _report_unreadable(images: Images) -> None:
    if not images.errors:
        return
    examples = [f"\n  {images.paths[row]}: {error}" for row, error in list(images.errors.items())[:5]]
    share = f"{len(images.errors):,} of {len(images.paths):,} images"
    if len(images.errors) > len(images.paths) / 10:
        raise UserError(f"{share} are unreadable, which is over a tenth. `cnn check` lists all.{''.join(examples)}")
    log.warning(f"{share} are unreadable and left out; a run lists them in unreadable.csv.{''.join(examples)}")


@dataclass(frozen=True)
class _Splitter:
    """Moves training images, in `place`, to the splits that the user gave as a share or left to us."""

    place: np.ndarray
    strata: np.ndarray
    groups: Groups
    may_score: np.ndarray
    seed: int

    def split(self, data: Data, images: Images, earlier: Earlier) -> None:
        place = self.place
        val = DEFAULT_VAL if data.val is None and not (place == _VAL).any() else data.val
        was_in = [images.are_among(earlier.splits.get(split, set())) for split in SPLITS]
        totals = self._count(place == _TRAIN)
        if data.fold:
            val = val if isinstance(val, float) else DEFAULT_VAL
            if not earlier.is_resumed:
                self._hold_out(_TEST, data.test, totals, was_in, is_resumed=False)
            place[place == _TEST] = _UNUSED
            place[place == _VAL] = _TRAIN
            if earlier.is_resumed:
                if isinstance(data.test, float):  # that share is in no fold's record
                    place[~np.any(was_in, axis=0)] = _UNUSED
                place[(place == _TRAIN) & was_in[_TEST]] = _TEST
            else:
                self._hold_out_fold(*map(int, data.fold.split("/")))
        else:
            self._hold_out(_TEST, data.test, totals, was_in, earlier.is_resumed)
        self._hold_out(_VAL, val, totals, was_in, earlier.is_resumed)

    def _hold_out(
        self, split: int, share: float | str | None, totals: np.ndarray, was_in: list[np.ndarray], is_resumed: bool
    ) -> None:
        if not (isinstance(share, float) and share):
            return
        place = self.place
        place[(place == _TRAIN) & was_in[split] & ~was_in[_TRAIN]] = split
        if is_resumed:
            return
        is_free = (place == _TRAIN) & (self.groups.exposure == Exposure.NEW) & ~self._with_their_groups(was_in[_TRAIN])
        place[is_free & self._with_their_groups(was_in[split])] = split
        is_free &= (place == _TRAIN) & ~self._with_their_groups(was_in[_VAL])
        wanted = (np.maximum(np.rint(totals * share), totals > 1) - self._count(place == split)).clip(0)
        free = np.flatnonzero(is_free & self.may_score)
        held = splits.hold_out(self.strata[free], self.groups.group_id[free], wanted, [self.seed, split])
        place[is_free & self._with_their_groups(free[held])] = split

    def _hold_out_fold(self, number: int, count: int) -> None:
        """The seed alone decides, so that all folds agree."""
        pool = np.flatnonzero((self.place == _TRAIN) & self.may_score)
        if len(np.unique(self.groups.group_id[pool])) < count:
            raise UserError(f"There are too few distinct images or groups for {count} folds.")
        fold = splits.folds(self.strata[pool], self.groups.group_id[pool], count, [self.seed])
        self.place[(self.place == _TRAIN) & self._with_their_groups(pool[fold == number - 1])] = _TEST

    def _with_their_groups(self, rows: np.ndarray) -> np.ndarray:
        return np.isin(self.groups.group_id, self.groups.group_id[rows])

    def _count(self, mask: np.ndarray) -> np.ndarray:
        return np.bincount(self.strata[mask & self.may_score], minlength=int(self.strata.max()) + 1)


def _report_splits(dataset: Dataset, data: Data) -> None:
    counts = dataset.counts("train")
    if lone := [c for c, n, held in zip(dataset.classes, counts, dataset.counts("val"), strict=True) if n == 1 > held]:
        log.warning(f"Only one image of {listed(lone)}: it stays in training, so validation cannot score that class.")
    if absent := [name for name, count in zip(dataset.classes, counts, strict=True) if not count]:
        log.warning(f"No training image shows {listed(absent)}.")
    if not len(dataset.rows["val"]) and data.val != 0:
        log.warning("There are too few distinct images or groups to hold any out, so the last epoch is kept.")
    if found := dataset.groups.take(np.concatenate(list(dataset.rows.values()))).sentence():
        log.info(f"{found}. No automatic split parts a group; `cnn check` shows some.")
    if not data.group:
        return  # the scores leave out what straddles a split, and say so
    named = {split: {dataset.samples[row].group for row in rows} - {None} for split, rows in dataset.rows.items()}
    for split in ("val", "test"):
        if shared := named[split] & named["train"]:
            raise UserError(
                f"Your own train and {split} splits share the groups {listed(sorted(map(str, shared)))}, which "
                f"flatters the score. Move each group to one split, or set data.{split} to a share."
            )
