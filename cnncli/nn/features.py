"""What the frozen part of a network makes of each image: computed once, in full precision, and cached."""

import time
from collections.abc import Iterator, Sequence, Set
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from cnncli.data.cache import Shelf
from cnncli.data.images import Images
from cnncli.nn.inference import FromPixels, Runner, batch_size, to_device
from cnncli.nn.store import checksum
from cnncli.support.files import digest
from cnncli.support.progress import Progress

_WORTH_EXPORTING = 64  # images


class Extractor:
    def __init__(
        self,
        trunk: nn.Module,
        shape: Sequence[int],
        images: Images,
        device: torch.device,
        unused: Set[Tensor] = frozenset(),
    ) -> None:
        """`unused` are weights that the trunk holds, but that play no part in its output and so may change."""
        self.trunk, self.images, self.device = trunk.eval(), images, device
        self.batch_size = batch_size(images.preprocessing, device)
        used = {name: tensor for name, tensor in trunk.state_dict(keep_vars=True).items() if tensor not in unused}
        recipe = f"{checksum(used)} {trunk} {shape} {images.preprocessing}"
        self.shelf = Shelf(recipe, shape, np.float32)
        self._run: Runner | None = None

    def features(self, rows: np.ndarray) -> np.ndarray:
        """A row of features for each of these images. Only those that the cache has not seen are computed."""
        names = self.images.facts["fingerprint"][rows]
        entry = self.shelf.entry(digest(names.tobytes()), len(rows), lambda: self._each(rows), lambda: {"names": names})
        return entry.rows if entry else np.stack(list(self._each(rows)))

    def is_missing(self, rows: np.ndarray) -> np.ndarray:
        return np.array(
            [not self.shelf.earlier(name) for name in self.images.facts["fingerprint"][rows].tolist()], bool
        )

    def seconds_per_image(self, rows: np.ndarray) -> float:
        pixels, run, times = self.images.take(rows[: self.batch_size]), self._runner(rows), []
        for _ in range(3):
            started = time.perf_counter()
            list(run([pixels]))
            times.append(time.perf_counter() - started)
        return min(times) / len(pixels)

    def _each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        missing = rows[self.is_missing(rows)]
        computed = self._computed(missing)
        with Progress("Features", len(missing)) as progress:
            for name in self.images.facts["fingerprint"][rows].tolist():
                if earlier := self.shelf.earlier(name):
                    yield earlier[0].rows[earlier[1]]
                else:
                    yield next(computed)
                    progress.advance()

    def _computed(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        for features in self._runner(rows)(self.images.batches(rows, self.batch_size)):
            yield from features

    def _runner(self, rows: np.ndarray) -> Runner:
        if self._run is None:
            to_device(self.trunk, self.device)
            if self.device.type == "cpu" and len(rows) >= _WORTH_EXPORTING:
                from cnncli.nn.export import fastest_runner

                self._run = fastest_runner(self.trunk, self.images.take(rows[:2]))
            else:
                self._run = partial(map, FromPixels(self.trunk).run)
        return self._run
