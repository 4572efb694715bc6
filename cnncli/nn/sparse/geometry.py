"""Where a convolution and its pooling read, as offsets into an image's flat, channels-last maps."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from cnncli.nn.sparse.vectors import LANES

_Pair = tuple[int, int]


class Geometry(NamedTuple):
    pooled: list[int]  # the output's height and width
    windows: np.ndarray  # in the input: where each pooling window starts,
    places: np.ndarray  # each place in a window, from the window's start,
    patches: np.ndarray  # their sums, at which a filter is laid,
    taps: np.ndarray  # each of a filter's values, from there,
    vectors: np.ndarray  # and the same as whole vectors, whose number is padded to a multiple of three
    row_width: int  # of a filter's row, padded with zeros to whole vectors
    map_windows: np.ndarray  # the windows and places in the convolution's output
    map_places: np.ndarray


@cache
def geometry(image: Sequence[int], weight: Sequence[int], stride: _Pair, window: _Pair, step: _Pair) -> Geometry:
    """For an image shaped (channels, height, width), and a weight shaped (filters, channels, rows, columns)."""
    (channels, *sides), (filters, _, rows, columns) = image, weight
    convolved = _slid(sides, (rows, columns), stride)
    pooled = _slid(convolved, window, step)
    windows = _grid(pooled, (stride[0] * step[0], stride[1] * step[1]), sides[1], channels)
    places = _grid(window, stride, sides[1], channels)
    row_starts, row = _grid((rows, 1), (1, 1), sides[1], channels), np.arange(columns * channels)
    vectors = np.add.outer(row_starts, row[::LANES]).ravel()
    return Geometry(
        pooled,
        windows,
        places,
        patches=np.add.outer(windows, places),
        taps=np.add.outer(row_starts, row).ravel(),
        vectors=np.pad(vectors, (0, -len(vectors) % 3)),
        row_width=len(row[::LANES]) * LANES,
        map_windows=_grid(pooled, step, convolved[1], filters),
        map_places=_grid(window, (1, 1), convolved[1], filters),
    )


def _grid(counts: Sequence[int], steps: Sequence[int], width: int, channels: int) -> np.ndarray:
    """The offsets of a grid of pixels in flat maps of this width."""
    return ((np.arange(counts[0])[:, None] * steps[0] * width + np.arange(counts[1]) * steps[1]) * channels).ravel()


def _slid(sides: Sequence[int], window: Sequence[int], steps: Sequence[int]) -> list[int]:
    return [(side - extent) // step + 1 for side, extent, step in zip(sides, window, steps, strict=True)]
