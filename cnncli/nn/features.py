"""What the frozen part of a network makes of each image: computed once, and cached."""

import copy
import time
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from functools import cache
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from cnncli.data.cache import Shelf
from cnncli.data.images import Images
from cnncli.nn import cameras
from cnncli.nn.backbones import Backbone
from cnncli.nn.device import as_images, autocast, choose_precision, full_precision, portable_pooling
from cnncli.nn.inference import FEATURES, FeatureGraph, TorchEngine
from cnncli.nn.network import Network
from cnncli.nn.store import checksum
from cnncli.runtime.engine import Engine
from cnncli.runtime.parallel import batched
from cnncli.support.files import digest
from cnncli.support.progress import Progress

_WORTH_EXPORTING = 64  # images
_IMAGES_FOR_POOLING = 24

_Batches = Callable[[np.ndarray, int], Iterable[np.ndarray]]  # the pixels of some rows, so many at a time


def fit_pooling(network: Network, images: Images, rows: np.ndarray) -> None:
    """Set the statistics of the `network`'s pooled backbone from a few of these `rows` of the `images`."""
    sample = rows[cameras.by_content(images, rows, _IMAGES_FOR_POOLING)]
    with full_precision(), portable_pooling(network.device):
        batches = (network.normalize(as_images(pixels, network.device)) for pixels in images.batches(sample, 4))
        network.backbone.eval().fit_pools(batches)


class Extractor:
    def __init__(
        self,
        encoder: nn.Module,
        shape: Sequence[int],
        images: Images,
        device: torch.device,
        unused: Set[Tensor] = frozenset(),
        precision: str = "auto",
    ) -> None:
        """The `encoder` runs on the `device`, and gives features of this `shape` for each of the `images`.

        `unused` are weights that it holds, but that play no part in its output and so may change.
        Unless `precision` is fp32, a pooled transformer runs in bf16 on a CPU that computes in it.
        """
        pooled = (module for module in encoder.modules() if isinstance(module, Backbone) and module.pools)
        may_round = device.type == "cpu" and precision != "fp32" and any(backbone.has_tokens for backbone in pooled)
        self.precision = choose_precision("auto", device) if may_round else "fp32"
        graph = FeatureGraph(encoder if self.precision == "fp32" else _InBf16(encoder))
        self.images, self.in_torch = images, TorchEngine(graph, images.preprocessing, device)
        used = {name: tensor for name, tensor in encoder.state_dict(keep_vars=True).items() if tensor not in unused}
        self._recipe = f"{checksum(used)} {encoder} {shape} {images.preprocessing} {self.precision}"
        self._shape, self._exported = shape, cache(self._export)
        self._shelf = Shelf(self._recipe, shape, np.float32)

    def on(self, images: Images) -> Self:
        """An extractor for other `images` with the same preprocessing, which shares this one's engine."""
        other = copy.copy(self)
        other.images, other._shelf = images, Shelf(self._recipe, self._shape, np.float32)
        return other

    def features(self, rows: np.ndarray) -> np.ndarray:
        """A row of features for each of these `rows`. Only those that the cache has not seen are computed."""
        return self._cached(self._names(rows), lambda names: self._each(rows, names, self.images.batches, "Features"))

    def of_copies(self, rows: np.ndarray) -> np.ndarray:
        """Like `features`, for a copy of each of the `rows` as another camera would have taken it."""
        return self._cached(self._names(rows, True), lambda names: self._each(rows, names, self._copies, "Copies"))

    def store(self, rows: np.ndarray, features: np.ndarray, are_copies: bool = False) -> None:
        """Cache `features` that are known to be this encoder's, for these `rows` or for their copies."""
        self._cached(self._names(rows, are_copies), lambda _: features)

    def is_missing(self, rows: np.ndarray) -> np.ndarray:
        """Which of the `rows` the cache has no features for."""
        return self._is_missing(self._names(rows))

    def seconds_per_image(self, rows: np.ndarray) -> float:
        """Measured on the first of the `rows`, by the engine that all of them would take."""
        pixels, engine, times = self.images.take(rows[: self.in_torch.batch_size]), self._engine_for(rows), []
        for _ in range(3):
            started = time.perf_counter()
            engine(pixels)
            times.append(time.perf_counter() - started)
        return min(times) / len(pixels)

    def _names(self, rows: np.ndarray, are_copies: bool = False) -> np.ndarray:
        names = self.images.facts["fingerprint"][rows]
        return np.array([digest(b"copy" + name) for name in names.tolist()], names.dtype) if are_copies else names

    def _is_missing(self, names: np.ndarray) -> np.ndarray:
        return np.array([not self._shelf.earlier(name) for name in names.tolist()], bool)

    def _cached(self, names: np.ndarray, compute: Callable[[np.ndarray], Iterable[np.ndarray]]) -> np.ndarray:
        entry = self._shelf.entry(digest(names.tobytes()), len(names), lambda: compute(names), lambda: {"names": names})
        return entry.rows if entry else np.stack(list(compute(names)))

    def _each(self, rows: np.ndarray, names: np.ndarray, batches: _Batches, label: str) -> Iterator[np.ndarray]:
        missing = rows[self._is_missing(names)]
        computed = self._computed(missing, batches)
        with Progress(label, len(missing)) as progress:
            for name in names.tolist():
                if earlier := self._shelf.earlier(name):
                    yield earlier[0].rows[earlier[1]]
                else:
                    yield next(computed)
                    progress.advance()

    def _computed(self, rows: np.ndarray, batches: _Batches) -> Iterator[np.ndarray]:
        engine = self._engine_for(rows)
        for outputs in engine.map(engine, batches(rows, engine.batch_size)):
            yield from outputs[FEATURES]

    def _copies(self, rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
        for batch in map(np.array, batched(rows, size)):
            facts = self.images.facts[batch]
            seeds = [int(name[:8], 16) for name in facts["fingerprint"]]  # so an image always gets the same copy
            yield np.stack(list(map(cameras.another_camera, self.images.take(batch), facts["size"], seeds)))

    def _engine_for(self, rows: np.ndarray) -> Engine:
        is_worthwhile = len(rows) >= _WORTH_EXPORTING or self._exported.cache_info().currsize
        suits_onnx = self.in_torch.device.type == "cpu" and self.precision == "fp32"
        return self._exported() if is_worthwhile and suits_onnx else self.in_torch

    def _export(self) -> Engine:
        from cnncli.nn.export import fastest_engine

        shape = self.images.preprocessing.shape
        return fastest_engine(self.in_torch, np.random.default_rng(0).integers(0, 256, (2, *shape), np.uint8))


class _InBf16(nn.Module):
    """A copy of an encoder whose matrix products run in bf16. The sums between blocks and the pooling stay in fp32."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = copy.deepcopy(encoder)
        for module in self.encoder.modules():
            if hasattr(module, "fused_attn"):  # in bf16 on a CPU, torch's fused attention is the slower one
                module.fused_attn = False  # type: ignore[assignment]
            if isinstance(module, nn.Linear):  # or autocast would round its weights again for every batch
                module.bfloat16()

    def forward(self, images: Tensor) -> Tensor:
        with autocast(images.device, "bf16"):
            return self.encoder(images).float()
