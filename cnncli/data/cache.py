"""The user's cache: large arrays on disk, each written once, under a size limit."""

import mmap
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from cnncli.runtime.errors import UserError
from cnncli.support import files
from cnncli.support.progress import log

DEFAULT_LIMIT_GB = 20

# CNN_CACHE_DIR may be a folder that holds the user's own files too. Only files named like this are counted or deleted.
_OUR_FILE = re.compile(rf"([0-9a-f]{{16}}-[0-9a-f]{{32}})\.(rows|npz)({re.escape(files.PARTIAL)}|\.partial)?")

Index = dict[str, np.ndarray]


def cache_folder() -> Path:
    return Path(os.environ.get("CNN_CACHE_DIR") or user_cache_path("cnncli", appauthor=False)).absolute()


def cache_limit() -> int:
    written = os.environ.get("CNN_CACHE_LIMIT_GB") or DEFAULT_LIMIT_GB
    try:
        return int(float(written) * 1e9)
    except (ValueError, OverflowError):
        raise UserError(f"CNN_CACHE_LIMIT_GB must be a number, not {written!r}.") from None


def cache_size() -> int:
    return sum(_size(path) for paths in _our_files().values() for path in paths)


def clear_cache() -> None:
    _evict(lambda size: False)


def unpacked(source: object, name: str, write: Callable[[Path], None]) -> Path:
    """A folder of images in the cache, which `write` fills from `source` the first time that it is asked for."""
    folder = cache_folder() / "datasets" / name
    with _locked(folder):
        if not folder.exists():
            log.info(f"Unpacking {source} into {folder}.")
            partial = folder.with_name(f".cnn-unpacking-{name}")
            shutil.rmtree(partial, ignore_errors=True)
            write(partial)
            partial.rename(folder)
    return folder


@dataclass(frozen=True)
class Entry:
    """Rows on disk, and an index of facts about them. The index is written last, and makes the entry exist."""

    rows: np.ndarray
    index: Index
    mapped: mmap.mmap  # what `rows` is a view of

    def take(self, rows: np.ndarray) -> np.ndarray:
        # Asked for together, the rows come from disk at once, and without the neighbours that a page fault reads too.
        if hasattr(mmap, "MADV_WILLNEED"):
            size = self.rows[0].nbytes
            for row in rows.tolist():
                slack = row * size % mmap.PAGESIZE
                self.mapped.madvise(mmap.MADV_WILLNEED, row * size - slack, size + slack)
        return self.rows[rows]


