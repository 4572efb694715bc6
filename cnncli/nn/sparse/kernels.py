"""The compiled loops. Maps are channels-last, with a flat row for each image, and all geometry comes as tables of
offsets into that row, so one compilation suits every shape.
"""

from typing import Any

import numba
import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from cnncli.nn.sparse.vectors import BITS, LANES, fill, fma, if_wins, load, store, unequal_bits

DEAD = 255  # in place of the winner's number, where ReLU gave zero

_BAND = 128  # windows whose winners are listed at a time, so that their part of the input stays in the cache

_inline = numba.njit(inline="always", _nrt=False)  # without reference counting, which would cost more than the sums
_kernel = numba.njit(parallel=True, cache=True)


@_inline
def _better(value: Any, number: int, best: Any, winner: Any) -> Any:
    return if_wins(value, best, value, best), if_wins(value, best, fill(number), winner)


@_inline
def _best_of_four(a: Any, b: Any, c: Any, d: Any) -> Any:
    best, winner = _better(b, 1, a, fill(0))
    best, winner = _better(c, 2, best, winner)
    return _better(d, 3, best, winner)


@_inline
def _keep(best: Any, winner: Any, floor: float, pooled: Any, won: Any, at: int) -> None:
    store(pooled, at, if_wins(best, fill(floor), best, fill(floor)))
    store(won, at, if_wins(best, fill(floor), winner, fill(DEAD)))


@_inline
def _copy(target: Any, at: int, source: Any, start: int, count: int) -> None:
    for step in range(0, count, LANES):
        last = min(step, count - LANES)  # the last vector overlaps the one before, and so stays within the bounds
        store(target, at + last, load(source, start + last))


@_kernel
def max_pool(maps: Any, windows: Any, places: Any, filters: int, floor: float, out: Any, winners: Any) -> None:
    """Each image's `maps` at `windows[w] + places[p]`, reduced over p and raised to `floor`; and which p won."""
    for n in numba.prange(len(maps)):
        image, pooled, won = maps[n], out[n], winners[n]
        for w in range(len(windows)):
            for step in range(0, filters, LANES):
                f = min(step, filters - LANES)
                best, winner = load(image, windows[w] + f), fill(0)
                for p in range(1, len(places)):
                    best, winner = _better(load(image, windows[w] + places[p] + f), p, best, winner)
                _keep(best, winner, floor, pooled, won, w * filters + f)


@_kernel
def convolve_and_pool(
    inputs: Any, weights: Any, bias: Any, windows: Any, places: Any, taps: Any, floor: float, out: Any, winners: Any
) -> None:
    """For few input channels and windows of four. Torch is slow to write those large maps, and they are read once."""
    filters, (pa, pb, pc, pd) = len(bias), places
    for n in numba.prange(len(inputs)):
        image, pooled, won = inputs[n], out[n], winners[n]
        for w in range(len(windows)):
            for step in range(0, filters, 2 * LANES):
                f, g = min(step, filters - LANES), min(step + LANES, filters - LANES)
                a = b = c = d = load(bias, f)
                e = h = i = j = load(bias, g)
                for t in range(len(taps)):
                    one, two, at = (
                        load(weights, t * filters + f),
                        load(weights, t * filters + g),
                        windows[w] + taps[t],
                    )
                    xa, xb = fill(image[np.uintp(at + pa)]), fill(image[np.uintp(at + pb)])
                    xc, xd = fill(image[np.uintp(at + pc)]), fill(image[np.uintp(at + pd)])
                    a, b, c, d = fma(xa, one, a), fma(xb, one, b), fma(xc, one, c), fma(xd, one, d)
                    e, h, i, j = fma(xa, two, e), fma(xb, two, h), fma(xc, two, i), fma(xd, two, j)
                best, winner = _best_of_four(a, b, c, d)
                _keep(best, winner, floor, pooled, won, w * filters + f)
                best, winner = _best_of_four(e, h, i, j)
                _keep(best, winner, floor, pooled, won, w * filters + g)


