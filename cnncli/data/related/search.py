"""Each image's nearest neighbours by coarse layout, however they are mirrored or turned, in n log n time."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from cnncli.data.related.thumbnails import detail, disc, in_chunks, orientations, warped
from cnncli.runtime.parallel import map_ahead

_SIDE = 10
_SHORTLIST, _NEIGHBOURS = 128, 32  # chosen as they lie, and kept of those after trying every pose
_MOST_FOR_ALL_PAIRS = 5000 * 5000
_TREES, _BRANCHES, _LEAF = 3, 24, 512


def _warp(x: float = 0, y: float = 0, zoom: float = 1, degrees: float = 0) -> list[list[float]]:
    cos, sin = zoom * np.cos(np.radians(degrees)), zoom * np.sin(np.radians(degrees))
    return [[cos, -sin, x], [sin, cos, y]]


# A pose is one of these warps in one of the eight orientations, numbered warp * 8 + orientation.
WARPS = np.array(
    [_warp(x, y) for x in (0, -0.13, 0.13) for y in (0, -0.13, 0.13)]
    + [_warp(zoom=0.87), _warp(zoom=1.15), _warp(degrees=-10), _warp(degrees=10)],
    np.float32,
)


class Search:
    def __init__(self, thumbnails: np.ndarray) -> None:
        self.width = min(_NEIGHBOURS, len(thumbnails) - 1)
        self._layouts = detail(thumbnails, _SIDE, 1.6, 5).reshape(len(thumbnails), -1)
        self._vectors = _unit(self._layouts @ _views()[:, 0])
        inside = disc(_SIDE)[0]
        # Turning one picture back matches it with another as well as turning the other would.
        self._turned_back = np.searchsorted(inside, np.argsort(orientations(_SIDE))[:, inside])
        self._leaves: list[list[np.ndarray]] = []

    def nearest(self, rows: np.ndarray) -> np.ndarray:
        """`width` other rows for each of these rows, the nearest first."""
        count, is_small = len(self._vectors), len(rows) * len(self._vectors) <= _MOST_FOR_ALL_PAIRS
        wanted = min(_SHORTLIST, count - 1) if is_small else self.width
        found, best = np.zeros((len(rows), wanted), np.int32), np.full((len(rows), wanted), -3, np.float32)
        place = np.full(count, -1)
        place[rows] = np.arange(len(rows))

        def improve(job: tuple[np.ndarray, np.ndarray]) -> None:
            queries, leaf = job
            at, column = place[queries], np.searchsorted(leaf, found[place[queries]]).clip(max=len(leaf) - 1)
            similarity = self.similarity(queries, leaf)
            similarity[np.abs(queries[:, None] - leaf) == 1] = 2  # the next file is always worth a closer look
            similarity[np.arange(len(queries)), np.searchsorted(leaf, queries)] = -4
            known = np.where(leaf[column] == found[at], -4, best[at])  # those in this leaf must not be listed twice
            scores = np.hstack([known, similarity])
            top = np.argpartition(scores, -wanted)[:, -wanted:]
            earlier = np.take_along_axis(found[at], top.clip(max=wanted - 1), 1)
            found[at] = np.where(top < wanted, earlier, leaf[(top - wanted).clip(0)])
            best[at] = np.take_along_axis(scores, top, 1)

        def jobs(leaves: list[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for leaf in leaves:
                queries = leaf[place[leaf] >= 0]
                yield from ((queries[start : start + 64], leaf) for start in range(0, len(queries), 64))

        for leaves in [[np.arange(count)]] if is_small else self._partitions():
            list(map_ahead(improve, jobs(leaves)))

        def by_best_pose(part: slice) -> np.ndarray:
            order = np.argsort(-self._by_pose(rows[part], found[part]).max(axis=2))
            return np.take_along_axis(found[part], order[:, : self.width], 1)

        return in_chunks(by_best_pose, len(rows), 32)

    def similarity(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        """The cosine (rows, others) in the orientation that fits best."""
        queries = self._vectors[rows][:, self._turned_back].reshape(len(rows) * 8, -1)
        return (queries @ self._vectors[others].T).reshape(len(rows), 8, -1).max(axis=1)

    def poses(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """For each pair, the pose in which the second is most like the first."""
        return self._by_pose(first, second[:, None])[:, 0].argmax(axis=1)

    def _by_pose(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        """The cosine (rows, others, poses) of each row with its own row of `others`."""
        views = _unit(np.tensordot(self._layouts[rows].astype(np.float32), _views(), 1))
        queries = views.take(self._turned_back.ravel(), axis=2).reshape(len(rows), len(WARPS) * 8, -1)
        return self._vectors[others] @ queries.transpose(0, 2, 1)

    def _partitions(self) -> list[list[np.ndarray]]:
        """Several ways to cut the rows into small sets, of which near images are likely to share one."""
        if not self._leaves:
            rows, rng = np.arange(len(self._vectors)), np.random.default_rng(0)
            # Frames and copies mostly have neighbouring file names, so one way is the order that they came in.
            self._leaves = [_runs(rows), *(list(self._tree(rows, rng)) for _ in range(_TREES))]
        return self._leaves

    def _tree(self, rows: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """Send each row to the nearest of a few random ones, again and again."""
        if len(rows) <= _LEAF:
            yield rows
            return
        pivots = rng.choice(rows, min(_BRANCHES, 2 * len(rows) // _LEAF + 1), replace=False)
        branch = in_chunks(lambda part: self.similarity(pivots, rows[part]).argmax(axis=0), len(rows), 4096)
        for part in (rows[branch == number] for number in np.unique(branch)):
            # Images that are all alike go to one pivot, which would take us no further.
            yield from _runs(part) if len(part) > 0.9 * len(rows) else self._tree(part, rng)


def _runs(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, max(1, 2 * len(rows) // _LEAF))


@cache
def _views() -> np.ndarray:
    """The linear map (pixels, warps, disc) that undoes each warp, and fades the rim, which crops change most."""
    pixels = np.eye(_SIDE * _SIDE, dtype=np.float32).reshape(-1, _SIDE, _SIDE)
    undoing = [np.linalg.inv(np.vstack([warp, [0, 0, 1]]))[:2].astype(np.float32) for warp in WARPS]
    views = np.stack([warped(pixels, np.tile(warp, (len(pixels), 1, 1)))[0] for warp in undoing], axis=1)
    return views * (1.15 - np.square(disc(_SIDE)[1][:2]).sum(axis=0))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(np.einsum("...i,...i", vectors, vectors) + 1e-6)[..., None]
