"""Finding what is wrong with a data set, without a trained model and without changing a file."""

import os
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from cnncli.config import loading
from cnncli.config.defaults import PHOTO_SIZE
from cnncli.config.loading import ConfigSource, Overrides
from cnncli.config.schema import Config, Settings
from cnncli.data import lookalikes, splits
from cnncli.data.fitting import load_fitted
from cnncli.data.images import Images
from cnncli.data.manifest import Sample, encode, sorted_classes
from cnncli.layers.options import pair
from cnncli.runtime.errors import UserError
from cnncli.runtime.pixels import Preprocessing, load
from cnncli.support.text import counted, printable
from cnncli.training.resolve import Setup, data_only, resolve

KINDS = {
    "unreadable": ("unreadable files", "Training leaves these out. Replace or remove them."),
    "conflict": ("pictures under two labels", "One of the labels is wrong, or the picture fits neither."),
    "leak": ("leaks between splits", "These make the score look better than it is. Keep each picture in one split."),
    "duplicate": ("duplicates", "Resized or re-encoded copies can land on both sides of an automatic split."),
    "wrong_label": ("likely wrong labels", "A model that never saw these images disagrees; look before you relabel."),
    "imbalance": ("rare classes", "Add images of them, or set `train.balance: weights`."),
}

_RARE = 0.2  # of the largest class
_MOST_ON_THE_PAGE = 60


@dataclass(frozen=True)
class Finding:
    kind: str  # a key of KINDS
    paths: list[str]
    detail: str
    leave_out: list[str] = field(default_factory=list)  # those of `paths` that training is better without


@dataclass(frozen=True)
class Checkup:
    images: int
    classes: dict[str, int]
    findings: list[Finding]
    notes: list[str]

    def sentences(self) -> list[str]:
        counts = Counter(finding.kind for finding in self.findings)
        found = [f"{title.capitalize()}: {counts[kind]:,}" for kind, (title, _) in KINDS.items() if counts[kind]]
        checked = f"Checked {counted(self.images, 'image')} in {counted(len(self.classes), 'class')}."
        return [checked, *(found or ["Nothing is wrong with them."]), *self.notes]

    def page(self, title: str) -> str:
        """The findings as HTML, with thumbnails."""
        from cnncli.reports.pages import render

        return render("check", title=title, checkup=self, kinds=KINDS, most=_MOST_ON_THE_PAGE)

    def exclude_list(self) -> str:
        """The text of a file for `data.exclude`, with each path under its reason."""
        return "".join(f"# {f.kind}: {printable(f.detail)}\n{path}\n" for f in self.findings for path in f.leave_out)


def check(source: ConfigSource, *, overrides: Overrides = (), labels: bool = True, device: str = "auto") -> Checkup:
    """Find what is wrong with some data.

    Args:
        source: A folder or table of images, or a config.
        overrides: Settings to replace, as in `train`.
        labels: Also look for wrong labels, which takes a pretrained model and most of the time.
        device: auto, cpu, cuda, cuda:N or mps.
    """
    changes = loading.parse_overrides(overrides)
    is_data = isinstance(source, str | os.PathLike) and not loading.is_config(source)
    setup: Setup[Settings] = data_only(source, changes) if is_data else resolve(source, changes)  # type: ignore[arg-type]
    samples, data = setup.manifest.labelled, setup.config.data
    thumbnails = data.preprocessing(lookalikes.SIDE).squashed(lookalikes.SIDE)
    images = load_fitted(samples, thumbnails, data)
    readable = np.setdiff1d(np.arange(len(samples)), list(images.errors))
    classes = sorted_classes(label for sample in samples for label in sample.labels)
    encoded = encode(samples, task := setup.manifest.task(classes))
    counts = dict(zip(classes, task.counts(encoded[readable]).tolist(), strict=True))
    group_id = _copies(images, readable)

    findings = [
        Finding("unreadable", [samples[row].path], why, [samples[row].path]) for row, why in images.errors.items()
    ]
    findings += _copy_findings(samples, images, group_id)
    largest = max(counts, key=counts.__getitem__, default="")
    for name, count in counts.items():
        if count < _RARE * counts[largest]:
            findings.append(
                Finding("imbalance", [], f"{name} has {counted(count, 'image')}, and {largest} {counts[largest]:,}")
            )
    notes = _lost_detail(images, readable, setup.config)
    if labels and len(classes) > 1:
        from cnncli.analysis.suspects import suspect_labels

        try:
            suspects = suspect_labels(images, readable, encoded, task, group_id, device)
            findings += [Finding("wrong_label", [samples[row].path], why, [samples[row].path]) for row, why in suspects]
        except UserError as error:
            notes.append(f"Labels were not checked. {error}")
    return Checkup(len(samples), counts, sorted(findings, key=lambda f: list(KINDS).index(f.kind)), notes)


