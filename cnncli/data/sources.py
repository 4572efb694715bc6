"""From a config's `data` section to one manifest, whatever the layout."""

import os
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from cnncli.config.data import Data
from cnncli.config.data.reading import NAMED_DATA
from cnncli.data.layouts.decision.records import Request, Verdict
from cnncli.data.layouts.folders import may_be_classes
from cnncli.data.layouts.identities import guessed_groups
from cnncli.data.layouts.named import named_folder
from cnncli.data.layouts.source import read_source
from cnncli.data.layouts.tables.cells import whole_number
from cnncli.data.layouts.tables.discovery import looks_like_labels
from cnncli.data.manifest import Manifest, Sample, canonical
from cnncli.data.reading import Evidence, TableSettings
from cnncli.data.split_names import split_within
from cnncli.layers.options import ConfigError
from cnncli.runtime.errors import UserError, suggest
from cnncli.support.outputs import protect
from cnncli.support.progress import log
from cnncli.support.text import counted

TABLE_KEYS = ("images", "image_column", "label_column", "label_separator")
READING_KEYS = (*TABLE_KEYS, "labels", "subset", "tables", "split_column", "split_values")


def scan(
    data: Data,
    known: Collection[str] = (),
    trained: TableSettings | None = None,
    ignored: str | os.PathLike[str] | None = None,
) -> Manifest:
    """List the images with the labels, splits and groups that the data gives them, and log how it was read.

    Args:
        data: Where the data is, and any settings for reading it.
        known: The classes of the model that it is for.
        trained: How the table that this model was trained on was read.
        ignored: A table in the data's folder that is taken not to be there.
    """
    if data.path is None:
        raise ConfigError("`path` is required: the folder or table with the images.", "data")
    evidence = Evidence()
    request = Request(data, known, trained, os.path.abspath(ignored) if ignored else None)
    verdicts = [_read(path, "path", request, evidence) for path in data.paths]
    samples = _pooled(_as_class_folders(verdicts, data, evidence), data.paths, evidence)
    samples = _with_named_splits(samples, verdicts, request, evidence)
    for key in TABLE_KEYS:
        if getattr(data, key) and not any(verdict.used for verdict in verdicts):
            raise ConfigError("applies to label tables only, and this data has none.", "data", key)

    samples = _one_spelling(_without_excluded(samples, data, evidence), known)
    multi_label = any(verdict.multi_label for verdict in verdicts)
    declared = tuple(dict.fromkeys(label for verdict in verdicts for label in verdict.asked)) if multi_label else ()
    if multi_label:
        samples = _unasked_as_uncertain(samples, verdicts, known)
    if data.group:
        evidence.groups = [f"data.group ({data.group})"]
    else:
        groups = guessed_groups(samples, evidence)
        samples = [s if s.group == group else s._replace(group=group) for s, group in zip(samples, groups, strict=True)]
    manifest = Manifest(samples, multi_label, declared, groups_given=bool(data.group), evidence=evidence)
    reading = manifest.reading
    protect([*(sample.path for sample in samples), *filter(looks_like_labels, reading.unused)])
    log.info("\n".join(reading.found()))
    for line in reading.not_used():
        log.warning(line)
    return manifest


def locate(path: str) -> Path:
    """The folder or file that one of `data.path`'s sources stands for."""
    return named_folder(path) if path in NAMED_DATA else Path(path)


def _read(written: str, key: str, request: Request, evidence: Evidence) -> Verdict:
    path = locate(written)
    if path.exists():
        return read_source(path.absolute(), request, evidence)
    if key != "path":
        raise ConfigError(f"{path} does not exist. Give a path, or a share such as 0.1, or 0 for none.", "data", key)
    advice = suggest(path.name, [*(entry.name for entry in path.parent.glob("[!.]*")), *NAMED_DATA])
    raise ConfigError(f"{path} does not exist. {advice if advice.startswith('Did') else ''}".strip(), "data", key)


def _as_class_folders(verdicts: list[Verdict], data: Data, evidence: Evidence) -> list[Verdict]:
    """Several folders of bare images, as `cnn train photos/*` names them, are read as they would be in their parent."""
    names = [canonical(Path(path).name) for path in data.paths]
    are_heaps = all(map(os.path.isdir, data.paths)) and not any(s.is_labelled for v in verdicts for s in v.samples)
    are_classes = 1 < len(set(names)) == len(names) and may_be_classes(names) and not any(map(split_within, names))
    if not (are_heaps and are_classes) or data.labels == "none":
        return verdicts
    evidence.labels.append("the folders")
    return [
        verdict._replace(samples=[sample._replace(labels=(name,), is_labelled=True) for sample in verdict.samples])
        for verdict, name in zip(verdicts, names, strict=True)
    ]


