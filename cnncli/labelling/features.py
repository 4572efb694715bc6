"""The default backbone's features for a heap of images, a chunk at a time, so that labelling can start early."""

import logging
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cnncli.config.loading import load_config
from cnncli.data.cache import Shelf
from cnncli.data.images import LOADER_VERSION, Images, file_states, load_images
from cnncli.runtime.pixels import Preprocessing, Source
from cnncli.runtime.task import make_task
from cnncli.support.files import digest
from cnncli.support.progress import Progress, reporting

if TYPE_CHECKING:
    from cnncli.nn.features import Extractor
    from cnncli.nn.network import Network

_BACKBONE, _SIDE, _WIDTH = "vit_small_patch14_dinov2.lvd142m", 224, 384
# The last block says what an image shows. It has forgotten texture, which scans and factory parts need.
_CONTENT = (12, "token")
_TEXTURE = [(block, pooling) for block in (3, 6, 9) for pooling in ("mean", "std")]
_SLOTS = [_CONTENT, *_TEXTURE]
_SMALLEST_CHUNK, _LARGEST_CHUNK = 60, 2000


class Chunk(NamedTuple):
    rows: np.ndarray
    views: list[np.ndarray]  # for those rows: what each image shows, and its texture
    unreadable: np.ndarray  # other rows


@dataclass(frozen=True)
class _Stoppable(Images):
    """A process that exits while another thread is inside torch aborts, so that thread must end within a batch."""

    stop: threading.Event

    def take(self, rows: np.ndarray) -> np.ndarray:
        if self.stop.is_set():
            raise CancelledError
        return super().take(rows)


class Describer:
    """Describes images whose values are read as `look` says, on the device called `device`.

    The few features that labelling needs are cached by each file's state. So a second start decodes nothing, and does
    not even load torch. Setting `stop` ends the work with a `CancelledError`.
    """

    def __init__(self, look: Preprocessing, device: str = "auto", stop: threading.Event | None = None) -> None:
        self._preprocessing, self._device = replace(look.squashed(_SIDE), resample="bicubic"), device
        recipe = f"labelling {_BACKBONE} {_SLOTS} {LOADER_VERSION} {self._preprocessing}"
        self._shelf = Shelf(recipe, [len(_SLOTS) * _WIDTH], np.float16)
        self._extractor: Extractor | None = None
        self._stop = stop or threading.Event()

    def chunks(self, sources: Sequence[Source], order: np.ndarray | None = None) -> Iterator[Chunk]:
        """The features of `sources`: first the cached ones, then the others in this `order` of rows."""
        order = np.arange(len(sources)) if order is None else order
        names = np.array([digest(ascii(state).encode()) for state in file_states(sources)], "S32")
        found = [self._shelf.earlier(name) for name in names.tolist()]
        is_cached = np.array([each is not None for each in found], bool)[order]
        for rows in np.split(order[is_cached], range(_LARGEST_CHUNK, is_cached.sum(), _LARGEST_CHUNK)):
            if len(rows):
                values = [each[0].rows[each[1]] for row in rows.tolist() if (each := found[row])]
                yield Chunk(rows, _views(np.stack(values)), rows[:0])
        missing = order[~is_cached]
        with Progress("Features", len(missing)) as progress:
            while progress.done < len(missing):
                rows = missing[progress.done :][: np.clip(progress.done // 4, _SMALLEST_CHUNK, _LARGEST_CHUNK)]
                yield self._computed(sources, rows, names)
                progress.advance(len(rows))

    def _computed(self, sources: Sequence[Source], rows: np.ndarray, names: np.ndarray) -> Chunk:
        with reporting(logging.WARNING):  # no progress bar for each chunk
            images = load_images([sources[row] for row in rows], self._preprocessing)
        readable = np.delete(np.arange(len(rows)), list(images.errors))
        values = np.zeros((0, *self._shelf.row_shape), np.float16)
        if len(readable):
            values, own = self._features(images, readable), names[rows[readable]]
            self._shelf.entry(digest(own.tobytes()), len(own), lambda: [values], lambda: {"names": own})
        return Chunk(rows[readable], _views(values), np.delete(rows, readable))

    def _features(self, images: Images, rows: np.ndarray) -> np.ndarray:
        from cnncli.nn.device import choose_device
        from cnncli.nn.features import Extractor

        network = self._network
        if self._extractor is None:
            self._extractor = Extractor(network.encoder, network.encoded_shape, images, choose_device(self._device))
        columns = {(slot.block, str(slot.pooling)): list(slot.columns) for slot in network.backbone.slots}
        with reporting(logging.WARNING):
            features = self._extractor.on(_Stoppable(**vars(images), stop=self._stop)).features(rows)
        return np.hstack([features[:, columns[slot]] for slot in _SLOTS]).astype(np.float16)

    @cached_property
    def _network(self) -> "Network":
        """Its pooling is not fitted to any data, so that an image's features are the same in every heap."""
        from cnncli.nn.network import Network, plan_layers

        blocks, poolings = zip(*_SLOTS, strict=True)
        backbone = {"name": _BACKBONE, "blocks": blocks, "pooling": poolings}
        config = load_config({"data": {"size": _SIDE}, "model": [{"pretrained": backbone}]})
        return Network(plan_layers(config.model, config.input_shape, make_task(["", ""], False)), pretrained=True)


def _views(values: np.ndarray) -> list[np.ndarray]:
    return np.hsplit(values.astype(np.float32), [_WIDTH])