def _copies(images: Images, readable: np.ndarray) -> np.ndarray:
    """A number for each row, which it shares with the copies of its picture."""
    fingerprints = images.facts["fingerprint"]
    distinct = readable[np.unique(fingerprints[readable], return_index=True)[1]]
    return splits.group_ids(fingerprints.tolist(), links=lookalikes.lookalike_pairs(images, distinct))


def _copy_findings(samples: list[Sample], images: Images, group_id: np.ndarray) -> list[Finding]:
    members = defaultdict(list)
    for row in np.flatnonzero(np.bincount(group_id)[group_id] > 1).tolist():
        members[group_id[row]].append(row)
    findings = []
    for rows in members.values():
        # The one to keep comes first: a held-out copy, so that scores stay comparable, or else the largest.
        rows.sort(key=lambda row: (samples[row].split == "train", -int(images.facts["size"][row].prod())))
        paths = [samples[row].path for row in rows]
        how = "identical files" if len(set(images.facts["hash"][rows])) == 1 else "the same picture"
        labels, in_splits = (
            sorted({";".join(sorted(samples[row].labels)) for row in rows}),
            sorted({samples[row].split for row in rows}),
        )
        if len(labels) > 1:
            findings.append(Finding("conflict", paths, f"{how} labelled {' and '.join(labels)}", paths))
        if len(in_splits) > 1:
            findings.append(Finding("leak", paths, f"{how} in {' and '.join(in_splits)}", paths[1:]))
        if len(labels) == len(in_splits) == 1:
            findings.append(Finding("duplicate", paths, how, paths[1:]))
    return findings


def _lost_detail(images: Images, readable: np.ndarray, config: Settings) -> list[str]:
    """A note, if shrinking to the model's size flattens most of the edges in a typical image."""
    height, width = (
        config.input_shape[1:]
        if isinstance(config, Config) and not config.backbone
        else pair(config.data.size or PHOTO_SIZE)
    )
    kept, sizes = [], []
    for row in readable[:: max(1, len(readable) // 12)]:
        full_width, full_height = images.facts["size"][row].tolist()
        scale = min(1, 2048 / max(full_width, full_height))
        size = max(2, round(full_width * scale)), max(2, round(full_height * scale))
        full = load(images.paths[row], Preprocessing(size[1], size[0], "gray")).pixels[..., 0]
        shrunk = load(load(full, Preprocessing(height, width, "gray")).pixels, Preprocessing(size[1], size[0], "gray"))
        kept.append((_edges(shrunk.pixels[..., 0]) + 1e-6) / (_edges(full) + 1e-6))
        sizes.append((full_width, full_height))
    if not kept or np.median(kept) > 0.4 or (typical := np.median(sizes, axis=0)).prod() < 4 * height * width:
        return []
    return [
        f"Shrinking from about {typical[1]:.0f}x{typical[0]:.0f} to {height}x{width} throws away "
        f"{1 - np.median(kept):.0%} of the fine detail. If the classes differ in it, raise data.size or crop."
    ]


def _edges(grey: np.ndarray) -> float:
    return float(sum(np.abs(np.diff(grey.astype(np.int16), axis=axis)).mean() for axis in (0, 1)))
