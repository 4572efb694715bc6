"""Reading one source: a folder, a table or an archive."""

import os
from dataclasses import replace
from functools import cache
from pathlib import Path

from cnncli.data.layouts import archives
from cnncli.data.layouts.decision.records import Layout, Request, Verdict
from cnncli.data.layouts.decision.verdict import decide
from cnncli.data.layouts.folders import EXPECTED_LAYOUT, FolderReader, may_be_classes
from cnncli.data.layouts.identities import BY_FOLDER, given_groups
from cnncli.data.layouts.masks import find_masks
from cnncli.data.layouts.tables.discovery import Discovery, class_name_files, discover, looks_like_labels, with_way_out
from cnncli.data.layouts.tables.finder import Finder
from cnncli.data.layouts.tables.folder_rows import read_image_rows
from cnncli.data.layouts.tables.grids import TABLE_SUFFIXES
from cnncli.data.layouts.tables.rows import Lookup, Table, read_table, stacked
from cnncli.data.manifest import Sample
from cnncli.data.reading import Evidence
from cnncli.data.split_names import folder_splits, split_within
from cnncli.data.tree import Folder, passed_over, read_tree, shared_folder
from cnncli.layers.options import ConfigError
from cnncli.runtime.errors import UserError, listed
from cnncli.runtime.formats import has_image_suffix
from cnncli.support.outputs import protect
from cnncli.support.text import counted

_FEW = 5  # so many pictures beside archives are a README's figures


def read_source(path: Path, request: Request, evidence: Evidence) -> Verdict:
    """The images at `path`, read as the `request` asks. `evidence` is told what their labels came from."""
    protect([path])
    if path.is_dir():
        verdict = _read_folder(read_tree(str(path)), request, evidence)
    elif archives.holds_folders(path):
        verdict = _read_folder(read_tree(str(archives.extract(path))), request, evidence)
    elif archives.holds_records(path):
        verdict = _read_records({path: split_within(path.name)}, request, evidence)
    elif path.suffix.lower() in TABLE_SUFFIXES:
        verdict = _read_named_table(path, request, evidence)
    else:
        kinds = "a folder nor a table (CSV, TSV, TXT, JSON lines, XLSX) nor an archive (zip, tar, npz, Parquet)"
        raise UserError(f"{path} is neither {kinds}.\n\n{EXPECTED_LAYOUT}")
    if not verdict.has_split_column and {sample.split for sample in verdict.samples} in ({"val"}, {"test"}):
        # With no other split beside it, test.csv is simply the data.
        verdict = verdict._replace(samples=[sample._replace(split="train") for sample in verdict.samples])
    group = request.data.group
    if not group or verdict.has_group_column or (group in BY_FOLDER and any(s.group for s in verdict.samples)):
        return verdict
    groups = given_groups(verdict.samples, group)
    return verdict._replace(samples=[s._replace(group=g) for s, g in zip(verdict.samples, groups, strict=True)])


