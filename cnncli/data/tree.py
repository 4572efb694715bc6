"""Finding the images under a folder."""

import glob
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from cnncli.runtime.errors import UserError
from cnncli.runtime.formats import is_image_file

_SYSTEM_NAMES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}


@dataclass(frozen=True)
class Folder:
    path: str
    images: list[str]  # those directly inside
    children: list["Folder"]  # those with images somewhere below
    empty: list[str]  # the names of folders that hold nothing
    without_images: list[str]  # and of those that hold only other files

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    def all_images(self) -> Iterator[str]:
        yield from self.images
        for child in self.children:
            yield from child.all_images()


def read_tree(path: str, ancestors: tuple[str, ...] = ()) -> Folder:
    ancestors = (*ancestors, os.path.realpath(path))
    images, folders = _entries(path, ancestors)
    children = [read_tree(folder, ancestors) for folder in folders]
    bare = {child.name: bool(_visible(child.path)) for child in children if not (child.images or child.children)}
    empty, without_images = ([name for name in bare if bare[name] == holds_files] for holds_files in (False, True))
    return Folder(path, images, [child for child in children if child.name not in bare], empty, without_images)


def find_images(inputs: Iterable[str]) -> Iterator[str]:
    """Files as they are named, and the images in folders and globs; lazily, a folder at a time."""
    for name in inputs:
        if os.path.isdir(name):
            found = _walk(name, ())
        elif not os.path.lexists(name) and glob.has_magic(name):  # Windows shells leave globs to programs
            found = _matches(name)
        else:
            found = iter([name])
        if (first := next(found, None)) is None:
            raise UserError(f"There are no images in {name}.")
        yield first
        yield from found


def _matches(pattern: str) -> Iterator[str]:
    for match in sorted(glob.glob(os.path.expanduser(pattern), recursive=True)):
        if not os.path.isdir(match):
            yield from filter(is_image_file, [match])
        elif "**" not in pattern:  # that has already reached whatever is inside
            yield from _walk(match, ())


def _walk(path: str, ancestors: tuple[str, ...]) -> Iterator[str]:
    ancestors = (*ancestors, os.path.realpath(path))
    images, folders = _entries(path, ancestors)
    yield from images
    for folder in folders:
        yield from _walk(folder, ancestors)


def _visible(path: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(path) as entries:
            return [e for e in entries if not e.name.startswith(".") and e.name.lower() not in _SYSTEM_NAMES]
    except OSError as error:
        raise UserError(f"Cannot read the folder {path}: {error.strerror}.") from None


def _entries(path: str, ancestors: tuple[str, ...]) -> tuple[list[str], list[str]]:
    images, folders = [], []
    for entry in _visible(path):
        if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
            if is_image_file(entry.path):
                images.append(entry.path)
        elif not _leads_back(entry, ancestors) and not _is_ours(entry):
            folders.append(entry.path)
    return sorted(images), sorted(folders)


def _leads_back(entry: os.DirEntry[str], ancestors: tuple[str, ...]) -> bool:
    target = os.path.join(os.path.realpath(entry), "")
    return any(os.path.join(ancestor, "").startswith(target) for ancestor in ancestors)


def _is_ours(entry: os.DirEntry[str]) -> bool:
    """Whether this is a run, a folder of runs or a Python environment: each holds pictures that are no data."""

    def holds(*names: str) -> bool:
        return all(os.path.exists(os.path.join(entry, name)) for name in names)

    if entry.name == "runs":
        beside_us = os.path.realpath(entry) == os.path.realpath("runs")
        return beside_us or bool(glob.glob(os.path.join(glob.escape(entry.path), "*", "config.yaml")))
    return holds("config.yaml", "split.csv") or holds("pyvenv.cfg")
