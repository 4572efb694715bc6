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

from cnncli.layers.options import pair
from cnncli.nn.sparse.kernels import DEAD, convolve_and_pool, max_pool, sparse_backward
from cnncli.nn.sparse.vectors import LANES

_MOST_WEIGHTS = 300_000  # beyond, the filters no longer stay in the cache
_THIN = 4  # input channels, up to which our own convolution beats torch's


def _flat(maps: Tensor) -> np.ndarray:
    """(images, height × width × channels), sharing the memory of channels-last maps."""
    rows = maps.detach().permute(0, 2, 3, 1).contiguous().flatten(1)
    return (rows.view(torch.int16) if rows.dtype == torch.bfloat16 else rows).numpy()


def _grid(counts: Sequence[int], steps: Sequence[int], width: int, channels: int) -> np.ndarray:
    """The offsets of a grid of pixels in flat maps of this width."""
    return ((np.arange(counts[0])[:, None] * steps[0] * width + np.arange(counts[1]) * steps[1]) * channels).ravel()


def _slid(sides: Sequence[int], window: Sequence[int], steps: Sequence[int]) -> list[int]:
    return [(side - extent) // step + 1 for side, extent, step in zip(sides, window, steps, strict=True)]


def _empty(images: int, channels: int, sides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(images, *sides, channels, dtype=dtype).permute(0, 3, 1, 2)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, block: "ConvPool", dtype: Any) -> Tensor:
        (images, channels, *sides), filters, stride = inputs.shape, len(weight), block.stride
        convolved = _slid(sides, weight.shape[2:], stride)
        pooled = _slid(convolved, block.window, block.step)
        out, winners = (_empty(images, filters, pooled, kind) for kind in (dtype, torch.uint8))
        jump = stride[0] * block.step[0], stride[1] * block.step[1]
        ctx.geometry = _grid(pooled, jump, sides[1], channels), _grid(block.window, stride, sides[1], channels)
        results = block.floor, _flat(out), _flat(winners)
        if channels <= _THIN and len(ctx.geometry[1]) == 4:
            taps = (_grid(weight.shape[2:], (1, 1), sides[1], channels)[:, None] + np.arange(channels)).ravel()
            by_tap = weight.detach().permute(2, 3, 1, 0).contiguous().view(-1).numpy()
            offsets = np.zeros(filters, np.float32) if bias is None else bias.detach().numpy()
            convolve_and_pool(_flat(inputs.float()), by_tap, offsets, *ctx.geometry, taps, *results)
        else:
            inputs = inputs.to(dtype)
            maps = functional.conv2d(inputs, weight.to(dtype), None if bias is None else bias.to(dtype), stride)
            windows = _grid(pooled, block.step, convolved[1], filters)
            max_pool(_flat(maps), windows, _grid(block.window, (1, 1), convolved[1], filters), filters, *results)
        ctx.save_for_backward(inputs, weight, winners)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        inputs, weight, winners = ctx.saved_tensors
        (filters, channels, rows, columns), (images, _, height, width) = weight.shape, inputs.shape
        # Each row of a filter is padded with zeros to whole vectors, and their number to a multiple of three.
        vectors = -(-columns * channels // LANES)
        patch = (np.arange(rows)[:, None] * width * channels + np.arange(vectors) * LANES).ravel()
        patch = np.pad(patch, (0, -len(patch) % 3))
        shards = min(images, torch.get_num_threads())
        padded = torch.zeros(1 + shards, filters, len(patch) * LANES)  # the filters, then each shard's gradient
        unpadded = padded[..., : rows * vectors * LANES].unflatten(2, (rows, -1))[..., : columns * channels]
        unpadded[0] = weight.permute(0, 2, 3, 1).flatten(2)
        d_inputs = _empty(images * ctx.needs_input_grad[0], channels, (height, width), inputs.dtype)
        flat, d_biases = padded.flatten(1).numpy(), torch.zeros(shards, filters)
        # Room for an image and its gradient, and after each for the last vector of a patch to reach into.
        scratch = torch.zeros(shards, 2, (inputs[0].numel() // LANES + 2) * LANES).numpy()
        given = _flat(inputs), flat[0], _flat(grad), _flat(winners), np.add.outer(*ctx.geometry), patch
        sparse_backward(*given, scratch, _flat(d_inputs), flat[1:], d_biases.numpy())
        d_weight = unpadded[1:].sum(0).unflatten(2, (columns, channels)).permute(0, 3, 1, 2)
        d_bias = d_biases.sum(0) if ctx.needs_input_grad[2] else None
        return d_inputs if len(d_inputs) else None, d_weight, d_bias, None, None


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
        if inputs[0].numel() < LANES:  # too small for one vector
            maps = functional.conv2d(inputs, self.conv.weight, self.conv.bias, self.stride)
            return functional.max_pool2d(maps, self.window, self.step).clamp(min=self.floor)
        dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else torch.float32
        return _Function.apply(inputs, self.conv.weight, self.conv.bias, self, dtype)


def accelerated(network: nn.Sequential, is_bf16: bool) -> nn.Sequential:
    """The same modules, with a `ConvPool` wherever their options say that one is faster."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(threads)  # the two may share one OpenMP pool, which Numba resizes when it starts
    waiting, modules = list(network), list[nn.Module]()
    while waiting:
        conv, pool, after = (*waiting, None, None)[:3]
        has_relu = type(after) is nn.ReLU
        if type(conv) is nn.Conv2d and type(pool) is nn.MaxPool2d and _gains(conv, pool, has_relu, is_bf16):
            modules.append(ConvPool(conv, pool, has_relu))
            del waiting[: 2 + has_relu]
        else:
            modules.append(waiting.pop(0))
    return nn.Sequential(*modules)


def _gains(conv: nn.Conv2d, pool: nn.MaxPool2d, has_relu: bool, is_bf16: bool) -> bool:
    is_plain = (
        conv.groups == 1 and conv.dilation == (1, 1) and conv.padding_mode == "zeros" and pair(pool.padding) == (0, 0)
    )
    fits = conv.out_channels >= LANES and prod(pair(pool.kernel_size)) < DEAD and conv.weight.numel() <= _MOST_WEIGHTS
    # Torch's dense arithmetic is about three times as fast as ours for each product, and in bf16 five times.
    density = (0.5 if has_relu else 1) / prod(pair(pool.stride))
    return is_plain and fits and density <= (1 / 8 if is_bf16 and conv.in_channels > _THIN else 1 / 4)
