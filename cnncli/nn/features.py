"""What the frozen part of a network makes of each image: computed once, in full precision, and cached."""

import time
from collections.abc import Iterator, Sequence, Set

import numpy as np
import torch
from torch import Tensor, nn

from cnncli.data.cache import Shelf
from cnncli.data.images import Images
from cnncli.nn.inference import FEATURES, FeatureGraph, TorchEngine
from cnncli.nn.store import checksum
from cnncli.runtime.engine import Engine
from cnncli.support.files import digest
from cnncli.support.progress import Progress

_WORTH_EXPORTING = 64  # images


class Extractor:
    def __init__(
        self,
        encoder: nn.Module,
        shape: Sequence[int],
        images: Images,
        device: torch.device,
        unused: Set[Tensor] = frozenset(),
    ) -> None:
        """`unused` are weights that the encoder holds, but that play no part in its output and so may change."""
        self.images, self.in_torch = images, TorchEngine(FeatureGraph(encoder), images.preprocessing, device)
        used = {name: tensor for name, tensor in encoder.state_dict(keep_vars=True).items() if tensor not in unused}
        recipe = f"{checksum(used)} {encoder} {shape} {images.preprocessing}"
        self.shelf = Shelf(recipe, shape, np.float32)
        self._engine: Engine | None = None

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
        pixels, engine, times = self.images.take(rows[: self.in_torch.batch_size]), self._engine_for(rows), []
        for _ in range(3):
            started = time.perf_counter()
            engine(pixels)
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
        engine = self._engine_for(rows)
        for outputs in engine.map(engine, self.images.batches(rows, engine.batch_size)):
            yield from outputs[FEATURES]

    def _engine_for(self, rows: np.ndarray) -> Engine:
        if self._engine is None and self.in_torch.device.type == "cpu" and len(rows) >= _WORTH_EXPORTING:
            from cnncli.nn.export import fastest_engine

            self._engine = fastest_engine(self.in_torch, self.images.take(rows[:2]))
        return self._engine or self.in_torch
