"""Convolution followed by max pooling on a CPU, with a backward pass that visits only the pooling's winners.

Of each 2×2 window, one position wins and gets a gradient; after a ReLU about half of those are zero too. Torch
multiplies all the zeros. Here the non-zero gradients are listed, and each adds one patch of the input to the
filter's gradient, and one filter to the input's. Plain torch remains the definition of the result.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cnncli.layers.modules import Normalize
from cnncli.layers.options import pair
from cnncli.nn.device import laid_out
from cnncli.nn.sparse.geometry import Geometry, geometry
from cnncli.nn.sparse.kernels import DEAD, convolve_and_pool, max_pool, sparse_backward, thin_backward
from cnncli.nn.sparse.vectors import BITS, LANES

_MOST_WEIGHTS = 300_000  # beyond, the filters no longer stay in the cache
_THIN = 4  # input channels, up to which our own convolution beats torch's

_Gradients = tuple[np.ndarray, np.ndarray]  # of the weights, channels-last and by filter, and of the bias


def _flat(maps: Tensor) -> np.ndarray:
    """(images, height × width × channels), sharing the memory of channels-last maps."""
    maps = maps.detach().contiguous(memory_format=torch.channels_last)
    values = (maps.view(torch.int16) if maps.dtype == torch.bfloat16 else maps).numpy()
    return values.transpose(0, 2, 3, 1).reshape(len(values), prod(values.shape[1:]))


def _empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, memory_format=torch.channels_last)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, block: "ConvPool", dtype: Any) -> Tensor:
        (images, channels, *_), filters = inputs.shape, len(weight)
        ctx.geometry = at = geometry(inputs.shape[1:], weight.shape, block.stride, block.window, block.step)
        out = _empty((images, filters, *at.pooled), dtype)
        ctx.winners = np.empty((images, len(at.windows) * filters + BITS), np.uint8)  # they are read BITS at a time
        results = block.floor, _flat(out), ctx.winners
        ctx.is_thin = channels <= _THIN and len(at.places) == 4
        if ctx.is_thin:
            offsets = np.zeros(filters, np.float32) if bias is None else bias.detach().numpy()
            inputs, by_tap = inputs.float(), _flat(weight).T.ravel()
            convolve_and_pool(_flat(inputs), by_tap, offsets, at.windows, at.places, at.taps, *results)
        else:
            inputs = inputs.to(dtype)
            maps = functional.conv2d(inputs, weight.to(dtype), None if bias is None else bias.to(dtype), block.stride)
            max_pool(_flat(maps), at.map_windows, at.map_places, filters, *results)
        ctx.save_for_backward(inputs, weight)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (inputs, weight), (needs_inputs, _, needs_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
        given = inputs, weight, _flat(grad), ctx.winners, ctx.geometry, min(len(inputs), torch.get_num_threads())
        d_inputs = _empty(inputs.shape if needs_inputs else (0, *inputs.shape[1:]), inputs.dtype)
        by_filter, d_bias = _thin(*given) if ctx.is_thin and not needs_inputs else _sparse(*given, d_inputs)
        d_weight = torch.from_numpy(by_filter.reshape(len(weight), *weight.shape[2:], -1).transpose(0, 3, 1, 2))
        return (
            d_inputs if needs_inputs else None,
            d_weight,
            torch.from_numpy(d_bias) if needs_bias else None,
            None,
            None,
        )


def _aligned_zeros(*shape: int) -> np.ndarray:
    return torch.zeros(shape).numpy()  # NumPy's would not start at a whole vector


def _thin(
    inputs: Tensor, weight: Tensor, grad: np.ndarray, winners: np.ndarray, at: Geometry, shards: int
) -> _Gradients:
    scratch = _aligned_zeros(shards, 2 * LANES * (len(at.taps) + 1))
    d_weights = np.empty((shards, len(at.taps) + 1, len(weight)), np.float32)
    thin_backward(_flat(inputs), grad, winners, at.windows, at.places, at.taps, scratch, d_weights)
    by_tap = d_weights.sum(0)
    return by_tap[:-1].T, by_tap[-1]


def _sparse(
    inputs: Tensor, weight: Tensor, grad: np.ndarray, winners: np.ndarray, at: Geometry, shards: int, d_inputs: Tensor
) -> _Gradients:
    filters, channels, rows, columns = weight.shape
    padded = _aligned_zeros(1 + shards, filters, len(at.vectors) * LANES)  # the filters, and each shard's gradient
    unpadded = padded[..., : rows * at.row_width].reshape(1 + shards, filters, rows, -1)[..., : columns * channels]
    unpadded[0] = _flat(weight).reshape(filters, rows, -1)
    # Room for an image and its gradient, and after each for the last vector of a patch to reach into.
    scratch = _aligned_zeros(shards, 2, (prod(inputs.shape[1:]) // LANES + 2) * LANES)
    flat, d_biases = padded.reshape(1 + shards, -1), np.zeros((shards, filters), np.float32)
    given = _flat(inputs), flat[0], grad, winners, at.patches, at.vectors
    sparse_backward(*given, scratch, _flat(d_inputs), flat[1:], d_biases)
    return unpadded[1:].sum(0), d_biases.sum(0)


class ConvPool(nn.Module):
    """A convolution, the max pooling after it and perhaps a ReLU, on the convolution's own weights."""

    def __init__(self, conv: nn.Conv2d, pool: nn.MaxPool2d, has_relu: bool) -> None:
        super().__init__()
        self.conv, self.stride = conv, conv.stride
        self.floor = 0.0 if has_relu else -np.inf
        self.window, self.step = (pair(size) for size in (pool.kernel_size, pool.stride))

    def forward(self, inputs: Tensor) -> Tensor:
        rows, columns = map(int, self.conv.padding)
        inputs = functional.pad(inputs, (columns, columns, rows, rows)) if rows or columns else inputs
        if prod(inputs.shape[1:]) < LANES:  # too small for one vector
            maps = functional.conv2d(inputs, self.conv.weight, self.conv.bias, self.stride)
            return functional.max_pool2d(maps, self.window, self.step).clamp(min=self.floor)
        dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else torch.float32
        return _Function.apply(inputs, self.conv.weight, self.conv.bias, self, dtype)