def _read_folder(tree: Folder, request: Request, evidence: Evidence) -> Verdict:
    data = request.data
    if data.unlabelled and os.path.isdir(data.unlabelled) and data.unlabelled.startswith(os.path.join(tree.path, "")):
        tree = tree.without(set(read_tree(data.unlabelled).all_images()))
    zipped: list[Path] = []
    if len(tree.all_images()) <= _FEW and len(tree.children) < 2 and not data.images:
        files = [Path(file) for file in tree.all_files() if os.path.isfile(file)]
        if packed := list(filter(archives.holds_records, files)):
            evidence.unused += [str(file) for file in files if looks_like_labels(str(file)) and file not in packed]
            return _read_records(archives.one_set(packed, Path(tree.path), data, evidence), request, evidence)
        if zipped := list(filter(archives.holds_folders, files)):  # as Kaggle has train.zip beside train.csv
            unpacked = [read_tree(str(archives.extract(file))) for file in zipped]
            protect(zipped)
            rest = [file for file in tree.files if Path(file) not in zipped]
            tree = replace(tree, files=rest, children=[*tree.children, *unpacked])
    evidence.unused += [file for file in tree.all_files() if archives.is_packed(file) and Path(file) not in zipped]
    if unread := passed_over(tree.all_files()):
        evidence.left_out.append(unread)
    images = _without_masks(read_tree(data.images) if data.images else tree, evidence)
    found = Discovery() if data.labels == "none" else discover(tree, images, data, evidence, request.ignored)
    if not (found.tables or images.images or images.children):
        only = f", only {unread}" if unread else ""
        raise next(iter(found.failures), UserError(f"There are no images in {tree.path}{only}.\n\n{EXPECTED_LAYOUT}"))
    verdict = _weigh(images, found, request, evidence)
    classes = {label for sample in verdict.samples for label in sample.labels}
    if found.failures and data.labels == "auto" and not verdict.used and not may_be_classes(classes):
        raise with_way_out(found.failures[0])
    if not classes and data.labels == "auto":
        _explain_lack_of_labels(found.tables, evidence)
    used = {*verdict.used, *(file for table in verdict.used for file in found.joins.get(table, ()))}
    evidence.unused += [file for file in found.looked_at if Path(file) not in used]
    protect(used)
    return verdict


def _weigh(images: Folder, found: Discovery, request: Request, evidence: Evidence) -> Verdict:
    """Decide between the tables and the folders. What is amiss in the folders only matters if they are needed."""
    data, of_folders, objection = request.data, Evidence(), None
    samples = []
    if data.labels != "none":
        try:
            samples = FolderReader(data, request.known, of_folders).read(images)
        except UserError as error:
            objection = error
    if data.group not in BY_FOLDER and not of_folders.groups:
        samples = [sample._replace(group=None) if sample.group else sample for sample in samples]
    if found.tables or not any(sample.is_labelled for sample in samples):
        verdict = decide(found.tables, _layout(images, samples, found), request, evidence)
    else:
        verdict = Verdict(samples, data.task == "multi")
        evidence.splits += of_folders.splits
    labelled = {sample.split for sample in verdict.samples if sample.is_labelled}
    if objection and (not labelled or ("train" not in labelled and not request.known)):
        raise objection
    if verdict.uses_folders or not labelled:
        evidence.labels[:0] = of_folders.labels if verdict.uses_folders else []
        evidence.groups += of_folders.groups
        evidence.left_out += of_folders.left_out
    if data.group in BY_FOLDER and verdict.uses_folders and not any(sample.group for sample in verdict.samples):
        raise ConfigError("no class has sub-folders to group by.", "data", "group")
    return verdict


def _layout(images: Folder, by_folders: list[Sample], found: Discovery) -> Layout:
    """`by_folders` is what the folders alone gave; nothing, if they could not be read."""
    by_place = folder_splits(parts for folder, parts in images.walk() if folder.images)
    splits = {image: by_place[parts] for folder, parts in images.walk() for image in folder.images}
    if labels := {sample.path: sample.labels[0] for sample in by_folders if sample.is_labelled}:
        splits |= {s.path: s.split for s in by_folders if s.is_labelled or s.split != "train"}
    samples = by_folders or [Sample(image, is_labelled=False) for image in splits]
    return Layout(samples, splits, labels, found.class_names)


def _without_masks(tree: Folder, evidence: Evidence) -> Folder:
    if not (masks := find_masks(tree)):
        return tree
    evidence.left_out.append(f"{counted(len(masks), 'mask')}, such as {os.path.relpath(min(masks), tree.path)}")
    protect(masks)
    return tree.without(masks)


def _read_records(splits: dict[Path, str | None], request: Request, evidence: Evidence) -> Verdict:
    protect(splits)
    tables = []
    for archive, split in splits.items():
        sheet, folder = archives.unpack(archive, split, request.data)
        tables.append(read_table(sheet, split, Lookup(str(folder)), request.data, evidence))
    images = [Sample(row.image, is_labelled=False) for table in tables for row in table.rows]
    return decide(stacked(tables), Layout(images), request, evidence)


