"""Run the sparse kernels as plain Python, with vectors that check their bounds. Needs NUMBA_DISABLE_JIT=1."""

import numpy as np
import torch
from torch import nn

from cnncli.nn import sparse
from cnncli.nn.sparse import kernels


def lanes(array, at, count=sparse.LANES):
    assert array.ndim == 1 and 0 <= at <= len(array) - count, (at, array.shape)
    return array[at : at + count]


def unequal_bits(array, at, byte):
    return np.packbits(lanes(array, at, sparse.BITS) != byte, bitorder="little").view(np.uint64)[0]


kernels.load = lambda array, at: lanes(array, at).astype(np.float32)
kernels.store = lambda array, at, vector: np.copyto(lanes(array, at), vector, casting="unsafe")
kernels.fill = lambda number: np.full(sparse.LANES, number, np.float32)
kernels.unequal_bits, kernels.trailing_zeros = unequal_bits, lambda bits: np.bitwise_count(~bits & bits - 1)
kernels.fma = lambda a, b, c: a * b + c
kernels.if_wins = lambda challenger, best, then, otherwise: np.where(challenger > best, then, otherwise)

torch.manual_seed(0)
for channels, filters, kernel, window, sides in [
    (1, 16, (1, 1), 2, (4, 4)),
    (3, 17, (3, 3), 2, (6, 4)),
    (5, 19, (2, 4), 2, (5, 7)),
    (17, 33, (3, 1), 3, (5, 3)),
    (1, 70, (2, 2), 2, (5, 5)),
    (2, 16, (2, 2), 2, (25, 23)),
]:
    conv, inputs = nn.Conv2d(channels, filters, kernel), torch.randn(2, channels, *sides)
    blocks = nn.Sequential(conv, nn.MaxPool2d(window), nn.ReLU()), sparse.ConvPool(conv, nn.MaxPool2d(window), True)
    for needs_grad in (False, True):  # a first layer's inputs need none, and it has a kernel of its own
        wanted = [conv.weight, *[inputs.requires_grad_(needs_grad)] * needs_grad]
        gradients = [torch.autograd.grad(block(inputs).sum(), wanted) for block in blocks]
        torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)
print("in bounds")