class _NormalizeRows(nn.Module):
    """`Normalize`, with its values repeated along a row. Torch is slow to broadcast over three channels at a time."""

    def __init__(self, plain: Normalize) -> None:
        super().__init__()
        self.plain = plain

    def forward(self, images: Tensor) -> Tensor:
        row = 1, -1, 1, images.shape[3]
        mean, std = (laid_out(values.expand(row)) for values in (self.plain.mean, self.plain.std))
        return (images - mean).div_(std)


def accelerated(network: nn.Sequential, is_bf16: bool) -> nn.Sequential:
    """The same modules, with a `ConvPool` wherever their options say that one is faster."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(threads)  # the two may share one OpenMP pool, which Numba resizes when it starts
    waiting, modules = list(network), list[nn.Module]()
    while waiting:
        first, pool, after = (*waiting, None, None)[:3]
        has_relu = type(after) is nn.ReLU
        if type(first) is nn.Conv2d and type(pool) is nn.MaxPool2d and _gains(first, pool, has_relu, is_bf16):
            modules.append(ConvPool(first, pool, has_relu))
            del waiting[: 2 + has_relu]
        else:
            module = waiting.pop(0)
            modules.append(_NormalizeRows(module) if type(module) is Normalize else module)
    return nn.Sequential(*modules)


def _gains(conv: nn.Conv2d, pool: nn.MaxPool2d, has_relu: bool, is_bf16: bool) -> bool:
    is_plain = (
        conv.groups == 1 and conv.dilation == (1, 1) and conv.padding_mode == "zeros" and pair(pool.padding) == (0, 0)
    )
    fits = conv.out_channels >= LANES and prod(pair(pool.kernel_size)) < DEAD and conv.weight.numel() <= _MOST_WEIGHTS
    # Torch's dense arithmetic is about three times as fast as ours for each product, and in bf16 five times.
    density = (0.5 if has_relu else 1) / prod(pair(pool.stride))
    return is_plain and fits and density <= (1 / 8 if is_bf16 and conv.in_channels > _THIN else 1 / 4)
