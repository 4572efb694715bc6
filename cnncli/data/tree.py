"""Finding the images under a folder."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cnncli.runtime.errors import UserError, listed
from cnncli.runtime.formats import is_image_file, is_picture_like
from cnncli.support.files import PARTIAL
from cnncli.support.outputs import protect
from cnncli.support.progress import log
from cnncli.support.text import counted

MAX_DEPTH = 100

_SYSTEM_NAMES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
_OF_A_BUNDLE = {"model.onnx", "predictor", "reference.json", "reference.png"}
_OUR_PICTURE = re.compile(r"(preview|robustness|explain-.*|similar-.*)\.(png|jpe?g)")


@dataclass(frozen=True)
class Folder:
    path: str
    images: list[str]  # those directly inside
    files: list[str] = field(default_factory=list)  # the other files directly inside
    children: list["Folder"] = field(default_factory=list)  # the folders with images somewhere below
    bare: list["Folder"] = field(default_factory=list)  # and those with none

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def is_empty(self) -> bool:
        return not (self.images or self.files or self.children or self.bare)

    def walk(self, parents: tuple[str, ...] = ()) -> Iterator[tuple["Folder", tuple[str, ...]]]:
        """This folder and all below it, each with the folder names that lead to it from here."""
        yield self, parents
        for child in (*self.children, *self.bare):
            yield from child.walk((*parents, child.name))

    def all_images(self) -> list[str]:
        return [image for folder, _ in self.walk() for image in folder.images]

    def all_files(self) -> list[str]:
        return [file for folder, _ in self.walk() for file in folder.files]

    def without(self, images: set[str]) -> "Folder":
        """The tree less these images, and less the folders that held nothing else."""
        children = [child.without(images) for child in self.children]
        return replace(
            self,
            images=[image for image in self.images if image not in images],
            children=[child for child in children if child.images or child.children],
            bare=[*self.bare, *(child for child in children if not (child.images or child.children or child.is_empty))],
        )


class _Listing(NamedTuple):
    images: list[str]
    files: list[str]
    folders: list[str]


def read_tree(path: str, ancestors: tuple[str, ...] = ()) -> Folder:
    """Everything under the folder `path`. `ancestors` are the real paths above it, which no link may lead back to."""
    ancestors = (*ancestors, os.path.realpath(path))
    images, files, folders = _list(path, ancestors)
    inner = [read_tree(folder, ancestors) for folder in folders]
    children = [folder for folder in inner if folder.images or folder.children]
    return Folder(path, images, files, children, [f for f in inner if not (f.images or f.children)])


def shared_folder(folders: Iterable[str]) -> str:
    """The deepest folder that holds all these `folders`; empty if they are on different drives."""
    try:
        return os.path.commonpath(list(folders))
    except ValueError:
        return ""


def passed_over(files: Iterable[str]) -> str:
    """In words, the pictures among `files` whose format is not read. Empty if there are none."""
    kinds = Counter(os.path.splitext(file)[1].lower() for file in files if is_picture_like(file))
    return f"{counted(kinds.total(), 'picture')} in a format that is not read ({listed(kinds)})" if kinds else ""


def find_images(inputs: Iterable[str], skip: str | os.PathLike[str] | None = None) -> Iterator[str]:
    """Files as they are named, and the images in folders and globs; lazily, a folder at a time.

    Args:
        inputs: Files, folders and glob patterns.
        skip: The folder that the images are being copied to, so that the copies are not found in their turn.
    """
    target = None if skip is None else os.path.realpath(skip)
    for name in inputs:
        others: list[str] = []
        if os.path.isdir(name):
            found = _walk(name, (), others, target)
        elif not os.path.lexists(name) and glob.has_magic(name):  # Windows shells leave globs to programs
            found = _matches(name, others, target)
        else:
            protect([name])
            found = iter([name])
        if os.path.realpath(name) == target:
            found = iter(list(found))  # listed before the first copy lands among them
        if (first := next(found, None)) is None:
            only = f", only {unread}" if (unread := passed_over(others)) else ""
            raise UserError(f"There are no images in {name}{only}.")
        yield first
        yield from found
        if unread := passed_over(others):
            log.warning(f"Passed over {unread} in {name}.")


def _matches(pattern: str, others: list[str], target: str | None) -> Iterator[str]:
    matches = sorted(glob.glob(os.path.expanduser(pattern), recursive=True))
    if target:  # earlier copies are left out, unless the pattern asks for nothing else
        inside = os.path.join(target, "")
        outside = [match for match in matches if not os.path.join(os.path.realpath(match), "").startswith(inside)]
        matches = outside or matches
    for match in matches:
        if os.path.isdir(match):
            if "**" not in pattern:  # that has already reached whatever is inside
                yield from _walk(match, (), others, target)
        elif is_image_file(match):
            protect([match])
            yield match
        else:
            others.append(match)


def _walk(path: str, ancestors: tuple[str, ...], others: list[str], target: str | None) -> Iterator[str]:
    ancestors = (*ancestors, os.path.realpath(path))
    images, files, folders = _list(path, ancestors)
    others += files
    protect(images)
    yield from images
    for folder in folders:
        if target is None or os.path.realpath(folder) != target:
            yield from _walk(folder, ancestors, others, target)


def _list(path: str, ancestors: tuple[str, ...]) -> _Listing:
    if len(ancestors) > MAX_DEPTH:
        raise UserError(
            f"{ancestors[0]} has folders more than {MAX_DEPTH} deep, in {ancestors[1]}. Move them up or out."
        )
    try:
        with os.scandir(path) as found:
            entries = [e for e in found if not e.name.startswith((".", "~$")) and e.name.lower() not in _SYSTEM_NAMES]
    except OSError as error:
        raise UserError(f"Cannot read the folder {path}: {error.strerror}.") from None
    is_bundle = _OF_A_BUNDLE.issubset(entry.name for entry in entries)
    entries = [e for e in entries if not (e.name.endswith(PARTIAL) or (is_bundle and e.name in _OF_A_BUNDLE))]
    listing = _Listing([], [], [])
    for entry in sorted(entries, key=lambda entry: entry.name):
        if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
            (listing.images if is_image_file(entry.path) else listing.files).append(entry.path)
        elif not _leads_back(entry, ancestors) and not _is_ours(entry):
            listing.folders.append(entry.path)
    return listing


def _leads_back(entry: os.DirEntry[str], ancestors: tuple[str, ...]) -> bool:
    target = os.path.join(os.path.realpath(entry), "")
    return any(os.path.join(ancestor, "").startswith(target) for ancestor in ancestors)


def _is_ours(entry: os.DirEntry[str]) -> bool:
    """Whether this is a run, a folder of runs or a Python environment: each holds pictures that are no data."""
    if os.path.exists(os.path.join(entry, "pyvenv.cfg")):
        return True
    if entry.name != "runs":  # a project may have a config.yaml and a split.csv of its own
        with suppress(OSError), open(os.path.join(entry, "split.csv"), "rb") as file:
            return b"path,label,hash,split,fingerprint" in file.readline(200).replace(b'"', b"")
        return False
    # A class may be called runs too. Its images stay even if a run was written among them.
    inside = glob.glob(os.path.join(glob.escape(entry.path), "*"))
    if any(is_image_file(path) and not _OUR_PICTURE.fullmatch(os.path.basename(path)) for path in inside):
        return False
    folders = [path for path in inside if os.path.isdir(path)]
    configs = (os.path.join(glob.escape(folder), *below, "config.yaml") for folder in folders for below in ((), "*"))
    return not folders or any(map(glob.glob, configs))
