"""Labels from the layout of folders, or from file names."""

import os
import re
from collections.abc import Collection

from cnncli.data.manifest import Sample, canonical, split_named
from cnncli.data.tree import Folder
from cnncli.runtime.errors import UserError, listed
from cnncli.support.progress import log
from cnncli.support.text import counted

EXPECTED_LAYOUT = """Expected one folder for each class, with or without split folders:

  photos/cat/1.jpg        photos/train/cat/1.jpg
  photos/dog/2.jpg        photos/train/dog/2.jpg
                          photos/test/cat/3.jpg

or labels in file names (cat.0.jpg), or a CSV table of file names and labels."""

_WRAPPERS = {"images", "imgs", "data", "unknown", "unlabeled", "unlabelled"}
_LABELLED_NAME = re.compile(r"([^\W\d_].*?)[._\- ]+\(?\d+\)?\.\w+")
_CAMERA_NAME = re.compile(r"(_?img|_?dsc|image|photo|pic|pxl|screen ?shot|frame|whatsapp|scan)[nf]?(\b|_|\d)", re.I)


def read_folders(tree: Folder, known: Collection[str] = ()) -> list[Sample]:
    """The labelled images in a tree: none, if its layout gives no labels.

    `known` names a model's classes, which tells a lone class folder from a wrapper.
    """
    tree = _unwrap(tree, known)
    splits = _split_folders(tree, known)
    if not splits:
        return _labelled(tree, "train", known)
    if others := [child.name for child in tree.children if child not in splits.values()]:
        log.warning(f"Left out of the data, as neither train, val nor test: {listed(others)}.")
    samples: list[Sample] = []
    for split in sorted(splits, key=lambda name: name != "train"):
        found = _labelled(_unwrap(splits[split], known, split != "train"), split, known)
        if split == "train":
            if not found:
                return []
            known = known or {sample.labels[0] for sample in found}
        elif not found:
            log.warning(f"{splits[split].path} has no labels, so it is not used. `cnn predict` can label it.")
        samples += found
    return samples


def _unwrap(folder: Folder, known: Collection[str], keep_lone_class: bool = False) -> Folder:
    """Step through folders that only wrap the next, as unzipping leaves them."""
    while len(folder.children) == 1 and canonical(folder.children[0].name) not in known:
        child = folder.children[0]
        is_wrapper = child.name == folder.name or child.name.lower() in _WRAPPERS or split_named(child.name)
        could_be_class = keep_lone_class or not child.children or bool(folder.empty)
        if (could_be_class and not is_wrapper and not _has_splits(child)) or len(folder.images) > 5:
            break
        folder = child
    return folder


def _has_splits(folder: Folder) -> bool:
    return any(split_named(child.name) == "train" for child in folder.children)


def _split_folders(tree: Folder, known: Collection[str]) -> dict[str, Folder]:
    named = [(s, c) for c in tree.children if (s := split_named(c.name)) and canonical(c.name) not in known]
    splits = dict(named)
    others = len(tree.children) - len(named)
    # Beside bus/ and car/, a lone train/ is a class.
    if len(splits) < 2 and not (named and others <= 1 and len(named[0][1].children) > 1):
        return {}
    for split, folder in named:
        if splits[split] is not folder:
            raise UserError(
                f"Both {folder.path} and {splits[split].path} look like the {split} split. "
                "Rename one, or name the folders in data.path, data.val and data.test."
            )
    return splits


def _labelled(folder: Folder, split: str, known: Collection[str]) -> list[Sample]:
    if len(folder.children) == 1 and not folder.children[0].children and not folder.images:
        only = folder.children[0]
        by_name = [] if canonical(only.name) in known else _labelled_by_name(only, split, known)
        if by_name:
            return by_name
    if not folder.children:
        own_name = canonical(folder.name)
        if own_name in known and not split_named(own_name):
            return [Sample(path, (own_name,), split) for path in folder.images]
        return _labelled_by_name(folder, split, known)
    if empty := [name for name in folder.empty if not known and not split_named(name)]:
        raise UserError(
            f"The class folder {os.path.join(folder.path, empty[0])} is empty. Fill it or remove it.\n\n"
            + EXPECTED_LAYOUT
        )
    if folder.images:
        log.warning(f"Left out, as in no class folder: {counted(len(folder.images), 'image')} in {folder.path}.")
    samples = []
    for child in folder.children:
        labels = (canonical(child.name),)
        samples += [Sample(path, labels, split, None) for path in child.images]
        for inner in child.children:
            samples += [Sample(path, labels, split, canonical(inner.name)) for path in inner.all_images()]
    return samples


def _labelled_by_name(folder: Folder, split: str, known: Collection[str]) -> list[Sample]:
    """Labels from names such as cat.0.jpg or Maine_Coon_12.jpg, if every name has one."""
    samples = []
    for path in folder.images:
        match = _LABELLED_NAME.fullmatch(os.path.basename(path))
        if not match or _CAMERA_NAME.match(match[1]):
            return []
        samples.append(Sample(path, (canonical(match[1]),), split))
    names = {sample.labels[0] for sample in samples}
    if names.isdisjoint(known) if known else not 2 <= len(names) <= len(samples) / 2:
        return []
    log.info(f"Labels come from the file names in {folder.path}.")
    return samples
