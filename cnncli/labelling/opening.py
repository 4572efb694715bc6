"""From the user's data and label file to a session, and from a session to the command that trains on it."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from cnncli.config.data import Data
from cnncli.config.data.pixels import PixelOptions
from cnncli.data.cache import cache_folder
from cnncli.data.manifest import Manifest, Sample
from cnncli.data.sources import scan
from cnncli.data.split_names import split_named
from cnncli.labelling.file import LabelFile
from cnncli.labelling.ledger import Ledger
from cnncli.labelling.pool import Pool
from cnncli.labelling.session import Session
from cnncli.runtime.errors import UserError
from cnncli.support.progress import log
from cnncli.support.text import command, counted


def open_session(data: Data, labels: Path) -> Session:
    """A session on the images of `data`, whose labels are kept in the file `labels`. It has no features yet."""
    if labels.suffix.lower() != ".csv" or labels.is_dir():
        raise UserError(f"The labels go to a CSV file, so --labels cannot be {labels}.")
    if labels.exists() and [os.path.realpath(path) for path in data.paths] == [os.path.realpath(labels)]:
        manifest = Manifest([Sample(path, is_labelled=False) for path in LabelFile(labels).cells])
    else:
        manifest = scan(data, ignored=labels)
    if not manifest.samples:
        raise UserError(f"There are no images in {', '.join(data.paths)}.")
    if any(sample.image is not None for sample in manifest.samples):
        raise UserError("A label file names image files, and this data holds arrays. Save them as images first.")
    cache = os.path.join(os.path.abspath(cache_folder()), "datasets", "")
    if any(sample.path.startswith(cache) for sample in manifest.samples):
        raise UserError("A label file names image files, and these exist only in the cache. Unpack the data first.")
    return new_session(manifest.samples, labels, data, manifest.multi_label or data.task == "multi")


def new_session(samples: Sequence[Sample], labels: Path, data: Data, multi_label: bool = False) -> Session:
    """Like `open_session`, for `samples` that have been read from `data`. `multi_label` allows several labels."""
    by_path = {sample.path: sample for sample in samples}
    file = LabelFile(labels, by_path)
    if file.labels and by_path.keys().isdisjoint(file.cells):
        raise UserError(
            f"{labels} has the labels of other images, such as {file.name_of(next(iter(file.labels)))}.\n"
            "  To keep these apart, name another file with --labels.\n"
            "  To label them together, name both folders: cnn label OLD NEW"
        )
    pool = Pool(_as_the_file_has_them(list(by_path.values()), file), file.name_of, data)
    return Session(pool, Ledger(file, pool.samples, multi_label))


def train_command(session: Session) -> str | None:
    """The command that trains on the labels of `session`, or None while they have too few classes."""
    ledger, data = session.ledger, session.pool.data
    if ledger.multi_hot.any(axis=0).sum() < (1 if ledger.multi_label else 2):
        return None
    sources, settings = data.paths, data.model_dump(exclude_defaults=True, exclude={"path"})
    if ledger.is_all_saved:
        sources, settings = (
            [str(ledger.file.path)],
            {k: v for k, v in settings.items() if k in PixelOptions.model_fields},
        )
    if ledger.multi_label and not ledger.lists():  # the labels themselves do not show it
        settings["task"] = "multi"
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in settings.items()}
    options = [word for key, value in values.items() for word in ("--set", f"data.{key}={value}")]
    return command("cnn", "train", *map(_shortened, sources), *options)


def _as_the_file_has_them(samples: list[Sample], file: LabelFile) -> list[Sample]:
    """The samples with the file's splits and groups, and without those of the data's labels that it cannot take."""
    in_file = {name for label in file.labels.values() for name in label.classes}
    in_data = {name for sample in samples for name in sample.labels}
    # As when the folders are named after trips, and an earlier session was told to ignore them.
    is_foreign = bool(in_file and in_data and in_file.isdisjoint(in_data))
    if is_foreign:
        log.info(f"{file.path.name} has other classes than the data, so only its labels are used.")
    if uncertain := sum(bool(sample.uncertain) and sample.path not in file.labels for sample in samples):
        log.warning(f"A label file cannot say 'uncertain', which leaves {counted(uncertain, 'image')} to label again.")

    def settled(sample: Sample) -> Sample:
        if is_foreign or sample.uncertain:
            sample = sample._replace(labels=(), is_labelled=False)
        if (cells := file.cells.get(sample.path)) and ("split" in cells or "group" in cells):
            return sample._replace(split=split_named(cells.get("split", "")) or "train", group=cells.get("group"))
        return sample

    return list(map(settled, samples))


def _shortened(path: str) -> str:
    short = os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else path
    return os.path.join(os.curdir, short) if short.startswith("-") else short
