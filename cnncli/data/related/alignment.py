"""Laying one thumbnail over another, and measuring how well their fine detail agrees."""

from functools import cache

import numpy as np

from cnncli.data.related.search import WARPS, Search
from cnncli.data.related.thumbnails import SIDE, detail, disc, in_chunks, orientations, warped

_KEPT = 0.8


class Aligner:
    def __init__(self, thumbnails: np.ndarray, search: Search) -> None:
        self._search = search
        self._coarse, self._fine = detail(thumbnails, SIDE // 2, 1, 3), detail(thumbnails, SIDE, 0.5, 1.5)

    def agreement(self, pairs: np.ndarray, least: float = -1) -> np.ndarray:
        """The correlation of each pair's fine detail once aligned. Pairs whose coarse detail is under `least` get 0."""

        def measure(part: slice) -> np.ndarray:
            one, other = pairs[part].T
            warp, turn = np.divmod(self._search.poses(one, other), 8)
            warps, rough = _align(self._coarse[one], _oriented(self._coarse[other], turn), WARPS[warp], 3)
            found, on = np.zeros(len(one), np.float32), rough >= least
            if on.any():
                found[on] = _align(self._fine[one[on]], _oriented(self._fine[other[on]], turn[on]), warps[on], 1)[1]
            return found

        return in_chunks(measure, len(pairs), 96)

    def agreement_in_place(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        """The same for each row with its row of `others`, as they lie. This is far quicker, and seldom higher."""

        def measure(part: slice) -> np.ndarray:
            flat, inside = self._fine.reshape(len(self._fine), -1), disc(SIDE)[0]
            one, other = (flat[at].take(inside, axis=-1).astype(np.float32) for at in (rows[part, None], others[part]))
            return _correlation(one, other, SIDE)

        return in_chunks(measure, len(rows), 64)


def _oriented(pictures: np.ndarray, turn: np.ndarray) -> np.ndarray:
    flat = pictures.reshape(len(pictures), -1)
    for number in np.unique(turn[turn > 0]):
        flat[turn == number] = flat[turn == number].take(orientations(pictures.shape[1])[number], axis=1)
    return flat.reshape(pictures.shape)


def _align(fixed: np.ndarray, moving: np.ndarray, warps: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Better affine warps of `moving` onto `fixed`, by inverse compositional Lucas-Kanade, and the correlations."""
    count, side, _ = fixed.shape
    inside, places = disc(side)
    flat, moving = fixed.reshape(count, -1).astype(np.float32), moving.astype(np.float32)
    target = flat.take(inside, axis=1)
    slopes = [flat.take(inside + step, 1, mode="clip") - flat.take(inside - step, 1, mode="clip") for step in (1, side)]
    jacobian = (np.stack(slopes, axis=1)[:, :, None] * (places * (side / 4))).reshape(count, 6, -1)
    hessian = jacobian @ jacobian.transpose(0, 2, 1)
    damping = np.trace(hessian, axis1=1, axis2=2) / 300 + 1  # stripes and blanks leave some directions undecided
    inverse = np.linalg.inv(hessian + damping[:, None, None] * np.eye(6, dtype=np.float32))
    for _ in range(steps):
        values, overlap = warped(moving, warps)
        step = inverse @ (jacobian @ ((values - target) * overlap)[..., None])
        warps = warps - warps[:, :, :2] @ step.reshape(count, 2, 3)
    values, overlap = warped(moving, warps)
    return warps, _correlation(values * overlap, target * overlap, side) * (overlap.mean(axis=1) > 0.6)


def _correlation(one: np.ndarray, other: np.ndarray, side: int) -> np.ndarray:
    """Over the disc, without the fifth of it that differs most, where something may have moved or been covered."""
    blocks = _blocks(side)
    both, first, second = (one * other) @ blocks, (one * one) @ blocks, (other * other) @ blocks
    misfit, last = first + second - 2 * both, int(_KEPT * blocks.shape[1])
    kept = (misfit <= np.partition(misfit, last)[..., last, None]) * (blocks > 0).sum(axis=0)
    return (both * kept).sum(axis=-1) / np.sqrt((first * kept).sum(axis=-1) * (second * kept).sum(axis=-1) + 1)


@cache
def _blocks(side: int) -> np.ndarray:
    """The matrix (disc, blocks) that averages over each block of 4 by 4 pixels."""
    y, x = np.divmod(disc(side)[0], side)
    block = np.unique(y // 4 * side + x // 4, return_inverse=True)[1]
    return (np.eye(block.max() + 1) / np.bincount(block)).astype(np.float32)[block]
