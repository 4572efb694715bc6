"""Changes to a batch of images (batch, channels, height, width) in 0..1, with one amount for each image."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cnncli.nn.device import sent

_LUMA = (0.299, 0.587, 0.114)
_FILLS = {"edge": "border", "reflect": "reflection", "black": "zeros"}


def warp(images: Tensor, matrix: np.ndarray, shift: np.ndarray, fill: str) -> Tensor:
    """Move each picture by `matrix` (batch, 2, 2) about its centre, then by `shift` (batch, 2) of its sides.

    The matrix acts on (x, y) in pixels, so angles are true on any aspect. There is one resampling.
    The geometry is worked out in NumPy, which is several times quicker than torch on so few numbers.
    """
    height, width = images.shape[2:]
    half = np.array([width / 2, height / 2], np.float32)
    inverse = np.linalg.inv(matrix) * half / half[:, None]  # in the sampler's units, where a side is 2
    xs, ys = ((np.arange(n) + 0.5) * (2 / n) - 1 for n in (width, height))
    # The same as `affine_grid`, many times faster on a CPU, since x and y each have a plane of their own.
    parts = inverse[..., :1] * xs - inverse @ (2 * shift[..., None]), inverse[..., 1:] * ys
    across, down = (sent(torch.from_numpy(part.astype(np.float32)), images.device) for part in parts)
    grid, mode = (across.unsqueeze(2) + down.unsqueeze(3)).permute(0, 2, 3, 1), _FILLS[fill]
    if mode == "border" and images.device.type == "mps":  # which lacks that mode
        edge = 1 - 0.5 / torch.from_numpy(half).to(images.device)
        grid, mode = grid.clamp(-edge, edge), "zeros"
    return functional.grid_sample(images, grid, padding_mode=mode, align_corners=False)


def matrices(*entries: np.ndarray | float) -> np.ndarray:
    """[[a, b], [c, d]] for each image, from the `entries` a, b, c and d."""
    return np.stack(np.broadcast_arrays(*entries), -1).reshape(-1, 2, 2)


def rotation(degrees: np.ndarray) -> np.ndarray:
    cos, sin = np.cos(np.deg2rad(degrees)), np.sin(np.deg2rad(degrees))
    return matrices(cos, sin, -sin, cos)


def brighten(images: Tensor, factor: Tensor) -> Tensor:
    return (images * each(factor, images)).clamp(0, 1)


def contrast(images: Tensor, factor: Tensor) -> Tensor:
    return torch.lerp(_grey(images).mean((1, 2, 3), keepdim=True), images, each(factor, images)).clamp(0, 1)


def saturate(images: Tensor, factor: Tensor) -> Tensor:
    return torch.lerp(_grey(images), images, each(factor, images)).clamp(0, 1)


def turn_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Rotate colours about the grey axis: a third of a turn takes red to green."""
    angle = each(2 * math.pi * turns, images)
    mean = images.mean(1, keepdim=True)
    across = (images.roll(1, 1) - images.roll(-1, 1)) / math.sqrt(3)
    return (mean + (images - mean) * angle.cos() + across * angle.sin()).clamp(0, 1)


def blur(images: Tensor, share: Tensor) -> Tensor:
    """Gaussian, with a deviation of `share` of the shorter side."""
    count, channels, height, width = images.shape
    sigma = (share * min(height, width)).clamp(min=1e-3)
    radius = math.ceil(3 * float(sigma.max()))
    taps = (-0.5 * (torch.arange(-radius, radius + 1) / sigma[:, None]) ** 2).softmax(1)
    taps = sent(taps.repeat_interleave(channels, 0), images.device)
    planes = functional.pad(images.reshape(1, -1, height, width), [radius] * 4, "replicate")
    planes = functional.conv2d(planes, taps[:, None, None, :], groups=count * channels)
    return functional.conv2d(planes, taps[:, None, :, None], groups=count * channels).reshape(images.shape)


def each(values: Tensor, images: Tensor) -> Tensor:
    """A value for each image, shaped to broadcast over it."""
    return sent(values, images.device).view(-1, 1, 1, 1)


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    return (images * sent(torch.tensor(_LUMA), images.device).view(3, 1, 1)).sum(1, keepdim=True)
