"""Decoding many images, once, into pixels that training can take by row."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import chain
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL
from PIL import Image

from cnncli.data.cache import Entry, Index, Shelf
from cnncli.data.traits import TRAITS, Traits, traits_of
from cnncli.runtime.arrays import as_numpy, is_array
from cnncli.runtime.errors import CnnError, UnreadableImage
from cnncli.runtime.formats import OPTIONAL_DECODERS, orientation, read_file
from cnncli.runtime.parallel import THREADS, batched, map_ahead
from cnncli.runtime.pixels import Picture, Preprocessing, Source, load_clipped, path_of
from cnncli.support import workers
from cnncli.support.files import digest
from cnncli.support.outputs import protect
from cnncli.support.progress import Progress, log

# On Windows st_ctime is the time of creation, so nothing in `os.stat` shows a change that kept the size and date.
STAT_SHOWS_CHANGES = os.name != "nt"

LOADER_VERSION = 2  # raise it when the same file would give other pixels or facts
_NAMES = ("hash", "fingerprint", "opaque_fingerprint")
_FACTS = np.dtype([*((name, "S32") for name in _NAMES), ("size", "u4", 2), ("traits", TRAITS)])
_TINY_FILE_BYTES, _QUICK_READ_SECONDS = 6000, 5e-4
_WORTH_PROCESSES, _CHUNK_BYTES = 5000, 2**18  # tiny images; and the pixels that a process hands back at once


class Decoded(NamedTuple):
    pixels: np.ndarray | None
    hash: str = ""  # of the file, or of an array's content
    fingerprint: str = ""  # of the picture, whatever its format and metadata
    opaque_fingerprint: str = ""  # the same without its alpha, which is what runs of format 1 recorded
    size: tuple[int, int] = (0, 0)
    traits: Traits = Traits()
    error: str = ""


@dataclass(frozen=True)
class Images:
    """A row for each source. Those in `errors` must not be taken."""

    sources: Sequence[Source]
    paths: Sequence[str]  # for an image that is no file, a name to show
    preprocessing: Preprocessing
    facts: np.ndarray  # a record for each row, with the fields of `Decoded`; an image outside the range has one too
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
        return np.any([np.isin(self.facts[name], known) for name in _NAMES], axis=0)

    def _decode_again(self, row: int) -> np.ndarray:
        image = _decode_clipped(self.sources[row], self.preprocessing)
        if image.pixels is None or image.hash != self.facts["hash"][row].decode():
            raise CnnError(f"{self.paths[row]} changed during training. Put it back, then resume.")
        return image.pixels


def decode_all(sources: Sequence[Source], preprocessing: Preprocessing, label: str) -> Iterator[Decoded]:
    """Each image in order, without the cache. One with an error has no pixels. `label` names the progress bar."""
    protect(sources)
    for image in _decode_each(sources, preprocessing, label):
        yield image._replace(pixels=None) if image.error else image


def load_images(sources: Sequence[Source], preprocessing: Preprocessing) -> Images:
    """From the cache if no image has changed; else decoding only those that the cache has not seen."""
    protect(sources)
    shelf = Shelf(f"{LOADER_VERSION} {PIL.__version__} {preprocessing}", preprocessing.shape, np.uint8)
    rows, index = _survey(sources, preprocessing, shelf)
    entry: Entry | None = shelf.entry(_listing_key(sources), len(sources), rows, index)
    if entry is None and len(sources):
        log.warning("The images do not fit the cache (see `cnn cache`), so every epoch decodes them again.")
        for _ in rows():
            pass
    found = entry.index if entry else index()
    errors = dict(zip(found["error_rows"].tolist(), found["errors"].tolist(), strict=True))
    paths = [path_of(source) or f"image {row}" for row, source in enumerate(sources)]
    return Images(sources, paths, preprocessing, found["facts"], errors, entry)


def file_states(sources: Sequence[Source]) -> Iterator[str]:
    """For each image, a text that changes whenever it does. Nothing is decoded."""
    return map(_state, sources) if STAT_SHOWS_CHANGES else map_ahead(_state, sources)


def facts_of(images: Sequence[Decoded]) -> np.ndarray:
    """Records like those of `Images.facts`."""
    return np.array([image[1:-1] for image in images], _FACTS)


def _content_hash(source: Source) -> str:
    """What identifies an image, wherever it lies: a file's bytes, or an array's or Pillow image's values."""
    if (path := path_of(source)) is not None:
        return digest(read_file(path))
    if isinstance(source, bytes | bytearray):
        return digest(bytes(source))
    if isinstance(source, Image.Image):
        try:
            image = source.copy()
        except Exception as error:  # this decodes it
            raise UnreadableImage(str(error)) from error
        meaning = [image.info.get(key) for key in ("transparency", "icc_profile")], orientation(image)
        return digest(ascii((image.mode, image.size, image.getpalette(None), meaning)).encode() + image.tobytes())
    if is_array(source):
        array = as_numpy(source)
        return digest(f"{array.dtype.str} {array.shape} {array is source}".encode() + array.tobytes())
    return ""  # it is no image, and decoding will say so