def _with_named_splits(
    samples: list[Sample], verdicts: list[Verdict], request: Request, evidence: Evidence
) -> list[Sample]:
    """`data.val` and `data.test` replace the data's own splits. What is read for them is added to `verdicts`."""
    data = request.data
    settings = {split: value for split in ("val", "test") if (value := getattr(data, split)) is not None}
    replaced = [sample for sample in samples if sample.split in settings and sample.is_labelled]
    samples = [sample for sample in samples if sample.split not in settings]
    task = "multi" if any(verdict.multi_label for verdict in verdicts) else data.task
    for split, path in ((split, value) for split, value in settings.items() if isinstance(value, str)):
        classes = request.known or {label for sample in samples for label in sample.labels}
        held_out = data.model_copy(update={"tables": None, "task": task})
        verdicts.append(_read(path, split, Request(held_out, classes, request.trained or evidence.table), evidence))
        labelled = [sample for sample in verdicts[-1].samples if sample.is_labelled]
        if not (chosen := [sample for sample in labelled if sample.split == split] or labelled):
            raise ConfigError(f"the images in {path} have no labels. `cnn predict` can label them.", "data", split)
        taken = {sample.path for sample in chosen}
        samples = [s for s in samples if s.path not in taken] + [s._replace(split=split) for s in chosen]
        evidence.splits.append(f"data.{split}")
        evidence.unused = [file for file in evidence.unused if file != path]
    kept = {sample.path for sample in samples} if replaced else set()
    for split, count in Counter(sample.split for sample in replaced if sample.path not in kept).items():
        evidence.left_out.append(f"the data's own {count:,} {split} images, since data.{split} is set")
    return samples


def _pooled(verdicts: list[Verdict], paths: list[str], evidence: Evidence) -> list[Sample]:
    """The samples of several sources. One that is named like a split, as in `cnn train train/ test/`, is that."""
    if len(verdicts) == 1:
        return verdicts[0].samples
    pooled: dict[str, tuple[Sample, str]] = {}
    for verdict, path in zip(verdicts, paths, strict=True):
        samples = verdict.samples
        if (split := split_within(Path(path).stem)) and all(sample.split == "train" for sample in samples):
            samples = [sample._replace(split=split) for sample in samples]
            evidence.splits.append(Path(path).name)
        for sample in samples:
            earlier, source = pooled.setdefault(sample.path, (sample, path))
            if sample.is_labelled and earlier.is_labelled and set(sample.labels) != set(earlier.labels):
                raise UserError(
                    f"{source} and {path} give {sample.path} different labels. Correct one, or name only one."
                )
            if sample.is_labelled and (not earlier.is_labelled or earlier.split == "train"):
                pooled[sample.path] = sample, path
    return [sample for sample, _ in pooled.values()]


def _one_spelling(samples: list[Sample], known: Collection[str]) -> list[Sample]:
    """The labels 0 and 0.0 are the class of the folder 00000. The model's or the training split's spelling is kept."""
    counts = Counter(label for sample in samples for label in sample.labels)
    trained = Counter(label for sample in samples if sample.split == "train" for label in sample.labels)
    by_rank = [*known, *(label for own in (trained, counts) for label, _ in own.most_common())]
    spelling = {number: label for label in reversed(by_rank) if (number := whole_number(label))}
    if not known and all(map(whole_number, counts)):  # pandas writes 1.0 in a column that has a gap
        spelling |= {number: number for number, label in spelling.items() if "." in label or not label.isascii()}
    # 01 and 001 may both be classes, but 1.0 is only ever another way to write a number.
    fixed = {*known, *(label for label in trained if re.fullmatch(r"0\d+", label))}
    names = {label: spelling[number] for label in counts if (number := whole_number(label)) and label not in fixed}
    if all(label == name for label, name in names.items()):
        return samples
    return [sample._replace(labels=tuple(names.get(label, label) for label in sample.labels)) for sample in samples]


def _unasked_as_uncertain(samples: list[Sample], verdicts: list[Verdict], known: Collection[str]) -> list[Sample]:
    """A table of 0/1 columns says nothing of a label that it has no column for."""
    classes = dict.fromkeys([*sorted(known), *(label for verdict in verdicts for label in verdict.asked)])
    classes |= dict.fromkeys(label for sample in samples for label in sample.labels)
    unasked = {
        sample.path: lacking
        for verdict in verdicts
        if verdict.asked and (lacking := tuple(label for label in classes if label not in verdict.asked))
        for sample in verdict.samples
        if sample.is_labelled
    }
    return [s._replace(uncertain=s.uncertain + unasked[s.path]) if s.path in unasked else s for s in samples]


def _without_excluded(samples: list[Sample], data: Data, evidence: Evidence) -> list[Sample]:
    if not data.exclude:
        return samples
    paths = data.exclude
    if isinstance(paths, str):
        protect([paths])
        try:
            lines = Path(paths).read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
        except OSError as error:
            raise ConfigError(f"cannot read {paths}: {error.strerror}.", "data", "exclude") from None
        roots = (root if root.is_dir() else root.parent for root in map(locate, data.paths))
        starts = Path(paths).parent, *roots, Path.cwd()
        lines = [line.strip().replace("\\", "/") for line in lines if line.strip() and not line.startswith("#")]
        paths = [str(next((s / line for s in starts if (s / line).exists()), line)) for line in lines]
    excluded = {canonical(os.path.abspath(path)) for path in paths}
    protect(paths)
    kept = [sample for sample in samples if canonical(sample.path) not in excluded]
    if paths and len(kept) == len(samples):
        raise ConfigError(f"none of its paths, such as {paths[0]}, is among the images.", "data", "exclude")
    log.info(f"Left out {counted(len(samples) - len(kept), 'image')} of the {len(excluded):,} in data.exclude.")
    evidence.missing -= excluded
    return kept
