"""From a file name as a table writes it to the file."""

import os
import posixpath
from collections import defaultdict
from functools import cached_property

from cnncli.data.manifest import canonical
from cnncli.data.tree import read_tree
from cnncli.runtime.formats import has_image_suffix, is_image_file


class Finder:
    def __init__(self, root: str) -> None:
        self.root = root

    def find(self, cell: str) -> list[str]:
        """The images that a cell could mean. It may lack its extension or leading folders, but never contradict."""
        written = cell.replace("\\", "/")
        if not written or "\0" in written:
            return []
        direct = os.path.normpath(os.path.join(self.root, written))
        if os.path.isfile(direct) and is_image_file(direct):
            return [direct]
        *folders, name = posixpath.normpath(_folded(written)).split("/")
        found = []
        for path in self._by_name.get(name, []):
            actual = _folded(os.path.relpath(os.path.dirname(path), self.root)).split(os.sep)
            actual = [_folded(os.path.basename(self.root)), *(part for part in actual if part != ".")]
            # A path from another machine has other leading folders, so it only has to end like the real one.
            shared = min(len(folders), max(1, len(actual) - 1))
            if not shared or folders[-shared:] == actual[-shared:]:
                found.append(path)
        return found

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for path in read_tree(self.root).all_images():
            name = _folded(os.path.basename(path))
            index[name].append(path)
            if has_image_suffix(name):
                index[name.rpartition(".")[0]].append(path)
        return index


def _folded(name: str) -> str:
    return canonical(name).casefold()