def _decode_clipped(source: Source, preprocessing: Preprocessing, shelf: Shelf | None = None) -> Decoded:
    try:
        content = source if (path := path_of(source)) is None else read_file(path)
        name = _content_hash(content)
        if shelf and (earlier := shelf.earlier(name.encode())):
            entry, row = earlier
            _, fingerprint, opaque, size, traits = entry.index["facts"][row]
            return Decoded(entry.rows[row], name, fingerprint.decode(), opaque.decode(), size, Traits(*traits))
        picture = load_clipped(content, preprocessing)
    except UnreadableImage as error:
        return Decoded(None, error=str(error))
    problem = picture.original.range_problem
    fingerprints = _fingerprints(picture, preprocessing)
    return Decoded(picture.pixels, name, *fingerprints, picture.size, traits_of(picture), problem)


def _fingerprints(picture: Picture, preprocessing: Preprocessing) -> tuple[str, str]:
    """With alpha and without. Under levels the values count, since clipping can make two pictures alike."""
    values, rgba = picture.original.values, picture.original.rgba
    opaque = digest((picture.pixels if values is None or preprocessing.levels is None else values).tobytes())
    return opaque if rgba is None else digest(opaque.encode() + rgba[..., 3].tobytes()), opaque


def _decode_each(
    sources: Sequence[Source], preprocessing: Preprocessing, label: str, shelf: Shelf | None = None
) -> Iterator[Decoded]:
    sample = sources[:: len(sources) // 16 + 1]
    are_tiny, decode = _are_tiny(sample), partial(_decode_chunk, preprocessing)
    if (
        are_tiny
        and len(sources) >= _WORTH_PROCESSES
        and workers.ARE_AVAILABLE
        and _are_new_files(sources, sample, shelf)
    ):
        chunks = workers.map_in_processes(decode, batched(sources, 16 + _CHUNK_BYTES // prod(preprocessing.shape)))
    else:
        chunks = map_ahead(partial(decode, shelf=shelf), batched(sources, 16), 1 if are_tiny else THREADS)
    with Progress(label, len(sources)) as progress:
        for image in chain.from_iterable(chunks):
            yield image
            progress.advance()


def _decode_chunk(preprocessing: Preprocessing, chunk: list[Source], shelf: Shelf | None = None) -> list[Decoded]:
    return [_decode_clipped(source, preprocessing, shelf) for source in chunk]


def _are_tiny(sample: Sequence[Source]) -> bool:
    """Decoding tiny images is nearly all Python, so threads only fight for its lock, unless they wait for storage."""

    def size(source: Source) -> int:
        if isinstance(source, Image.Image):
            return source.width * source.height
        if is_array(source):
            return as_numpy(source).size
        return len(read_file(path) if (path := path_of(source)) else source if isinstance(source, bytes) else b"")

    started = time.perf_counter()
    with suppress(UnreadableImage):
        are_tiny = all(size(source) < _TINY_FILE_BYTES for source in sample)
        return are_tiny and time.perf_counter() - started < _QUICK_READ_SECONDS * len(sample)
    return False


def _are_new_files(sources: Sequence[Source], sample: Sequence[Source], shelf: Shelf | None) -> bool:
    """Images in memory cannot always be sent to another process, and those in the cache are quicker to copy."""
    if not all(isinstance(source, str | Path) for source in sources):
        return False
    return not shelf or 2 * sum(bool(shelf.earlier(_content_hash(s).encode())) for s in sample) < len(sample)


def _survey(
    sources: Sequence[Source], preprocessing: Preprocessing, shelf: Shelf
) -> tuple[Callable[[], Iterator[np.ndarray]], Callable[[], Index]]:
    """A pass over the images that yields their pixels, and the index that it has gathered by its end."""
    facts, errors = np.zeros(len(sources), _FACTS), {}

    def rows() -> Iterator[np.ndarray]:
        for row, image in enumerate(_decode_each(sources, preprocessing, "Decoding", shelf)):
            facts[row] = image[1:-1]
            if image.error:
                errors[row] = image.error
            yield np.zeros(preprocessing.shape, np.uint8) if image.pixels is None else image.pixels

    def index() -> Index:
        names = facts["hash"].copy()
        names[list(errors)] = b""  # so that no later entry copies such a row without its error
        problems = {"error_rows": np.array(list(errors), int), "errors": np.array(list(errors.values()), str)}
        return {"names": names, "facts": facts, **problems}

    return rows, index


def _listing_key(sources: Sequence[Source]) -> str:
    """Changes when any image does, or when a decoder is installed that may read what was unreadable."""
    key = hashlib.sha256(ascii([name for name in OPTIONAL_DECODERS if find_spec(name)]).encode())
    for state in file_states(sources):
        key.update(os.fsencode(state + "\0"))
    return key.hexdigest()


def _state(source: Source) -> str:
    try:
        if (path := path_of(source)) is None or not STAT_SHOWS_CHANGES:
            return _content_hash(source)
        stat = os.stat(path)
    except (OSError, UnreadableImage) as error:
        return str(error)
    # The change time also shows a copy that kept the size and the modification time.
    return f"{path}\0{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"
