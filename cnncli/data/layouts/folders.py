"""Labels and splits from the layout of folders, or from file names."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace

from cnncli.config.data import Data
from cnncli.data.layouts.ambiguity import Ambiguous, Choice
from cnncli.data.layouts.tables.cells import IDENTITY_WORDS
from cnncli.data.manifest import Sample, canonical
from cnncli.data.reading import Evidence
from cnncli.data.split_names import split_named, split_within, splits_among
from cnncli.data.tree import Folder
from cnncli.runtime.errors import UserError, listed
from cnncli.support.text import counted

EXPECTED_LAYOUT = """Expected one folder for each class, with or without split folders:

  photos/cat/1.jpg        photos/train/cat/1.jpg
  photos/dog/2.jpg        photos/train/dog/2.jpg
                          photos/test/cat/3.jpg

or labels in file names (cat.0.jpg), or a CSV table of file names and labels."""

_WRAPPER = re.compile(r"images?|imgs?|jpe?gs?(images)?|data|all|unknown|unlabell?ed", re.I)
_PAPERWORK = re.compile(r"docs?|assets|figures|notebooks|examples", re.I)
_FOR_PREDICTION = re.compile(r"pred|unlabel|sample|infer", re.I)
# `predict --copy-to` makes the first three, and adds to a name that a class has.
_NO_CLASS = re.compile(r"(unsure|unfamiliar|no label)( \(not the class\))?|unlabell?ed|unsorted", re.I)
# Folders that say where images were put, or whose they are, and not what they show.
_STORE = re.compile(
    r"(.*[\W_])?(images?|imgs?)([\W_]*(part|batch))?[\W_]*\d+|(patient|study|fold|shard)[\W_]*\d+"
    r"|\d{3}(canon|nikon|apple|msdcf|media|gopro|olymp|_\w{4}|andro|eos\w\w|ncd\w\w)|(19|20)\d\d[-_.]\d\d([-_.]\d\d)?",
    re.I,
)
_NUMBERED = re.compile(
    rf"(.*[\W_])?({IDENTITY_WORDS}|site|hospital|cam|batch|part|lot|run|day|set|folder|fold|images?|imgs?|p|s)"
    r"[\W_]*(\d+|(?<=[\W_])[a-z]|(?-i:[A-Z]))|(.*[\W_])?(images?|imgs?)|(19|20)\d\d([-_.]?\d\d){0,2}",
    re.I,
)
_SOURCE = re.compile(rf"({IDENTITY_WORDS}|site|hospital|cam|batch|lot|day|p)[\W_]*(\d+|(?-i:[A-Z]))|\d{{4,}}", re.I)
_LABELLED_NAME = re.compile(r"([^\W\d_].*?)[._\- ]+\(?\d+\)?( ?\(\d+\)|[ -]+copy( \d+)?)?\.\w+", re.I)
_CAMERA_NAME = re.compile(r"(_?img|_?dsc|image|photo|pic|pxl|screen ?shot|frame|whatsapp|scan)[nf]?(\b|_|\d)", re.I)
_NO_CLASS_NAME = re.compile(r".*[\W_]frame|.*\d{6}.*", re.I)


def may_be_classes(names: Iterable[str]) -> bool:
    """False for folder `names` such as siteA and siteB, which are no rival to a table's labels."""
    return not all(map(_NUMBERED.fullmatch, names))