class Shelf:
    """The entries whose rows are made the same way, so that a new entry can copy rows from older ones."""

    def __init__(self, recipe: str, row_shape: Sequence[int], dtype: type) -> None:
        self.prefix = files.digest(recipe.encode())[:16]
        self.row_shape, self.dtype = tuple(row_shape), np.dtype(dtype)
        self.row_bytes = prod(self.row_shape) * self.dtype.itemsize
        self._opened: dict[Path, Entry | None] = {}

    def has_room(self, count: int) -> bool:
        _arrays().mkdir(parents=True, exist_ok=True)
        return count * self.row_bytes <= min(cache_limit(), 0.9 * (shutil.disk_usage(_arrays()).free + cache_size()))

    def entry(
        self, key: str, count: int, rows: Callable[[], Iterable[np.ndarray]], index: Callable[[], Index]
    ) -> Entry | None:
        """The entry, which is built if need be from batches of rows. None if there is no room for it."""
        stem = _arrays() / f"{self.prefix}-{files.digest(key.encode())}"
        with _locked(stem):
            if entry := self._open(stem):
                os.utime(stem.with_suffix(".npz"))  # marks it as recently used
                return entry
            if not self.has_room(count):
                return None
            size = count * self.row_bytes
            # This shelf's entries go last, since the new one copies rows from them.
            _evict(lambda used: used + size <= cache_limit() and _fits_disk(size), spared=self.prefix)
            if not _fits_disk(size):
                _evict(lambda used: _fits_disk(size))
            with files.replacing(stem.with_suffix(".rows")) as file:
                for batch in rows():
                    file.write(np.ascontiguousarray(batch, self.dtype).data)
            with files.replacing(stem.with_suffix(".npz")) as file:
                np.savez(file, **index())  # type: ignore[arg-type]
            self._forget()
            _evict(lambda used: used <= cache_limit(), spared=stem.name)
            return self._open(stem)

    def earlier(self, name: bytes) -> tuple[Entry, int] | None:
        """The entry and row that an earlier entry's `names` give this name."""
        if (place := self._places.get(name)) is None:
            return None
        stem, row = place
        if stem not in self._opened:
            self._opened[stem] = self._open(stem)
        return (entry, row) if (entry := self._opened[stem]) else None

    @cached_property
    def _places(self) -> dict[bytes, tuple[Path, int]]:
        """Each name's newest entry and its row there."""
        places = {}
        for path in _by_age(_arrays().glob(f"{self.prefix}-*.npz")):
            with suppress(Exception), path.open("rb") as file:  # evicted meanwhile, or damaged
                stem = path.with_suffix("")
                places.update({name: (stem, row) for row, name in enumerate(np.load(file)["names"].tolist()) if name})
        return places

    def _forget(self) -> None:
        """Let go of earlier entries, which Windows cannot delete while they are mapped."""
        self._opened.clear()
        vars(self).pop("_places", None)

    def _open(self, stem: Path) -> Entry | None:
        try:
            with stem.with_suffix(".npz").open("rb") as file:
                index = dict(np.load(file))
            with stem.with_suffix(".rows").open("rb") as file:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            rows = np.frombuffer(mapped, self.dtype).reshape(len(index["names"]), *self.row_shape)
        except Exception:  # missing, or damaged in any way: it is built again
            return None
        return Entry(rows, index, mapped)


def _arrays() -> Path:
    return cache_folder() / "arrays"


def _our_files() -> dict[Path, list[Path]]:
    """Each entry's stem and its files, with the rows before the index."""
    found: dict[Path, list[Path]] = {}
    for path in sorted(_arrays().glob("*"), reverse=True):
        if match := _OUR_FILE.fullmatch(path.name):
            found.setdefault(path.with_name(match[1]), []).append(path)
    return found


def _fits_disk(size: int) -> bool:
    return size < 0.9 * shutil.disk_usage(_arrays()).free


def _size(path: Path) -> int:
    with suppress(FileNotFoundError):  # another run may be evicting
        return path.stat().st_size
    return 0


def _by_age(paths: Iterable[Path]) -> list[Path]:
    ages = {}
    for path in paths:
        with suppress(FileNotFoundError):
            ages[path] = path.stat().st_mtime
    return sorted(ages, key=ages.__getitem__)


@contextmanager
def _locked(stem: Path, timeout: float = -1) -> Iterator[None]:
    stem.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(stem.with_name(stem.name + ".lock"), timeout=timeout):
        yield


def _evict(is_enough: Callable[[int], bool], spared: str | None = None) -> None:
    """Remove what killed runs left, and then the entries used longest ago, until the size left is enough.

    Entries that are being built stay, and so do whole ones whose name starts with `spared`.
    """
    entries = _our_files()
    used = sum(_size(path) for paths in entries.values() for path in paths)
    whole = [index.with_suffix("") for index in _by_age(stem.with_suffix(".npz") for stem in entries)]
    for stem in [*(entries.keys() - whole), *whole]:
        is_whole = stem in whole
        if is_whole and is_enough(used):
            return
        if is_whole and spared and stem.name.startswith(spared):
            continue
        # Windows refuses to delete rows that a run has mapped. They go first, so that such an entry stays whole.
        with suppress(Timeout, PermissionError), _locked(stem, timeout=0):
            if is_whole or not stem.with_suffix(".npz").exists():
                for path in entries[stem]:
                    size = _size(path)
                    path.unlink(missing_ok=True)
                    used -= size
