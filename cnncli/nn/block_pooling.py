"""From a backbone block's patches to a few vectors that do not depend on where things lie in the image."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cnncli.layers.pretrained import Pooling

_USUAL_DIRECTIONS = 64
_USUAL_VARIANCE = 2.0  # times the mean variance: a direction that varies this much counts half towards being odd
_ODDEST_SHARPNESS = 1.5  # of the softmax over the patches' standardised distances
_MOST_PATCHES_TO_FIT = 20_000
_DEVIATION = 0.25  # of each feature. There are thousands, and at 1 a gradient step would move the logits too far.


class BlockOutput(NamedTuple):
    patches: Tensor  # (batch, places, channels), row by row
    token: Tensor | None  # the class token; in a network without one, its embedding, at the last block only
    grid: tuple[int, int]


class Standardize(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mean, self.scale = nn.Buffer(torch.zeros(width)), nn.Buffer(torch.ones(width))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.scale

    def undo(self, values: Tensor) -> Tensor:
        return values * self.scale + self.mean

    def fit(self, values: Tensor) -> None:
        std, mean = torch.std_mean(values, 0, correction=0)
        floor = 0.1 * std.mean() + 1e-3 * mean.abs().mean() + 1e-6  # for features that these images do not vary
        self.mean.copy_(mean)
        self.scale.copy_((std + floor) / _DEVIATION)


class Oddest(nn.Module):
    """A mean of the patches in which those least like the training images' count most.

    A small defect is one patch among hundreds, which a plain mean dilutes and a maximum loses among the edges.
    The distance is Mahalanobis's, with only the leading directions of variance discounted.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(channels))
        self.usual = nn.Buffer(torch.zeros(channels, max(1, min(_USUAL_DIRECTIONS, channels // 4))))

    def forward(self, patches: Tensor) -> Tensor:
        offsets = patches - self.mean
        distances = (offsets * offsets).sum(2) - (offsets @ self.usual).square().sum(2)
        typical = distances.mean(1, keepdim=True)
        spread = _deviation(distances)[:, None] + 1e-3 * typical
        weights = (_ODDEST_SHARPNESS * (distances - typical) / spread).softmax(1)
        return (weights[:, None] @ patches)[:, 0]

    def fit(self, patches: Tensor) -> None:
        flat = patches.flatten(0, 1).cpu()  # Apple's GPU has no eigendecomposition
        flat = flat[torch.linspace(0, len(flat) - 1, min(len(flat), _MOST_PATCHES_TO_FIT)).long()]
        offsets = flat - flat.mean(0)
        variances, directions = torch.linalg.eigh((offsets.T @ offsets / len(flat)).double())
        variances = variances.clamp(min=1e-12)
        discounts = (variances / (variances + _USUAL_VARIANCE * variances.mean())).sqrt()
        self.mean.copy_(flat.mean(0))
        self.usual.copy_((directions * discounts)[:, -self.usual.shape[1] :])


class BlockPool(nn.Module):
    """One block's features, by the name of their pooling. Each is standardised by statistics that `fit` sets."""

    def __init__(self, poolings: Sequence[Pooling], channels: int, token_width: int) -> None:
        super().__init__()
        self.widths = {name: token_width if name == "token" else channels for name in poolings}
        self.scalers = nn.ModuleDict({name: Standardize(width) for name, width in self.widths.items()})
        self.oddest = Oddest(channels) if "oddest" in poolings else None

    def forward(self, block: BlockOutput) -> list[Tensor]:
        with torch.autocast(block.patches.device.type if not block.patches.is_meta else "cpu", enabled=False):
            return [scaler(self._pooled(name, block)) for name, scaler in self.scalers.items()]

    def fit(self, block: BlockOutput) -> None:
        """Set the statistics from the `block`'s output for some training images."""
        if self.oddest:
            self.oddest.fit(block.patches.float())
        for name, scaler in self.scalers.items():
            scaler.fit(self._pooled(name, block))  # type: ignore[operator]

    def _pooled(self, name: str, block: BlockOutput) -> Tensor:
        patches = block.patches.float()
        if name == "token" and block.token is not None:
            return block.token.float()
        if name == "oddest" and self.oddest:
            return self.oddest(patches)
        if name == "std":
            return _deviation(patches)
        return {"mean": torch.mean, "max": torch.amax, "min": torch.amin}[name](patches, 1)  # type: ignore[operator]


def _deviation(values: Tensor) -> Tensor:
    """Along the second axis. Unlike `torch.std`, it has a gradient where all values are equal."""
    offsets = values - values.mean(1, keepdim=True)
    return ((offsets * offsets).mean(1) + 1e-10).sqrt()
