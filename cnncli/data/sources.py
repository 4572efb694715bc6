"""From a config's `data` section to one manifest, whatever the layout."""

import os
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from cnncli.config.data import Data
from cnncli.config.data.reading import NAMED_DATA
from cnncli.data.layouts.archives import find_archives, read_archives
from cnncli.data.layouts.folders import EXPECTED_LAYOUT, are_mere_stores, read_folders
from cnncli.data.layouts.named import named_folder
from cnncli.data.layouts.tables import TABLE_SUFFIXES, read_table
from cnncli.data.manifest import Manifest, Sample, canonical, split_named
from cnncli.data.tree import read_tree
from cnncli.layers.options import ConfigError
from cnncli.runtime.errors import UserError, listed, suggest
from cnncli.support.progress import log
from cnncli.support.text import counted

TABLE_KEYS = ("images", "image_column", "label_column", "label_separator")


def scan(data: Data, known: Collection[str] = ()) -> Manifest:
    """List the images with their labels, and the splits and groups that the user gave them. Nothing is decoded."""
    if data.path is None:
        raise ConfigError("`path` is required: the folder or table with the images.", "data")
    manifest, from_table = _read(data.path, "path", data, known)
    samples = manifest.samples
    known = known or {label for sample in samples for label in sample.labels}
    named = {split: path for split in ("val", "test") if isinstance(path := getattr(data, split), str)}
    for split in ("val", "test"):
        own = [sample.path for sample in samples if sample.split == split]
        if own and getattr(data, split) is not None:
            samples = [sample for sample in samples if sample.split != split]
            if not any(_is_within(own[0], path) for path in named.values()):
                log.warning(f"data.{split} is set, so the data's own {len(own):,} {split} images are not used.")
    for split, path in named.items():
        task = {"task": "multi"} if manifest.multi_label else {}
        extra, is_table = _read(path, split, data.model_copy(update=task), known)
        chosen = [s for s in extra.samples if s.split == split] or extra.samples
        taken = {sample.path for sample in chosen}
        samples = [s for s in samples if s.path not in taken] + [s._replace(split=split) for s in chosen]
        from_table |= is_table
    for key in TABLE_KEYS:
        if getattr(data, key) and not from_table:
            raise ConfigError("applies to label tables only, and this data has none.", "data", key)
    return replace(manifest, samples=_without_excluded(samples, data))


def locate(path: str) -> Path:
    """The folder or table that `data.path` stands for."""
    return named_folder(path) if path in NAMED_DATA else Path(path)


def _read(written: str, key: str, data: Data, known: Collection[str]) -> tuple[Manifest, bool]:
    """A manifest, and whether it came from a table."""
    path = locate(written)
    if not path.exists():
        beside = [entry.name for entry in path.parent.glob("[!.]*")]
        advice = suggest(path.name, [*beside, *NAMED_DATA])
        if key != "path":
            raise ConfigError(
                f"{path} does not exist. Give a path, or a share such as 0.1, or 0 for none.", "data", key
            )
        raise ConfigError(f"{path} does not exist. {advice if advice.startswith('Did') else ''}".strip(), "data", key)
    if path.is_dir():
        samples = read_folders(read_tree(str(path)), known)
        tables = _tables_in(path)
        has_classes = len({sample.labels for sample in samples}) > 1 or known
        if samples and (not tables or (has_classes and not are_mere_stores(samples))):
            if tables:
                log.info(f"Labels come from the folders. To take them from {tables[0].name}, name it as the data.")
            return _grouped(Manifest(samples, data.task == "multi"), data, from_table=False), False
        if not tables and (archives := find_archives(path)):
            return _grouped(read_archives(path, archives, data), data, from_table=False), True
        if len(tables) != 1:
            choice = f" Name one of its tables instead: {listed(t.name for t in tables)}." if tables else ""
            raise UserError(f"Found no classes in {path}.{choice}\n\n{EXPECTED_LAYOUT}")
        log.info(f"Labels come from {tables[0]}.")
        for other in path.glob("*.[ct]sv"):
            if (split := split_named(other.stem)) in ("val", "test") and getattr(data, split) is None:
                log.warning(f"{other.name} is not used. If it has labels, name it in data.{split}.")
        path = tables[0]
    if archives := find_archives(path):
        return _grouped(read_archives(path, archives, data), data, from_table=False), True
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise UserError(f"{path} is neither a folder nor a CSV or TSV table.\n\n{EXPECTED_LAYOUT}")
    return _grouped(read_table(path, data), data, from_table=True), True


def _tables_in(folder: Path) -> list[Path]:
    tables = sorted(table for table in folder.glob("[!.]*") if table.suffix.lower() in (".csv", ".tsv"))
    return [table for table in tables if re.search("train|label", table.stem, re.I)] or tables


def _grouped(manifest: Manifest, data: Data, from_table: bool) -> Manifest:
    """Folders arrive with their sub-folder as the group, and tables with their group column."""
    samples = manifest.samples
    if from_table and (data.group is None or any(sample.group for sample in samples)):
        return manifest
    if data.group is None:
        return replace(manifest, samples=[s._replace(group=None) if s.group else s for s in samples])
    if data.group in ("folder", "subfolder", "sub-folder"):
        if from_table:
            samples = [sample._replace(group=os.path.dirname(sample.path)) for sample in samples]
        if not any(sample.group for sample in samples):
            raise ConfigError("no class has sub-folders to group by.", "data", "group")
        return replace(manifest, samples=samples)
    return replace(manifest, samples=[s._replace(group=_group_in_name(s, data.group)) for s in samples])


def _group_in_name(sample: Sample, pattern: str) -> str:
    name = os.path.basename(sample.path)
    try:
        match = re.search(pattern, name)
    except re.error as error:
        raise ConfigError(f"not a valid regular expression: {error}.", "data", "group") from None
    if not match:
        raise ConfigError(
            f"{pattern!r} is not a column, nor `folder`, nor a regular expression that matches {name!r}.",
            "data",
            "group",
        )
    return next(filter(None, match.groups()), match[0])


def _without_excluded(samples: list[Sample], data: Data) -> list[Sample]:
    if not data.exclude:
        return samples
    paths = data.exclude
    if isinstance(paths, str):
        try:
            lines = Path(paths).read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
        except OSError as error:
            raise ConfigError(f"cannot read {paths}: {error.strerror}.", "data", "exclude") from None
        root = locate(data.path or "")
        starts = Path(paths).parent, root if root.is_dir() else root.parent, Path.cwd()
        lines = [line.strip().replace("\\", "/") for line in lines if line.strip() and not line.startswith("#")]
        paths = [str(next((s / line for s in starts if (s / line).exists()), line)) for line in lines]
    excluded = {canonical(os.path.abspath(path)) for path in paths}
    kept = [sample for sample in samples if canonical(sample.path) not in excluded]
    if paths and len(kept) == len(samples):
        raise ConfigError(f"none of its paths, such as {paths[0]}, is among the images.", "data", "exclude")
    log.info(f"Left out {counted(len(samples) - len(kept), 'image')} of the {len(excluded):,} in data.exclude.")
    return kept


def _is_within(path: str, folder: str) -> bool:
    return path.startswith(os.path.join(folder, ""))
