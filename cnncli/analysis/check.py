"""Finding what is wrong with a data set, without a trained model and without changing a file."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cnncli.config import loading
from cnncli.config.defaults import PHOTO_SIZE
from cnncli.config.loading import ConfigSource, Overrides
from cnncli.config.schema import Config, Settings
from cnncli.data.dataset import named_groups, training_task
from cnncli.data.fitting import load_fitted
from cnncli.data.groups import Groups, find_groups
from cnncli.data.images import Images
from cnncli.data.manifest import Sample, encode, sorted_classes
from cnncli.data.reading import Reading
from cnncli.data.signatures import for_thumbnails, signatures_of
from cnncli.data.splits import joined, members
from cnncli.layers.options import pair
from cnncli.runtime.errors import UserError, listed
from cnncli.runtime.pixels import Preprocessing, Source, load
from cnncli.runtime.task import make_task
from cnncli.scoring.display import Displayed
from cnncli.support.text import counted, printable
from cnncli.training.resolve import Setup, data_only, resolve

KINDS = {
    "unreadable": ("unreadable files", "Training leaves these out. Replace or remove them."),
    "conflict": ("pictures under two labels", "One of the labels is wrong, or the picture fits neither."),
    "leak": (
        "leaks between splits",
        "Scores leave out what is related to a training image. Keep each group in one split.",
    ),
    "duplicate": ("duplicates", "They stay in one split and count once, but add nothing."),
    "wrong_label": ("likely wrong labels", "A model that never saw these images disagrees; look before you relabel."),
    "imbalance": ("rare classes", "Add images of them, or set `train.balance: weights`."),
}

_RARE = 0.2  # of the largest class
_MOST_DISPUTED = 0.25  # of a class; beyond that the model is likelier to be at fault than the labels
_MOST_ON_THE_PAGE, _GROUPS_ON_THE_PAGE = 60, 12


@dataclass(frozen=True)
class Finding:
    kind: str  # a key of KINDS
    paths: list[str]
    detail: str
    leave_out: list[str] = field(default_factory=list)  # those of `paths` that training is better without


@dataclass(frozen=True, repr=False)
class Checkup(Displayed):
    images: int
    classes: dict[str, int]
    findings: list[Finding]
    notes: list[str]
    related: list[list[str]]  # the paths in each group that is more than copies, the largest first
    reading: Reading
    preprocessing: Preprocessing  # these two are for showing the images
    sources: dict[str, Source]  # of those that are no files, by name

    def to_json(self) -> dict[str, Any]:
        plain = {key: getattr(self, key) for key in ("images", "classes", "findings", "notes", "related")}
        return plain | {"reading": self.reading.to_json()}

    def table(self) -> list[Sequence[object]]:
        return [("class", "images"), *self.classes.items()]

    def sentences(self) -> list[str]:
        counts = Counter(finding.kind for finding in self.findings)
        found = [f"{title.capitalize()}: {counts[kind]:,}" for kind, (title, _) in KINDS.items() if counts[kind]]
        kinds = f"in {counted(len(self.classes), 'class')}" if self.classes else "without labels"
        checked = f"Checked {counted(self.images, 'image')} {kinds}."
        if self.related:
            groups = f"{sum(map(len, self.related)):,} related images form {counted(len(self.related), 'group')}"
            checked += f" {groups}, which no automatic split parts."
        sound = "The images that were read are sound." if self.reading.unused else "Nothing is wrong with them."
        return [checked, *(found or [sound]), *self.reading.not_used(), *self.notes]

    def page(self, title: str) -> str:
        """The findings as HTML, with thumbnails."""
        from cnncli.reports.pages import render

        return render(
            "check",
            title=title,
            checkup=self,
            kinds=KINDS,
            most=_MOST_ON_THE_PAGE,
            groups=self.related[:: len(self.related) // _GROUPS_ON_THE_PAGE + 1],
        )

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
    is_data = not loading.is_config(source)
    setup: Setup[Settings] = data_only(source, changes) if is_data else resolve(source, changes)  # type: ignore[arg-type]
    manifest, data = setup.manifest, setup.config.data
    samples, is_heap = manifest.labelled or manifest.samples, not manifest.labelled
    if not is_heap:
        training_task(manifest)  # refuses what training would
    images = load_fitted(samples, for_thumbnails(data.preprocessing(PHOTO_SIZE)), data)
    readable = np.setdiff1d(np.arange(len(samples)), list(images.errors))
    classes = sorted_classes(label for sample in samples for label in sample.labels)
    task = make_task(classes, manifest.multi_label or is_heap)  # a heap's images show none of no labels
    encoded = encode(samples, task)
    counts = dict(zip(classes, task.counts(encoded[readable]).tolist(), strict=True))
    is_divided = np.isin(np.arange(len(samples)), readable) & [sample.split == "train" for sample in samples]
    signatures = signatures_of(images, named_groups(samples, data))
    groups = find_groups(signatures, strata=None if is_heap else np.where(is_divided, task.strata(encoded), -1))
    if not data.related:  # copies are still worth knowing of
        groups = replace(groups, group_id=joined(groups.copy_id, signatures["group"]))

    findings = [
        Finding("unreadable", [samples[row].path], why, [samples[row].path]) for row, why in images.errors.items()
    ]
    findings += _copy_findings(samples, images, groups.copy_id) + _group_leaks(samples, groups)
    largest = max(counts, key=counts.__getitem__, default="")
    rare = [name for name, count in counts.items() if count < _RARE * counts[largest]]
    for name in rare:
        detail = f"{name} has {counted(counts[name], 'image')}, and {largest} {counts[largest]:,}"
        findings.append(Finding("imbalance", [], detail))
    notes = _lost_detail(images, readable, setup.config)
    if cut := sorted_classes(label for row in np.flatnonzero(groups.is_cut) for label in samples[row].labels):
        notes.append(f"Nearly all images of {listed(cut)} look like one scene or series. Add others, to score on.")
    if labels and len(classes) > 1:
        from cnncli.analysis.suspects import suspect_labels

        try:
            suspects = suspect_labels(images, readable, encoded, task, groups.group_id, device)
            findings += [Finding("wrong_label", [samples[row].path], why, [samples[row].path]) for row, why in suspects]
        except UserError as error:
            notes.append(f"Labels were not checked. {error}")
    findings = _sparing(findings, samples, counts, rare, notes)
    beyond_copies = [rows for rows in _plural(groups.group_id) if np.ptp(groups.copy_id[rows])]
    related = [[samples[row].path for row in rows] for rows in beyond_copies] if data.related or data.group else []
    findings.sort(key=lambda finding: list(KINDS).index(finding.kind))
    related.sort(key=len, reverse=True)
    sources = {sample.path: sample.image for sample in samples if sample.image is not None}
    return Checkup(len(samples), counts, findings, notes, related, manifest.reading, images.preprocessing, sources)


def _plural(ids: np.ndarray) -> list[np.ndarray]:
    """The rows of each id that several have."""
    rows = np.flatnonzero(np.bincount(ids)[ids] > 1)
    return [rows[part] for part in members(ids[rows])]


def _copy_findings(samples: list[Sample], images: Images, copy_id: np.ndarray) -> list[Finding]:
    findings = []
    for copies in _plural(copy_id):
        # The one to keep comes first: a held-out copy, so that scores stay comparable, or else the largest.
        rows = sorted(copies, key=lambda row: (samples[row].split == "train", -int(images.facts["size"][row].prod())))
        paths = [samples[row].path for row in rows]
        how = "identical files" if len(set(images.facts["hash"][rows])) == 1 else "the same picture"
        labels = sorted({";".join(sorted(samples[row].labels)) for row in rows if samples[row].is_labelled})
        in_splits = sorted({samples[row].split for row in rows})
        if len(labels) > 1:
            findings.append(Finding("conflict", paths, f"{how} labelled {' and '.join(labels)}", paths))
        if len(in_splits) > 1:
            findings.append(Finding("leak", paths, f"{how} in {' and '.join(in_splits)}", paths[1:]))
        if len(labels) < 2 and len(in_splits) == 1:
            findings.append(Finding("duplicate", paths, how, paths[1:]))
    return findings


def _group_leaks(samples: list[Sample], groups: Groups) -> list[Finding]:
    """The groups that span splits, other than by being copies of one picture. Which side to keep is the user's call."""
    findings = []
    for rows in _plural(groups.group_id):
        first_of = {samples[row].split: row for row in rows[::-1]}
        if len(first_of) > 1 and np.ptp(groups.copy_id[rows]):
            names = sorted({name for row in rows if (name := samples[row].group)})
            what = f"the group {listed(names, 3)}" if names else "related pictures"
            paths = [samples[row].path for row in dict.fromkeys([*first_of.values(), *rows])]
            findings.append(Finding("leak", paths, f"{what} in {' and '.join(sorted(first_of))}"))
    return findings


def _sparing(
    findings: list[Finding], samples: list[Sample], counts: dict[str, int], rare: list[str], notes: list[str]
) -> list[Finding]:
    """The findings, without leaving out doubtful images of a class that can ill spare them. A note says so.

    A model disputes the labels of a rare or hard class far more often than they are wrong.
    """
    labels = {sample.path: sample.labels for sample in samples}
    disputed = Counter(name for f in findings if f.kind == "wrong_label" for name in labels[f.paths[0]])
    hard = [name for name, count in disputed.items() if count > _MOST_DISPUTED * counts[name]]
    protected, spared, kept = {"conflict": set(rare), "wrong_label": {*rare, *hard}}, set(), []
    for finding in findings:
        classes = protected.get(finding.kind, set())
        spared |= {name for path in finding.leave_out for name in classes.intersection(labels[path])}
        kept.append(replace(finding, leave_out=[p for p in finding.leave_out if classes.isdisjoint(labels[p])]))
    if spared:
        notes.append(f"The exclude list spares the doubtful images of {listed(sorted(spared))}: look at them yourself.")
    return kept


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
        whole = replace(images.preprocessing, height=size[1], width=size[0], color="gray")
        full = load(images.sources[row], whole).pixels[..., 0]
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