def _read_named_table(path: Path, request: Request, evidence: Evidence) -> Verdict:
    """A table that the user named gives its own rows, and no other images."""
    data = request.data
    root = data.images or _usual_place(path)
    tree = cache(lambda: _without_masks(read_tree(root), Evidence()))
    finder = Finder(root, tree)
    lookup = Lookup(root, finder)
    sheets = read_image_rows(path, finder, root, data.image_column)
    tables = stacked(
        read_table(s, split_within(s.worksheet) or split_within(path.stem), lookup, data, evidence) for s in sheets
    )
    images = sorted({row.image for table in tables for row in table.rows})
    beside = [file for file in sorted(path.parent.iterdir()) if file != path and not file.name.startswith((".", "~$"))]
    # The table's numbers stay its classes, unless a model knows them by their names.
    class_names = class_name_files([file for file in beside if file.is_file()]) if request.known else {}
    samples = [Sample(image, is_labelled=False) for image in images]
    layout = Layout(samples, _splits_by_folder(images), class_names=class_names)
    if request.known and all(Path(image).parent.name in request.known for image in images):
        layout = replace(layout, labels={image: Path(image).parent.name for image in images})
    verdict = decide(tables, layout, request, evidence)
    is_yet_to_fill = data.labels == "auto" and any(table.column("label") is not None for table in tables)
    if not (any(sample.is_labelled for sample in verdict.samples) or is_yet_to_fill or data.labels == "none"):
        # A list of files, whose folders or names give the labels.
        by_folder = FolderReader(data, request.known, of_folders := Evidence()).read(tree())
        labels = {s.path: s.labels[0] for s in by_folder if s.is_labelled and s.path in layout.splits}
        verdict = decide(tables, replace(layout, labels=labels), request, evidence)
        evidence.labels += of_folders.labels
        if not verdict.uses_folders:
            _explain_lack_of_labels(tables, evidence)
    named = {*data.paths, data.val, data.test, *map(str, verdict.used)}
    evidence.unused += [str(file) for file in beside if looks_like_labels(str(file)) and str(file) not in named]
    if unlisted := _unlisted(images, evidence):
        evidence.left_out.append(f"{counted(unlisted, 'image')} in the same folders that {path.name} does not list")
    return verdict._replace(used=verdict.used | {path}, uses_folders=False)


def _usual_place(table: Path) -> str:
    """The table's own folder; but for one in annotations/, the images/ beside that."""
    beside = table.parent.with_name("images") if table.parent.name else table.parent
    return str(beside if beside.is_dir() and not read_tree(str(table.parent)).all_images() else table.parent)


def _splits_by_folder(images: list[str]) -> dict[str, str | None]:
    folders = {folder: Path(folder).parts for folder in set(map(os.path.dirname, images))}
    shared = len(Path(shared_folder(folders)).parts)
    splits = folder_splits(parts[shared:] for parts in folders.values())
    return {image: splits[folders[os.path.dirname(image)][shared:]] for image in images}


def _unlisted(images: list[str], evidence: Evidence) -> int:
    present = set(images) - evidence.missing
    folders = set(map(os.path.dirname, present))
    names = (os.path.join(folder, name) for folder in folders for name in os.listdir(folder) if name[0] != ".")
    return sum(has_image_suffix(path) and path not in present for path in names)


def _explain_lack_of_labels(tables: list[Table], evidence: Evidence) -> None:
    for table in tables:
        if others := [repr(table.header[column]) for column in table.free if any(table.values(column))]:
            evidence.left_out.append(
                f"the columns {listed(others)} of {table.name}, whose values do not repeat as classes do "
                "(data.label_column takes one all the same)"
            )
        elif not table.free:
            evidence.left_out.append(f"{table.name}, which has no column of labels")
