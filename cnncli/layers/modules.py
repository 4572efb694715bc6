"""The few modules that torch.nn lacks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_NOISE_VARIANCE = 5e-4  # added to each variance, so that whitening does not amplify noise


class Normalize(nn.Module):
    """Standardises pixels in 0..1 by each channel's mean and deviation, which are stored with the weights."""

    mean: Tensor
    std: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.full((channels, 1, 1), 0.5))
        self.register_buffer("std", torch.full((channels, 1, 1), 0.25))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class Whitening(nn.Conv2d):
    """A convolution whose filters are set by `fit`, and never by a gradient."""

    def __init__(self, *sizes: Any, **options: Any) -> None:
        super().__init__(*sizes, **options | {"bias": False})  # type: ignore[arg-type]
        filters = self.weight.detach()
        del self.weight
        self.register_buffer("weight", filters)

    def fit(self, images: Tensor) -> None:
        spaced = nn.functional.unfold(images, self.kernel_size, self.dilation, self.padding, stride=self.kernel_size)  # type: ignore[arg-type]
        patches = spaced.transpose(1, 2).flatten(0, 1).double()
        variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
        filters = (directions / (variances + _NOISE_VARIANCE).sqrt()).T
        self.weight.copy_(torch.cat([filters, -filters]).view(self.weight.shape))


class SumPool(nn.AvgPool2d):
    kernel_size: tuple[int, int]

    def forward(self, maps: Tensor) -> Tensor:
        # `divisor_override=1` would do this too, but the ONNX exporter drops it silently.
        return super().forward(maps) * (self.kernel_size[0] * self.kernel_size[1])


class UnevenPool(nn.Module):
    """Pooling with more padding after the maps than before them, which torch's pools do not offer."""

    def __init__(self, kind: str, size: tuple[int, int], stride: tuple[int, int], sides: tuple[int, ...]) -> None:
        super().__init__()
        self.kind, self.pool = kind, POOLS[kind](size, stride)
        self.pad = PADS["replicate" if kind == "max" else "zeros"](sides)  # a copy of the edge changes no maximum

    def forward(self, maps: Tensor) -> Tensor:
        pooled = self.pool(self.pad(maps))
        if self.kind != "avg":
            return pooled
        return pooled / self.pool(self.pad(torch.ones_like(maps[:, :1])))  # the share of each window that is no padding


class GlobalPool(nn.Module):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.reduce = {"avg": torch.mean, "max": torch.amax, "sum": torch.sum}[kind]

    def forward(self, maps: Tensor) -> Tensor:
        return self.reduce(maps, (2, 3))  # type: ignore[operator]

    def extra_repr(self) -> str:
        return self.reduce.__name__


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels at each position, as in ConvNeXt."""

    def forward(self, maps: Tensor) -> Tensor:
        return super().forward(maps.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int, units: int) -> None:
        super().__init__()
        self.squeeze, self.excite = nn.Conv2d(channels, units, 1), nn.Conv2d(units, channels, 1)

    def forward(self, maps: Tensor) -> Tensor:
        return maps * self.excite(self.squeeze(maps.mean((2, 3), keepdim=True)).relu()).sigmoid()


class Branches(nn.ModuleDict):
    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat([branch(inputs) for branch in self.values()], dim=1)


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, inputs: Tensor) -> Tensor:
        return self.body(inputs) + self.shortcut(inputs)


ACTIVATIONS = {
    kind.__name__.lower(): kind
    for kind in (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.Sigmoid, nn.Tanh, nn.GELU, nn.SiLU, nn.Hardswish)
}
PADS: dict[str, Callable[..., nn.Module]] = {
    "zeros": nn.ZeroPad2d,
    "reflect": nn.ReflectionPad2d,
    "replicate": nn.ReplicationPad2d,
    "circular": nn.CircularPad2d,
}
POOLS: dict[str, Callable[..., nn.Module]] = {
    "max": nn.MaxPool2d,
    "avg": partial(nn.AvgPool2d, count_include_pad=False),
    "sum": SumPool,
}