@_inline
def _add(target: Any, at: int, vector: Any, scale: Any) -> None:
    store(target, at, fma(scale, vector, load(target, at)))


@_inline
def _of_winner(winner: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    return if_wins(winner, fill(1), if_wins(winner, fill(2), d, c), if_wins(winner, fill(0), b, a))


@_inline
def _share(shard: int, shards: int, images: int) -> Any:
    """Each thread takes a fixed share of the images and sums on its own, so that the result repeats exactly."""
    return shard * images // shards, (shard + 1) * images // shards


@_kernel
def thin_backward(
    inputs: Any, grads: Any, winners: Any, windows: Any, places: Any, taps: Any, scratch: Any, d_weights: Any
) -> None:
    """The weights' gradient after `convolve_and_pool`, with the bias as a last tap. Patches this small are not worth
    listing: each filter's lane picks its winner's pixel.
    """
    filters, (pa, pb, pc, pd) = d_weights.shape[2], places
    for shard in numba.prange(len(scratch)):
        sums, (first, last) = scratch[shard], _share(shard, len(scratch), len(inputs))
        for step in range(0, filters, 2 * LANES):
            f, g = min(step, filters - LANES), min(step + LANES, filters - LANES)
            sums[:] = 0
            for n in range(first, last):
                image, grad, won = inputs[n], grads[n], winners[n]
                for w in range(len(windows)):
                    of_f, of_g = load(won, w * filters + f), load(won, w * filters + g)
                    one = if_wins(fill(DEAD), of_f, load(grad, w * filters + f), fill(0))
                    two = if_wins(fill(DEAD), of_g, load(grad, w * filters + g), fill(0))
                    for t in range(len(taps)):
                        at = windows[w] + taps[t]
                        xa, xb = fill(image[np.uintp(at + pa)]), fill(image[np.uintp(at + pb)])
                        xc, xd = fill(image[np.uintp(at + pc)]), fill(image[np.uintp(at + pd)])
                        _add(sums, 2 * t * LANES, one, _of_winner(of_f, xa, xb, xc, xd))
                        _add(sums, (2 * t + 1) * LANES, two, _of_winner(of_g, xa, xb, xc, xd))
                    _add(sums, 2 * len(taps) * LANES, one, fill(1))
                    _add(sums, (2 * len(taps) + 1) * LANES, two, fill(1))
            for t in range(len(taps) + 1):
                store(d_weights[shard, t], f, load(sums, 2 * t * LANES))
                store(d_weights[shard, t], g, load(sums, (2 * t + 1) * LANES))


@numba.njit(_nrt=False)
def _multiply(target: Any, bases: Any, to: Any, source: Any, frm: Any, starts: Any, scales: Any, counts: Any) -> None:
    """A sparse matrix times a dense one, whose rows are the vectors at a start plus each offset in `frm`.

    Row r has `counts[r]` entries in `starts[r]` and `scales[r]`. Its product is added at `bases[r]` plus each of `to`.
    Six vectors of it, or the last three, stay in registers meanwhile.
    """
    one = fill(1)
    for k in range(0, len(to), 6):
        has_six = k + 3 < len(to)
        sa, sb, sc = frm[k], frm[k + 1], frm[k + 2]
        sd, se, sf = (frm[k + 3], frm[k + 4], frm[k + 5]) if has_six else (sa, sb, sc)
        for row in range(len(bases)):
            a = b = c = d = e = f = fill(0)
            for entry in range(counts[row]):
                scale, start = fill(scales[row, entry]), starts[row, entry]
                a, b = fma(scale, load(source, start + sa), a), fma(scale, load(source, start + sb), b)
                c = fma(scale, load(source, start + sc), c)
                if has_six:
                    d, e = fma(scale, load(source, start + sd), d), fma(scale, load(source, start + se), e)
                    f = fma(scale, load(source, start + sf), f)
            _add(target, bases[row] + to[k], a, one), _add(target, bases[row] + to[k + 1], b, one)
            _add(target, bases[row] + to[k + 2], c, one)
            if has_six:
                _add(target, bases[row] + to[k + 3], d, one), _add(target, bases[row] + to[k + 4], e, one)
                _add(target, bases[row] + to[k + 5], f, one)


@numba.njit(_nrt=False)
def _list(
    grads: Any, winners: Any, patches: Any, width: int, d_bias: Any, by_filter: Any, by_patch: Any, both: bool
) -> None:
    """The winners' gradients in some windows as a sparse matrix with a row for each filter; with `both`, also with a
    row for each patch.
    """
    (windows, places), filters = patches.shape, len(d_bias)
    (starts, scales, counts), (patch_starts, patch_scales, patch_counts) = by_filter, by_patch
    counts.fill(0), patch_counts.fill(0)
    for w in range(windows):
        for first in range(0, filters, BITS):
            own = ~np.uint64(0) >> np.uint64(max(0, first + BITS - filters))  # the rest are the next window's
            living = unequal_bits(winners, w * filters + first, DEAD) & own
            while living:
                f = np.uintp(first) + trailing_zeros(living)
                living &= living - np.uint64(1)
                at = np.uintp(w * filters) + f
                row, scale, count = np.uintp(w * places) + winners[at], grads[at], counts[f]
                starts[f, count], scales[f, count], counts[f] = patches.flat[row], scale, count + 1
                d_bias[f] += scale
                if both:
                    count = patch_counts[row]
                    patch_starts[row, count], patch_scales[row, count] = np.intp(f) * width, scale
                    patch_counts[row] = count + 1


@numba.njit
def _backward_of_some(
    images: Any,
    inputs: Any,
    weights: Any,
    grads: Any,
    winners: Any,
    patches: Any,
    patch: Any,
    scratch: Any,
    d_inputs: Any,
    d_weights: Any,
    d_bias: Any,
) -> None:
    """`patches` has the start in the input of each place in each window, and `patch` the offsets of its vectors.
    `weights` and `d_weights` hold as many vectors for each filter. An empty `d_inputs` is not computed.
    """
    size, filters, width, rows = inputs.shape[1], len(d_bias), len(patch) * LANES, _BAND * patches.shape[1]
    in_filter, in_weights = np.arange(0, width, LANES), np.arange(0, len(weights), width)
    image, d_image, grad = scratch[0], scratch[1], np.empty(_BAND * filters, np.float32)
    by_filter, by_patch = _sparse_matrix(filters, _BAND), _sparse_matrix(rows, filters)
    for n in range(*images):
        _copy(image, 0, inputs[n], 0, size)
        for first in range(0, len(patches), _BAND):
            own = patches[first : first + _BAND]
            _copy(grad, 0, grads[n], first * filters, len(own) * filters)
            _list(grad, winners[n, first * filters :], own, width, d_bias, by_filter, by_patch, len(d_inputs) > 0)
            _multiply(d_weights, in_weights, in_filter, image, patch, *by_filter)
            if len(d_inputs):
                _multiply(d_image, own.reshape(-1), patch, weights, in_filter, *by_patch)
        if len(d_inputs):
            _copy(d_inputs[n], 0, d_image, 0, size)
            d_image.fill(0)


@numba.njit
def _sparse_matrix(rows: int, columns: int) -> Any:
    return np.empty((rows, columns + 1), np.int32), np.empty((rows, columns + 1), np.float32), np.empty(rows, np.uint32)


@_kernel
def sparse_backward(
    inputs: Any,
    weights: Any,
    grads: Any,
    winners: Any,
    patches: Any,
    patch: Any,
    scratch: Any,
    d_inputs: Any,
    d_weights: Any,
    d_biases: Any,
) -> None:
    for shard in numba.prange(len(scratch)):
        images = _share(shard, len(scratch), len(inputs))
        _backward_of_some(
            images,
            inputs,
            weights,
            grads,
            winners,
            patches,
            patch,
            scratch[shard],
            d_inputs,
            d_weights[shard],
            d_biases[shard],
        )
