"""Embeddings for labelling: a backbone's wide features, reduced to a few hundred numbers as they arrive."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

WIDTH = 256
_FIT_IMAGES = 2000


@dataclass(frozen=True)
class Embeddings:
    vectors: np.ndarray  # (images, WIDTH), of length 1
    is_ready: np.ndarray  # the other rows mean nothing yet


class Projection:
    """Principal components of `views`: arrays (images, features) that each describe the images in their own way.

    Each view gets the same say, however wide it is, so that neither content nor texture drowns the other.
    """

    def __init__(self, views: Sequence[np.ndarray]) -> None:
        self._means = [view.mean(axis=0) for view in views]
        self._deviations = [view.std(axis=0) + 1e-6 for view in views]
        joined = self._joined(views)
        strengths, mixes = np.linalg.eigh(joined @ joined.T)  # there are fewer images than features
        kept = np.flatnonzero(strengths > 1e-5 * max(strengths[-1], 1e-6))[::-1][:WIDTH]
        self._axes = np.zeros((joined.shape[1], WIDTH), np.float32)
        self._axes[:, : len(kept)] = joined.T @ (mixes[:, kept] / np.sqrt(strengths[kept]))

    def __call__(self, views: Sequence[np.ndarray]) -> np.ndarray:
        return unit_length(self._joined(views) @ self._axes)

    def _joined(self, views: Sequence[np.ndarray]) -> np.ndarray:
        scaled = zip(views, self._means, self._deviations, strict=True)
        return np.hstack([unit_length((view - mean) / deviation) for view, mean, deviation in scaled])


class Space:
    """The embeddings of `count` images. One thread adds to it, while others read `embeddings`."""

    def __init__(self, count: int) -> None:
        self.embeddings = Embeddings(np.zeros((count, WIDTH), np.float32), np.zeros(count, bool))
        self.projection: Projection | None = None
        self._early: list[tuple[np.ndarray, Sequence[np.ndarray]]] = []

    def add(self, rows: np.ndarray, views: Sequence[np.ndarray]) -> None:
        """Take in the features of the images in `rows`, as `Projection` wants them."""
        if not len(rows):
            return
        vectors, is_ready = self.embeddings.vectors, self.embeddings.is_ready.copy()
        if self.projection is None or is_ready.sum() < _FIT_IMAGES:  # fit it again, and redo the earlier images
            self._early.append((rows, views))
            rows = np.concatenate([part for part, _ in self._early])
            views = [np.concatenate(parts) for parts in zip(*(each for _, each in self._early), strict=True)]
            self.projection = Projection([view[:: 1 + len(rows) // (_FIT_IMAGES + 500)] for view in views])
            vectors = np.zeros(vectors.shape, np.float32)
        vectors[rows], is_ready[rows] = self.projection(views), True
        self.embeddings = Embeddings(vectors, is_ready)


def unit_length(vectors: np.ndarray) -> np.ndarray:
    """Each row of `vectors`, scaled to length 1."""
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-9)).astype(np.float32, copy=False)
