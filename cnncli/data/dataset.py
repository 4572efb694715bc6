"""A manifest made ready for training: decoded, cleared of unreadable files, and split."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field

import numpy as np

from cnncli.config.data import Data
from cnncli.config.data.splits import DEFAULT_VAL
from cnncli.data import splits
from cnncli.data.fitting import load_as_before, load_fitted
from cnncli.data.images import Images
from cnncli.data.layouts.folders import EXPECTED_LAYOUT
from cnncli.data.manifest import SPLITS, Manifest, Sample, encode, sorted_classes
from cnncli.runtime.errors import UserError, listed
from cnncli.runtime.pixels import Preprocessing
from cnncli.runtime.task import Task
from cnncli.support.progress import log
from cnncli.support.text import counted

_TRAIN, _VAL, _TEST, _UNUSED = range(4)


@dataclass(frozen=True)
class Earlier:
    """What an earlier run settled, and this one keeps."""

    classes: list[str] = field(default_factory=list)
    splits: Mapping[str, Set[str]] = field(default_factory=dict)  # each one's hashes and fingerprints
    is_resumed: bool = False


@dataclass(frozen=True)
class Dataset:
    """Arrays have a row for each sample. `rows` lists each split's, and unreadable images are in none."""

    samples: list[Sample]
    task: Task
    targets: np.ndarray
    images: Images
    group_id: np.ndarray  # equal for images that are identical or in one group
    rows: dict[str, np.ndarray]

    @property
    def classes(self) -> list[str]:
        return self.task.classes

    def counts(self, split: str) -> np.ndarray:
        return self.task.counts(self.targets[self.rows[split]])

    def seen(self, split: str) -> np.ndarray:
        """Which of a split's images are identical to a training image."""
        fingerprints = self.images.facts["fingerprint"]
        return np.isin(fingerprints[self.rows[split]], fingerprints[self.rows["train"]])


def training_task(manifest: Manifest, samples: list[Sample] | None = None) -> Task:
    """The task that the training images set: all of the manifest's, or only those among `samples`."""
    found = {label for s in samples or manifest.samples if s.split == "train" for label in s.labels}
    task = manifest.task(sorted_classes(found.union(manifest.declared)))
    if len(task.classes) < task.fewest_classes:
        what = f"only one class, {task.classes[0]!r}" if task.classes else "no classes"
        raise UserError(f"The training images have {what}, and a classifier needs two.\n\n{EXPECTED_LAYOUT}")
    return task


def prepare(
    manifest: Manifest, data: Data, preprocessing: Preprocessing, seed: int, earlier: Earlier | None = None
) -> Dataset:
    earlier, samples = earlier or Earlier(), manifest.labelled
    encode(
        [s for s in samples if s.split != "train"], listed_task := training_task(manifest)
    )  # refuses unknown classes
    known = {name for names in earlier.splits.values() for name in names}
    images = (
        load_as_before(samples, preprocessing, known)
        if earlier.is_resumed
        else load_fitted(samples, preprocessing, data)
    )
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

    group_id = splits.group_ids(images.facts["fingerprint"].tolist(), [sample.group for sample in samples])
    place = np.where(readable, [SPLITS.index(sample.split) for sample in samples], _UNUSED)
    _split_automatically(place, task.strata(targets), group_id, _pinned(images, group_id, earlier), data, seed)
    rows = {name: np.flatnonzero(place == number) for number, name in enumerate(SPLITS)}

    dataset = Dataset(samples, task, targets, images, group_id, rows)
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


def _pinned(images: Images, group_id: np.ndarray, earlier: Earlier) -> list[np.ndarray]:
    """For each split, the rows whose group an earlier run had in it."""
    return [np.isin(group_id, group_id[images.are_among(earlier.splits.get(split, set()))]) for split in SPLITS]


def _split_automatically(
    place: np.ndarray, stratum: np.ndarray, group_id: np.ndarray, pinned: list[np.ndarray], data: Data, seed: int
) -> None:
    """Move training images to the splits that the user gave as a share, or left to us."""
    totals = np.bincount(stratum[place == _TRAIN], minlength=int(stratum.max()) + 1)

    def hold_out(split: int, share: float | str | None) -> None:
        if isinstance(share, float) and share:
            place[(place == _TRAIN) & pinned[split] & ~pinned[_TRAIN]] = split
            present = np.bincount(stratum[place == split], minlength=len(totals))
            wanted = (np.maximum(np.rint(totals * share), totals > 1) - present).clip(0)
            free = np.flatnonzero((place == _TRAIN) & ~pinned[_TRAIN] & ~pinned[_VAL])
            place[free[splits.hold_out(stratum[free], group_id[free], wanted, [seed, split])]] = split

    val = DEFAULT_VAL if data.val is None and not (place == _VAL).any() else data.val
    if data.fold:  # decided by the seed alone, so that all folds agree
        pinned, val = [np.zeros(len(place), bool)] * 3, val if isinstance(val, float) else DEFAULT_VAL
    hold_out(_TEST, data.test)
    if data.fold:
        place[place == _TEST] = _UNUSED
        place[place == _VAL] = _TRAIN
        index, count = map(int, data.fold.split("/"))
        pool = np.flatnonzero(place == _TRAIN)
        if len(np.unique(group_id[pool])) < count:
            raise UserError(f"There are too few distinct images or groups for {count} folds.")
        place[pool[splits.folds(stratum[pool], group_id[pool], count, [seed]) == index - 1]] = _TEST
    hold_out(_VAL, val)


def _report_splits(dataset: Dataset, data: Data) -> None:
    counts = dataset.counts("train")
    if lone := [c for c, n, held in zip(dataset.classes, counts, dataset.counts("val"), strict=True) if n == 1 > held]:
        log.warning(f"Only one image of {listed(lone)}: it stays in training, so validation cannot score that class.")
    if absent := [name for name, count in zip(dataset.classes, counts, strict=True) if not count]:
        log.warning(f"No training image shows {listed(absent)}.")
    if not len(dataset.rows["val"]) and data.val != 0:
        log.warning("There are too few distinct images or groups to hold any out, so the last epoch is kept.")
    groups = {split: {dataset.samples[row].group for row in rows} - {None} for split, rows in dataset.rows.items()}
    for split in ("val", "test"):
        if copies := int(dataset.seen(split).sum()):
            log.warning(f"{counted(copies, split + ' image')}: identical to a training image, so also scored without.")
        if shared := groups[split] & groups["train"]:
            problem = (
                f"Your own train and {split} splits share the groups {listed(sorted(map(str, shared)))}, which "
                f"flatters the score. Move each group to one split, or set data.{split} to a share."
            )
            if data.group:
                raise UserError(problem)
            log.warning(problem)  # we only guessed that the column holds groups