class FolderReader:
    def __init__(self, data: Data, known: Collection[str], evidence: Evidence) -> None:
        """`known` names a model's classes, which tells a lone class folder from a wrapper."""
        self.data, self.known, self.evidence = data, known, evidence

    def read(self, tree: Folder) -> list[Sample]:
        """The tree's images, unlabelled where its layout gives no label. A group is the sub-folder in a class."""
        tree = self._unwrap(self._without_paperwork(tree))
        splits = self._split_folders(tree)
        if not splits:
            return self._labelled(tree, "train")
        self.evidence.splits.append("the folders")
        others = [child for child in tree.children if all(child is not folder for folder in splits.values())]
        samples = []
        if "train" not in splits and (others or tree.images):  # class folders, with a held-out folder among them
            splits["train"] = replace(tree, children=others)
        else:
            samples = _unlabelled([*tree.images, *(image for other in others for image in other.all_images())], "train")
            if others:
                self.evidence.left_out.append(f"{listed(c.name + '/' for c in others)}, as neither train, val nor test")
        for split in sorted(splits, key=lambda name: name != "train"):
            found = self._labelled(self._unwrap(splits[split], keep_lone_class=split != "train"), split)
            if split == "train" and not self.known:
                self.known = {label for sample in found for label in sample.labels}
            samples += found
        return samples

    def _is_known(self, folder: Folder) -> bool:
        return canonical(folder.name) in self.known

    def _is_no_class(self, folder: Folder, parent: Folder) -> bool:
        """`unfamiliar/` holds what a model could not sort, but beside `familiar/` it is a class."""
        if not (match := _NO_CLASS.fullmatch(folder.name)) or self._is_known(folder):
            return False
        has_opposite = any(
            f"un{other.name}".lower() == folder.name.lower() for other in parent.children if other.images
        )
        return bool(match[2]) or not (has_opposite or self.data.labels == "folders")

    def _without_paperwork(self, tree: Folder) -> Folder:
        """A repository's `docs/` beside its one folder of classes is no class itself."""
        data = [child for child in tree.children if not _PAPERWORK.fullmatch(child.name) or self._is_known(child)]
        if len(data) != 1 or len(tree.children) == 1 or len(data[0].children) < 2 or data[0].images:
            return tree
        self.evidence.left_out.append(f"{listed(c.name + '/' for c in tree.children if c is not data[0])}, as no data")
        return replace(tree, children=data)

    def _unwrap(self, folder: Folder, keep_lone_class: bool = False) -> Folder:
        """Step through folders that only wrap the next, as unzipping leaves them."""
        while len(folder.children) == 1 and not self._is_known(child := folder.children[0]):
            is_wrapper = child.name == folder.name or _WRAPPER.fullmatch(child.name) or split_named(child.name)
            could_be_class = keep_lone_class or not child.children or any(bare.is_empty for bare in folder.bare)
            holds_known = any(map(self._is_known, child.children))
            if (could_be_class and not (is_wrapper or holds_known or _has_splits(child))) or len(folder.images) > 5:
                break
            if folder.images:
                self.evidence.left_out.append(f"{counted(len(folder.images), 'image')} in no class folder")
            folder = child
        return folder

    def _split_folders(self, tree: Folder) -> dict[str, Folder]:
        """The folders that are splits. A split's name alone is not enough: train, valid and test can be classes."""
        by_name = {child.name: child for child in tree.children if not self._is_known(child)}
        splits = splits_among(by_name)
        if len(splits) < len(tree.children) or len(set(splits.values())) < 2:  # or `test_tube` would be one
            splits = {name: split for name, split in splits.items() if split_named(name) or by_name[name].children}
        others = [child for child in tree.children if child.name not in splits]
        if others and list(splits.values()) == ["train"]:
            if not self._is_training_split(by_name[next(iter(splits))], others):
                return {}
        elif others and "train" not in splits.values():
            splits = {name: split for name, split in splits.items() if _is_held_out(by_name[name], others)}
        folders: dict[str, Folder] = {}
        for name, split in splits.items():
            if split in folders:
                raise UserError(
                    f"Both {folders[split].path} and {by_name[name].path} look like the {split} split. "
                    "Rename one, or name the folders in data.path, data.val and data.test."
                )
            folders[split] = by_name[name]
        return folders

    def _is_training_split(self, train: Folder, others: list[Folder]) -> bool:
        if len(train.children) < 2 and not _names_as_labels(train, ()):
            return False
        if all(_FOR_PREDICTION.search(other.name) or _NO_CLASS.fullmatch(other.name) for other in others):
            return True
        if self.data.labels == "folders":
            return False
        choices = Choice("path", train.path, "it is the split"), Choice("labels", "folders", "it is a class")
        names = listed(other.name for other in others)
        raise Ambiguous(f"Is {train.path} the training split, or a class beside {names}?", choices)

    def _labelled(self, folder: Folder, split: str) -> list[Sample]:
        if self._is_known(folder) and not any(map(self._is_known, folder.children)):
            self.evidence.labels.append("the folders")
            return [Sample(path, (canonical(folder.name),), split) for path in folder.all_images()]
        unsorted = [c for c in folder.children if self._is_no_class(c, folder)]
        classes = [child for child in folder.children if all(child is not other for other in unsorted)]
        rest = _unlabelled((path for child in unsorted for path in child.all_images()), split)
        if len(classes) < 2:
            only = classes[0] if classes and not folder.images else folder
            if not self._is_known(only) and (by_name := _names_as_labels(only, self.known)):
                self.evidence.labels.append("the file names")
                named = [Sample(path, (label,), split) for path, label in zip(only.images, by_name, strict=True)]
                return named + _unlabelled((path for child in only.children for path in child.all_images()), split)
        if not classes or (len(classes) == 1 and not self._is_known(classes[0]) and len(folder.images) > 5):
            return _unlabelled(folder.all_images(), split)
        if shared := self._shared_subfolders(classes):
            return rest + self._versions(folder, classes, shared, split)
        if self.data.labels == "auto" and all(_STORE.fullmatch(c.name) and not self._is_known(c) for c in classes):
            names = listed((child.name for child in classes), 2)
            self.evidence.left_out.append(f"the folder names {names} (data.labels=folders makes them classes)")
            return _unlabelled(folder.all_images(), split)
        return rest + self._class_folders(folder, classes, split)

    def _class_folders(self, folder: Folder, classes: list[Folder], split: str) -> list[Sample]:
        empty = [bare for bare in folder.bare if bare.is_empty]
        if empty := [e for e in empty if not (self.known or split_named(e.name) or _NO_CLASS.fullmatch(e.name))]:
            raise UserError(f"The class folder {empty[0].path} is empty. Fill it or remove it.\n\n{EXPECTED_LAYOUT}")
        if folder.images:
            self.evidence.left_out.append(
                f"{counted(len(folder.images), 'image')} in no class folder, in {folder.path}"
            )
        if without_images := [bare.name for bare in folder.bare if not bare.is_empty]:
            self.evidence.left_out.append(f"folders with no images: {listed(without_images)}")
        self.evidence.labels.append("the folders")
        samples = _unlabelled(folder.images, split)
        is_split_inside = split == "train" and any(map(_has_splits, classes))
        if is_split_inside:
            self.evidence.splits.append("the folders")
        for child in classes:
            labels = (canonical(child.name),)
            splits = splits_among(inner.name for inner in child.children) if is_split_inside else {}
            samples += [Sample(path, labels, split) for path in child.images]
            for inner in child.children:
                its_split, group = splits.get(inner.name, split), canonical(inner.name)
                samples += [Sample(path, labels, its_split, group) for path in inner.all_images()]
        return samples

    def _shared_subfolders(self, folders: list[Folder]) -> list[str]:
        """The names of the sub-folders that most of these folders have, if those could be the true classes."""
        if self.data.labels == "folders" or self.data.group == "folder" or any(map(self._is_known, folders)):
            return []
        inner = [_inner_names(folder) for folder in folders]
        counts = Counter(name for names in inner for name in names)
        shared = sorted(name for name, count in counts.items() if count > max(1, len(folders) / 2))
        if self.data.labels == "subfolders" or (counts and all(name in self.known for name in counts)):
            return sorted(counts)
        is_most = len(shared) > 1 and sum(counts[name] for name in shared) > counts.total() / 2
        return shared if is_most and may_be_classes(shared) else []

    def _versions(self, parent: Folder, folders: list[Folder], classes: list[str], split: str) -> list[Sample]:
        """Folders whose sub-folders have the same names are versions of one set, or sources of it."""
        names = [folder.name for folder in folders]
        # Patients, sites and batches add up to one set. Versions would put each picture in several times.
        are_sources = all(map(_SOURCE.fullmatch, names))
        if self.data.subset in names:
            self.evidence.left_out.append(
                f"{listed(name + '/' for name in names if name != self.data.subset)} (data.subset)"
            )
            folders = [folders[names.index(self.data.subset)]]
        elif self.data.labels != "subfolders" and not are_sources:
            raise Ambiguous(
                f"The folders {listed(names)} in {parent.path} each hold the same sub-folders ({listed(classes)}), "
                "so they may be versions of one set and not its classes.",
                [
                    *(Choice("subset", folder.name, f"only {folder.path}") for folder in folders[:8]),
                    Choice("labels", "subfolders", f"all of them together, with the classes {listed(classes, 3)}"),
                    Choice("labels", "folders", f"the classes are {listed(names, 3)}"),
                ],
            )
        inner = FolderReader(self.data.model_copy(update={"labels": "folders"}), classes, self.evidence)
        are_patients = len(folders) >= 5 and are_sources
        if are_patients:
            self.evidence.groups.append("the folders")
        return _unlabelled(parent.images, split) + [
            sample._replace(
                split=sample.split if split == "train" else split, group=folder.name if are_patients else None
            )
            for folder in folders
            for sample in inner.read(folder)
        ]


