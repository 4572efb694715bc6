"""Small grey versions of the images, and the filters and warps that compare them. All work on whole batches."""

from collections.abc import Callable
from functools import cache

import numpy as np

from cnncli.runtime.parallel import map_ahead

SIDE = 32
LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def shrunk(pixels: np.ndarray) -> np.ndarray:
    """uint8 (images, height, width, channels) as float (images, channels, SIDE, SIDE)."""
    count, height, width, channels = pixels.shape
    rows = _gaussian(height, SIDE, 0.4 * max(1, height / SIDE)) @ pixels.reshape(count, height, -1).astype(np.float32)
    planes = np.ascontiguousarray(rows.reshape(count, SIDE, width, channels).transpose(0, 3, 1, 2))
    return planes @ _gaussian(width, SIDE, 0.4 * max(1, width / SIDE)).T


def grey(planes: np.ndarray) -> np.ndarray:
    """What `shrunk` gives, as uint8 (images, SIDE, SIDE)."""
    return np.rint(np.einsum("ncyx,c->nyx", planes, LUMA) if planes.shape[1] == 3 else planes[:, 0]).astype(np.uint8)


def detail(thumbnails: np.ndarray, side: int, finest: float, coarsest: float) -> np.ndarray:
    """One band of detail, between two blurs (in thumbnail pixels), as int8 (images, side, side).

    It is divided by the local contrast, so exposure cancels out, and faint texture counts as much as a strong edge.
    """

    def band(rows: slice) -> np.ndarray:
        values = _without_fill(thumbnails[rows]).astype(np.float32)
        values = _blurred(values, side, finest) - _blurred(values, side, coarsest)
        values /= np.sqrt(_blurred(values * values, side, 3) + 0.5)  # the constant keeps rounding noise faint
        return np.rint(values * 32).clip(-127, 127).astype(np.int8)

    return in_chunks(band, len(thumbnails), 256)


@cache
def disc(side: int) -> tuple[np.ndarray, np.ndarray]:
    """The pixels that are compared: their flat indices, and their (x, y, 1) from -1 to 1 as (3, pixels).

    The corners are left out, since turning a picture fills them with black.
    """
    y, x = (np.mgrid[:side, :side].reshape(2, -1) + 0.5) * 2 / side - 1
    inside = np.flatnonzero(np.hypot(x, y) < 0.95)
    return inside, np.stack([x, y, np.ones_like(x)])[:, inside].astype(np.float32)


@cache
def orientations(side: int) -> np.ndarray:
    """The eight ways to mirror and quarter-turn a square, as (8, side * side) flat indices. The first does nothing."""
    grid = np.arange(side * side).reshape(side, side)
    return np.stack([np.rot90(start, turns).ravel() for start in (grid, grid.T) for turns in range(4)])


def warped(pictures: np.ndarray, warps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each picture's values where its affine warp (2, 3) sends the disc, and which of those lie within the picture."""
    count, side, _ = pictures.shape
    wanted = (warps.reshape(-1, 3) @ disc(side)[1]).reshape(count, 2, -1) * (side / 2) + (side - 1) / 2
    place = wanted.clip(0, side - 1.001)
    is_inside = (np.abs(place - wanted) < 0.3).all(axis=1)
    corner = np.floor(place)
    place -= corner
    index = (corner[:, 1] * side + corner[:, 0]).astype(np.intp) + np.arange(count)[:, None] * side * side
    top, top_right, bottom, bottom_right = (pictures.ravel()[step:].take(index) for step in (0, 1, side, side + 1))
    top += (top_right - top) * place[:, 0]
    bottom += (bottom_right - bottom) * place[:, 0]
    return top + (bottom - top) * place[:, 1], is_inside


def in_chunks(function: Callable[[slice], np.ndarray], count: int, size: int) -> np.ndarray:
    """The function's results over `count` rows, taken a few at a time so that its arrays stay in the CPU's cache."""
    parts = [slice(start, start + size) for start in range(0, count, size)]
    if len(parts) < 2:
        return function(parts[0]) if parts else np.zeros(0)
    return np.concatenate(list(map_ahead(function, parts)))


def _without_fill(thumbnails: np.ndarray) -> np.ndarray:
    """Where the four corners are of one shade, as in a turned picture, paint over them from the rim of the disc."""
    is_filled = np.ptp(thumbnails[:, :: SIDE - 1, :: SIDE - 1], axis=(1, 2)) < 8
    offsets = np.mgrid[:SIDE, :SIDE] - (SIDE - 1) / 2
    y, x = np.rint(offsets * np.minimum(1, 0.47 * SIDE / np.hypot(*offsets)) + (SIDE - 1) / 2).astype(int)
    painted = thumbnails.copy()
    painted[is_filled] = thumbnails[is_filled][:, y, x]
    return painted


def _blurred(pictures: np.ndarray, side: int, sigma: float) -> np.ndarray:
    weights = _gaussian(pictures.shape[1], side, sigma)
    return weights @ pictures @ weights.T


@cache
def _gaussian(before: int, after: int, sigma: float) -> np.ndarray:
    """The matrix (after, before) that blurs a line of pixels and resizes it."""
    distances = (np.arange(after)[:, None] + 0.5) * before / after - 0.5 - np.arange(before)
    # Far weights are made zero, because arithmetic on subnormal floats is very slow.
    weights = np.exp(-0.5 * (distances / sigma) ** 2) * (np.abs(distances) < 4 * sigma)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
