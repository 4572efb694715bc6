"""Decoding many files, once, into pixels that training can take by row."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import PIL

from cnncli.data.cache import Entry, Index, Shelf
from cnncli.runtime.errors import CnnError, UnreadableImage
from cnncli.runtime.formats import read_file
from cnncli.runtime.parallel import THREADS, batched, map_ahead
from cnncli.runtime.pixels import Preprocessing, load
from cnncli.support.files import digest
from cnncli.support.progress import Progress, log

_LOADER_VERSION = 1  # raise it when the same file would give other pixels
_FACTS = np.dtype([("hash", "S32"), ("fingerprint", "S32"), ("size", "u4", 2), ("levels", "f4", 2)])
_NOT_DEEP = (np.nan, np.nan)
_TINY_FILE_BYTES, _QUICK_READ_SECONDS = 6000, 5e-4


class Decoded(NamedTuple):
    pixels: np.ndarray | None
    hash: str = ""  # of the file
    fingerprint: str = ""  # of the picture, whatever its format and metadata
    size: tuple[int, int] = (0, 0)
    levels: tuple[float, float] = _NOT_DEEP  # a deep image's darkest and brightest value
    error: str = ""


@dataclass(frozen=True)
class Images:
    """A row for each path. Those in `errors` have no pixels, and must not be taken."""

    paths: Sequence[str]
    preprocessing: Preprocessing
    facts: np.ndarray  # a record for each row, with the fields of `Decoded`
    errors: dict[int, str]
    cached: Entry | None

    def take(self, rows: np.ndarray) -> np.ndarray:
        """uint8 pixels shaped (rows, height, width, channels)."""
        if self.cached is not None:
            return self.cached.take(rows)
        return np.stack([self._decode_again(row) for row in rows])

    def batches(self, rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
        """These rows' pixels in order, read a little ahead of their use."""
        return map_ahead(lambda batch: self.take(np.array(batch)), batched(rows, size), 2)

    def are_among(self, names: Set[str]) -> np.ndarray:
        """Which rows have one of these hashes or fingerprints."""
        known = np.array(list(names), "S32")
        return np.isin(self.facts["hash"], known) | np.isin(self.facts["fingerprint"], known)

    def _decode_again(self, row: int) -> np.ndarray:
        image = decode(self.paths[row], self.preprocessing)
        if image.pixels is None or image.hash != self.facts["hash"][row].decode():
            raise CnnError(f"{self.paths[row]} changed during training. Put it back, then resume.")
        return image.pixels


def decode(path: str, preprocessing: Preprocessing, shelf: Shelf | None = None) -> Decoded:
    try:
        content = read_file(path)
        name = digest(content)
        if shelf and (earlier := shelf.earlier(name.encode())):
            entry, row = earlier
            _, fingerprint, size, levels = entry.index["facts"][row]
            return Decoded(entry.rows[row], name, fingerprint.decode(), size, levels)
        pixels, size, deep = load(content, preprocessing)
    except UnreadableImage as error:
        return Decoded(None, error=str(error))
    if deep is None:
        return Decoded(pixels, name, digest(pixels.tobytes()), size)
    return Decoded(pixels, name, digest(deep.tobytes()), size, (deep.min(), deep.max()))


def decode_all(
    paths: Sequence[str], preprocessing: Preprocessing, label: str, shelf: Shelf | None = None
) -> Iterator[Decoded]:
    def decode_each(chunk: list[str]) -> list[Decoded]:
        return [decode(path, preprocessing, shelf) for path in chunk]

    chunks = map_ahead(decode_each, batched(paths, 16), _threads_for(paths))
    with Progress(label, len(paths)) as progress:
        for image in chain.from_iterable(chunks):
            yield image
            progress.advance()


def _threads_for(paths: Sequence[str]) -> int:
    """Decoding tiny files is nearly all Python, so threads only fight for its lock, unless they wait for storage."""
    sample, started = paths[:: len(paths) // 16 + 1], time.perf_counter()
    with suppress(UnreadableImage):
        are_tiny = all(len(read_file(path)) < _TINY_FILE_BYTES for path in sample)
        if are_tiny and time.perf_counter() - started < _QUICK_READ_SECONDS * len(sample):
            return 1
    return THREADS


def load_images(paths: Sequence[str], preprocessing: Preprocessing) -> Images:
    """From the cache if no file has changed; else decoding only the files that the cache has not seen."""
    shelf = Shelf(f"{_LOADER_VERSION} {PIL.__version__} {preprocessing}", preprocessing.shape, np.uint8)
    rows, index = _survey(paths, preprocessing, shelf)
    entry: Entry | None = shelf.entry(_listing_key(paths), len(paths), rows, index)
    if entry is None:
        log.warning("The images do not fit the cache (see `cnn cache`), so every epoch decodes them again.")
        for _ in rows():
            pass
    found = entry.index if entry else index()
    errors = dict(zip(found["error_rows"].tolist(), found["errors"].tolist(), strict=True))
    return Images(paths, preprocessing, found["facts"], errors, entry)


def _survey(
    paths: Sequence[str], preprocessing: Preprocessing, shelf: Shelf
) -> tuple[Callable[[], Iterator[np.ndarray]], Callable[[], Index]]:
    """A pass over the files that yields their pixels, and the index that it has gathered by its end."""
    facts, errors = np.zeros(len(paths), _FACTS), {}

    def rows() -> Iterator[np.ndarray]:
        for row, image in enumerate(decode_all(paths, preprocessing, "Decoding", shelf)):
            facts[row] = image[1:5]
            if image.pixels is None:
                errors[row] = image.error
            yield np.zeros(preprocessing.shape, np.uint8) if image.pixels is None else image.pixels

    def index() -> Index:
        problems = {"error_rows": np.array(list(errors), int), "errors": np.array(list(errors.values()), str)}
        return {"names": facts["hash"], "facts": facts, **problems}

    return rows, index


def _listing_key(paths: Sequence[str]) -> str:
    key = hashlib.sha256()
    for path in paths:
        try:
            stat = os.stat(path)
            # The change time also shows a copy that kept the size and the modification time.
            state = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"
        except OSError:
            state = "missing"
        key.update(os.fsencode(f"{path}\0{state}\0"))
    return key.hexdigest()[:32]
