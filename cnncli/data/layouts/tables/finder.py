"""From a file name as a table writes it to the file."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple
from urllib.parse import unquote

from cnncli.data.layouts.tables.cells import whole_number
from cnncli.data.manifest import canonical
from cnncli.data.split_names import Parts, folder_splits, split_named
from cnncli.data.tree import Folder
from cnncli.runtime.formats import has_image_suffix, is_image_file

_ELSEWHERE = re.compile(r"/|~|[a-z][a-z0-9+]*:/", re.I)  # an absolute path, a drive or a URL
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio puts one before each name


class Place(NamedTuple):
    path: str
    folders: Parts  # those that lead to it, beginning with the root's own name
    split: str | None


class Finder:
    def __init__(self, root: str, read: Callable[[], Folder]) -> None:
        """Finds images under `root`. `read` gives its tree, and is called only if some name is not a plain path."""
        self.root, self._read = root, read
        self._listed: set[str] = set()
        self._wrappers = 0  # how many folders under the root only wrap the next
        self._by_tail: dict[int, dict[Parts, list[Place]]] = {}

    @classmethod
    def of(cls, tree: Folder) -> "Finder":
        """A finder for a `tree` that has been read already."""
        finder = cls(tree.path, lambda: tree)
        finder._listed = set(tree.all_images())
        return finder

    def direct(self, cell: str, start: str) -> str | None:
        """The image that `cell` is the path of, from the folder `start`."""
        path = as_path(cell, start)
        if path in self._listed:
            return path
        if "\0" in path or not (os.path.isfile(path) and is_image_file(path)):
            return None
        # Windows and macOS open a file under other spellings too, but it must count as one image.
        listed = (place.path for place in self.find(cell)) if self._listed else ()
        return next((own for own in listed if os.path.exists(own) and os.path.samefile(own, path)), path)

    def find(self, cell: str) -> list[Place]:
        """The images that `cell` could mean. It may lack its extension or leading folders, but never contradict."""
        written = _folded(cell).replace("\\", "/")
        if not written or len(written) > 2000:
            return []
        is_elsewhere = bool(_ELSEWHERE.match(written))
        spellings = [written]
        if is_elsewhere:  # Label Studio serves local files as /data/local-files/?d=PATH
            spellings.append(_folded(unquote(re.sub(r"\?.*", "", written.replace("?d=", "")))).replace("\\", "/"))
        for spelling in dict.fromkeys(spellings):
            *folders, name = posixpath.normpath(spelling).split("/")
            folders = [folder for folder in folders if folder not in ("", "..")]
            for key in _written_keys(name):
                if found := self._ending(tuple(folders), key, is_elsewhere):
                    return found
        return []

    @cached_property
    def places(self) -> list[Place]:
        tree = self._read()
        splits = folder_splits(parts for folder, parts in tree.walk() if folder.images)
        top = tree
        while len(top.children) == 1 and not top.images:
            self._wrappers, top = self._wrappers + 1, top.children[0]
        return [
            Place(path, folders, splits[parts])
            for folder, parts in tree.walk()
            if (folders := tuple(map(_folded, (tree.name, *parts))))
            for path in folder.images
        ]

    def _ending(self, folders: Parts, name: str, is_elsewhere: bool) -> list[Place]:
        namesakes = self._tails(0).get((name,), [])
        if not namesakes or not folders:
            return namesakes
        # A path from another machine has other leading folders, so it only has to end with the whole of the real one.
        for shared in range(min(len(folders), self._depth), 0, -1):
            found = self._tails(shared).get((*folders[-shared:], name), [])
            if shared < len(folders):
                said = split_named(folders[-shared - 1])
                found = [place for place in found[:100] if self._is_whole(place, shared, said)]
            if found:
                return found
        # The folders of an upload or a bucket say nothing, unless they are ones that we have too.
        said = split_named(folders[-1])
        is_only = len(namesakes) == 1 and (not said or namesakes[0].split in (None, said))
        return namesakes if is_elsewhere and is_only and folders[-1] not in self._last_folders else []

    def _is_whole(self, place: Place, shared: int, said: str | None) -> bool:
        above = place.folders[:-shared]
        own = place.split or (split_named(above[-1]) if above else None)
        return len(above) <= 1 + self._wrappers and (not said or own in (None, said))

    def _tails(self, depth: int) -> dict[Parts, list[Place]]:
        """The images by their name and their last `depth` folders."""
        if depth not in self._by_tail:
            index = self._by_tail[depth] = defaultdict(list)
            for place in self.places:
                if len(place.folders) >= depth:
                    for key in _file_keys(_folded(os.path.basename(place.path))):
                        index[(*place.folders[len(place.folders) - depth :], key)].append(place)
        return self._by_tail[depth]

    @cached_property
    def _depth(self) -> int:
        return max(len(place.folders) for place in self.places)

    @cached_property
    def _last_folders(self) -> set[str]:
        return {place.folders[-1] for place in self.places}


def as_path(cell: str, start: str) -> str:
    """The path in a `cell`, from the folder `start`."""
    return os.path.normpath(os.path.join(start, cell.replace("\\", "/")))


def _file_keys(name: str) -> Iterator[str]:
    """What a table may call a file. The looser keys begin with a slash, which no name holds."""
    yield name
    stem = name.rpartition(".")[0] if has_image_suffix(name) else name
    if stem != name:
        yield stem
    if number := whole_number(stem):
        yield f"/{number}"
    if (uploaded := _uploaded(name)) != name:
        yield f"/{uploaded}"


def _written_keys(name: str) -> Iterator[str]:
    yield name
    if number := whole_number(name):  # a spreadsheet drops the zeros of 007, and pandas writes 7.0
        yield f"/{number}"
    if _UPLOAD_PREFIX.match(name):
        yield name[9:]
        yield f"/{name[9:]}"


def _uploaded(name: str) -> str:
    """The name as Label Studio stores it."""
    return re.sub(r"[^-\w.]", "", name.replace(" ", "_"))


def _folded(name: str) -> str:
    return canonical(name).casefold()
