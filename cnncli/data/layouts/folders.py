"""Labels from the layout of folders, or from file names."""

import os
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from cnncli.data.manifest import Sample, canonical, split_named, split_within
from cnncli.data.tree import Folder
from cnncli.runtime.errors import UserError, listed
from cnncli.support.progress import log
from cnncli.support.text import counted

EXPECTED_LAYOUT = """Expected one folder for each class, with or without split folders:

  photos/cat/1.jpg        photos/train/cat/1.jpg
  photos/dog/2.jpg        photos/train/dog/2.jpg
                          photos/test/cat/3.jpg

or labels in file names (cat.0.jpg), or a CSV table of file names and labels."""

_WRAPPERS = {"images", "imgs", "data", "all", "unknown", "unlabeled", "unlabelled"}
_PAPERWORK = re.compile(r"docs?|assets|figures|notebooks|examples", re.I)
_UNLABELLED = re.compile(r"pred|unlabel|sample|infer", re.I)
_IMAGE_STORE = re.compile(r"(.*[\W_])?(images?|imgs?|part|batch)[\W_]*\d*", re.I)
_LABELLED_NAME = re.compile(r"([^\W\d_].*?)[._\- ]+\(?\d+\)?( ?\(\d+\)|[ -]+copy( \d+)?)?\.\w+", re.I)
_CAMERA_NAME = re.compile(r"(_?img|_?dsc|image|photo|pic|pxl|screen ?shot|frame|whatsapp|scan)[nf]?(\b|_|\d)", re.I)


def read_folders(tree: Folder, known: Collection[str] = ()) -> list[Sample]:
    """The labelled images in a tree: none, if its layout gives no labels.

    `known` names a model's classes, which tells a lone class folder from a wrapper.
    """
    tree = _unwrap(_without_paperwork(tree, known), known)
    splits = _split_folders(tree, known)
    if not splits:
        return _labelled(tree, "train", known)
    others = [child for child in tree.children if child not in splits.values()]
    if others and "train" not in splits:  # class folders, with a test folder among them
        splits["train"] = replace(tree, children=others)
    elif others:
        log.warning(f"Left out of the data, as neither train, val nor test: {listed(c.name for c in others)}.")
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


def are_mere_stores(samples: list[Sample]) -> bool:
    """Whether the folders, as `images_part_1` and `images_part_2`, only hold the images and say nothing of them."""
    return all(_IMAGE_STORE.fullmatch(labels[0]) for labels in {sample.labels for sample in samples})


def _without_paperwork(tree: Folder, known: Collection[str]) -> Folder:
    """A repository's `docs/` beside its one folder of classes is no class itself."""
    data = [child for child in tree.children if not _PAPERWORK.fullmatch(child.name) or child.name in known]
    if len(data) != 1 or len(tree.children) == 1 or len(data[0].children) < 2 or data[0].images:
        return tree
    log.warning(f"Left out, as not data: {listed(child.name for child in tree.children if child is not data[0])}.")
    return replace(tree, children=data)


def _unwrap(folder: Folder, known: Collection[str], keep_lone_class: bool = False) -> Folder:
    """LayerPlan through folders that only wrap the next, as unzipping leaves them."""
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
    """The folders that are splits. A split's name alone is not enough: train, valid and test can be classes."""
    candidates = [child for child in tree.children if canonical(child.name) not in known]
    named = [(s, c) for c in candidates if (s := split_named(c.name) or (c.children and split_within(c.name)))]
    splits = dict(named)
    others = [child.name for child in tree.children if all(child is not folder for _, folder in named)]
    if list(splits) == ["train"] and others:
        if len(splits["train"].children) < 2 and not _names_as_labels(splits["train"], ()):
            return {}
        if not all(map(_UNLABELLED.search, others)):
            raise UserError(
                f"Is {splits['train'].path} the training split, or a class beside {listed(others)}? "
                "If it is the split, name it as the data. If it is a class, rename it."
            )
    elif "train" not in splits and others and not (len(others) > 1 and "test" in splits):
        return {}
    for split, folder in named:
        if splits[split] is not folder:
            raise UserError(
                f"Both {folder.path} and {splits[split].path} look like the {split} split. "
                "Rename one, or name the folders in data.path, data.val and data.test."
            )
    return splits


def _labelled(folder: Folder, split: str, known: Collection[str]) -> list[Sample]:
    if (own_name := canonical(folder.name)) in known and not any(canonical(c.name) in known for c in folder.children):
        return [Sample(path, (own_name,), split) for path in folder.all_images()]
    if len(folder.children) < 2:
        only = folder.children[0] if folder.children and not folder.images else folder
        if canonical(only.name) not in known and (by_name := _names_as_labels(only, known)):
            log.info(f"Labels come from the file names in {only.path}.")
            return [Sample(path, (label,), split) for path, label in zip(only.images, by_name, strict=True)]
        if not folder.children:
            return []
    if empty := [name for name in folder.empty if not known and not split_named(name)]:
        raise UserError(
            f"The class folder {os.path.join(folder.path, empty[0])} is empty. Fill it or remove it.\n\n"
            + EXPECTED_LAYOUT
        )
    if folder.images:
        log.warning(f"Left out, as in no class folder: {counted(len(folder.images), 'image')} in {folder.path}.")
    if folder.without_images:
        log.warning(f"Not classes, since they hold no images: {listed(folder.without_images)}.")
    samples = []
    for child in folder.children:
        labels, is_split_inside = (canonical(child.name),), split == "train" and _has_splits(child)
        samples += [Sample(path, labels, split) for path in child.images]
        for inner in child.children:
            its_split = (is_split_inside and split_named(inner.name)) or split
            samples += [Sample(path, labels, its_split, canonical(inner.name)) for path in inner.all_images()]
    return samples


def _names_as_labels(folder: Folder, known: Collection[str]) -> list[str]:
    """A label for each image directly inside, from names such as cat.0.jpg or Maine_Coon_12.jpg; or none."""
    matches = [_LABELLED_NAME.fullmatch(os.path.basename(path)) for path in folder.images]
    names = [canonical(match[1]) for match in matches if match and not _CAMERA_NAME.match(match[1])]
    spelling = {name.casefold(): name for name, _ in reversed(Counter([*known] or names).most_common())}
    names = [spelling.get(name.casefold(), name) if len(name) > 2 else name for name in names]
    is_labelled = not set(names).isdisjoint(known) if known else 2 <= len(set(names)) <= len(names) / 2
    if not is_labelled or len(names) < len(matches) / 2:
        return []
    if len(names) < len(matches):
        odd = (p for p, match in zip(folder.images, matches, strict=True) if not match or _CAMERA_NAME.match(match[1]))
        raise UserError(
            f"Most file names in {folder.path} hold a label, but not {listed(odd, 3)}. Rename or move those."
        )
    return names
