"""The user's cache: large arrays on disk, each written once, under a size limit."""

import mmap
import os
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
    return sum(_size(path) for path in _arrays().glob("*"))


def clear_cache() -> None:
    _evict(lambda: False)


def unpacked(name: str, write: Callable[[Path], None]) -> Path:
    """A folder of images in the cache, which `write` fills the first time that it is asked for."""
    folder = cache_folder() / "datasets" / name
    with _locked(folder):
        if not folder.exists():
            log.info(f"Unpacking {name} into {folder}.")
            partial = folder.with_name(name + files.PARTIAL)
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

    def has_room(self, count: int) -> bool:
        _arrays().mkdir(parents=True, exist_ok=True)
        return count * self.row_bytes <= min(cache_limit(), 0.9 * (shutil.disk_usage(_arrays()).free + cache_size()))

    def entry(
        self, key: str, count: int, rows: Callable[[], Iterable[np.ndarray]], index: Callable[[], Index]
    ) -> Entry | None:
        """The entry, which is built if need be from batches of rows. None if there is no room for it."""
        stem = _arrays() / f"{self.prefix}-{key}"
        with _locked(stem):
            if entry := self._open(stem):
                os.utime(stem.with_suffix(".npz"))  # marks it as recently used
                return entry
            if not self.has_room(count):
                return None
            _ = self._earlier  # opened before eviction can take them
            size = count * self.row_bytes
            _evict(lambda: cache_size() + size <= cache_limit() and size < 0.9 * shutil.disk_usage(stem.parent).free)
            with files.replacing(stem.with_suffix(".rows")) as file:
                for batch in rows():
                    file.write(np.ascontiguousarray(batch, self.dtype).data)
            with files.replacing(stem.with_suffix(".npz")) as file:
                np.savez(file, **index())  # type: ignore[arg-type]
            del self._earlier
            return self._open(stem)

    def earlier(self, name: bytes) -> tuple[Entry, int] | None:
        """The entry and row that an earlier entry's `names` give this name."""
        return self._earlier.get(name)

    @cached_property
    def _earlier(self) -> dict[bytes, tuple[Entry, int]]:
        newest = _by_age(_arrays().glob(f"{self.prefix}-*.npz"))[-4:]
        entries = filter(None, (self._open(path.with_suffix("")) for path in newest))
        return {name: (e, row) for e in entries for row, name in enumerate(e.index["names"].tolist()) if name}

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


def _evict(is_enough: Callable[[], bool]) -> None:
    """Remove what killed runs left, and then the entries used longest ago. Those being built are spared."""
    indexes = _by_age(_arrays().glob("*.npz"))
    whole = [path.with_suffix("") for path in indexes]
    stems = {path.with_name(path.name.partition(".")[0]) for path in _arrays().glob("*.rows*")}
    for stem in [*(stems - set(whole)), *whole]:
        if stem in whole and is_enough():
            return
        with suppress(Timeout, PermissionError), _locked(stem, timeout=0):  # Windows keeps files that are in use
            if stem in whole or not stem.with_suffix(".npz").exists():
                for suffix in (".npz", ".rows", ".rows" + files.PARTIAL, ".npz" + files.PARTIAL):
                    stem.with_suffix(suffix).unlink(missing_ok=True)