def _unlabelled(paths: Iterable[str], split: str) -> list[Sample]:
    return [Sample(path, (), split, is_labelled=False) for path in paths]


def _has_splits(folder: Folder) -> bool:
    return any(split_named(child.name) == "train" for child in folder.children)


def _is_held_out(folder: Folder, classes: list[Folder]) -> bool:
    """Whether a folder that is named like val or test is that, among these class folders."""
    if not _inner_names(folder).isdisjoint(canonical(other.name) for other in classes):
        return True
    return len(classes) > 1 and bool(split_named(folder.name)) and folder.name.lower() not in ("valid", "dev")


def _inner_names(folder: Folder) -> set[str]:
    """The names of a folder's sub-folders, looking through wrappers and splits."""
    names = set()
    for child in folder.children:
        is_see_through = _WRAPPER.fullmatch(child.name) or split_within(child.name) or child.name == folder.name
        names |= _inner_names(child) if is_see_through else {canonical(child.name)}
    return names


def _names_as_labels(folder: Folder, known: Collection[str]) -> list[str]:
    """A label for each image directly inside, from names such as cat.0.jpg or Maine_Coon_12.jpg; or none."""
    stems = [match[1] if (match := _LABELLED_NAME.fullmatch(os.path.basename(p))) else "" for p in folder.images]
    stems = ["" if _CAMERA_NAME.match(stem) else canonical(stem) for stem in stems]
    names = list(filter(None, stems))
    spelling = {name.casefold(): name for name, _ in reversed(Counter([*known] or names).most_common())}
    names = [spelling.get(name.casefold(), name) if len(name) > 2 else name for name in names]
    distinct = set(names)
    is_labelled = not distinct.isdisjoint(known) if known else 2 <= len(distinct) <= len(names) / 2
    if not known and all(
        _STORE.fullmatch(name) or _NO_CLASS_NAME.fullmatch(name) or split_named(name) for name in distinct
    ):
        return []
    if not is_labelled or len(names) < len(stems) / 2:
        return []
    if len(names) < len(stems):
        odd = listed((path for path, stem in zip(folder.images, stems, strict=True) if not stem), 3)
        raise UserError(
            f"Most file names in {folder.path} hold a label, but not {odd}. Rename or move those. "
            "If the names are no labels, set data.labels to none."
        )
    return names
