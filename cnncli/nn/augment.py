"""Random augmentation of whole batches. Amounts are drawn on the CPU, so every device gets the same ones."""

import numpy as np
import torch
from torch import Tensor

from cnncli.config.schema import Augment
from cnncli.nn import transforms
from cnncli.nn.device import laid_out, sent
from cnncli.nn.transforms import each, matrices


class Draws:
    """Random amounts for each image of a batch, or for the share of them that this process holds."""

    def __init__(
        self, rng: np.random.Generator, count: int, share: slice = slice(None), phases: np.ndarray | None = None
    ) -> None:
        """`phases` holds a number for each image, which picks its flip and rises by one in each epoch."""
        self.rng, self.count, self.share = rng, count, share
        self.phases = (rng.integers(4, size=count) if phases is None else phases)[share]

    def within(self, spread: float) -> np.ndarray:
        return self.rng.uniform(-spread, spread, self.count)[self.share]

    def around(self, centre: float, spread: float) -> Tensor:
        return torch.from_numpy(centre + self.within(spread)).float()

    def uniform(self, low: float, high: float) -> Tensor:
        return self.around((low + high) / 2, (high - low) / 2)

    def chance(self, probability: float) -> Tensor:
        return self.uniform(0, 1) < probability

    def beta(self, alpha: float) -> Tensor:
        return torch.from_numpy(self.rng.beta(alpha, alpha, self.count)[self.share]).float()


def augment(images: Tensor, targets: Tensor, options: Augment, draws: Draws) -> tuple[Tensor, Tensor]:
    """Images (batch, channels, height, width) in 0..1 and their targets (batch, classes), changed at random."""
    images = _move(images, options, draws)
    for amount, centre, change in (
        (options.brightness, 1, transforms.brighten),
        (options.contrast, 1, transforms.contrast),
        (options.saturation, 1, transforms.saturate),
        (options.hue, 0, transforms.turn_hue),
    ):
        if amount:
            images = change(images, draws.around(centre, amount))
    if options.blur:
        images = transforms.blur(images, draws.uniform(0, options.blur))
    if options.erase:
        area = draws.uniform(0.02, 0.25) * draws.chance(options.erase)
        images = images.masked_fill(_rectangles(images, area, draws.around(0, 0.6).exp(), draws), 0.5)
    images = laid_out(images)
    return _mix(images, targets, options, draws) if options.mixup or options.cutmix else (images, targets)


def _move(images: Tensor, options: Augment, draws: Draws) -> Tensor:
    # Flips take turns, so that every view of an image comes before any comes again.
    mirror_x = (draws.phases % 2 == 1) & (options.flip in ("horizontal", "both"))
    mirror_y = (draws.phases // (2 if options.flip == "both" else 1) % 2 == 1) & (options.flip in ("vertical", "both"))
    if not options.warps:
        for mirrored, axis in ((mirror_x, 3), (mirror_y, 2)):
            if mirrored.any():
                images = torch.where(each(torch.from_numpy(mirrored), images), images.flip(axis), images)
        return images
    zoom, stretch = 1 + draws.within(options.zoom), np.sqrt(1 + draws.within(options.stretch))
    scale = matrices(zoom * stretch * (1 - 2 * mirror_x), 0, 0, zoom / stretch * (1 - 2 * mirror_y))
    shear = matrices(1, np.tan(np.deg2rad(draws.within(options.shear))), 0, 1)
    matrix = transforms.rotation(draws.within(options.rotate)) @ shear @ scale
    shift = np.stack([draws.within(options.shift), draws.within(options.shift)], 1)
    if not options.resamples:  # whole pixels keep the picture sharp; rounding at random keeps the mean distance
        sides = np.array([images.shape[3], images.shape[2]])
        shift = np.floor(shift * sides + 0.5 + np.stack([draws.within(0.5), draws.within(0.5)], 1)) / sides
    return transforms.warp(images, matrix, shift, options.fill)


def _mix(images: Tensor, targets: Tensor, options: Augment, draws: Draws) -> tuple[Tensor, Tensor]:
    """Each image takes in some of its neighbour in the batch, which is already in random order."""
    pastes = draws.chance(0.5 if options.mixup and options.cutmix else float(options.cutmix > 0))
    pasted = _rectangles(images, draws.beta(options.cutmix or 1), torch.ones(len(images)), draws)
    taken = torch.where(each(pastes, images), pasted.float(), each(draws.beta(options.mixup or 1), images))
    share = taken.mean((1, 2, 3))[:, None]
    return torch.lerp(images, images.roll(1, 0), taken), torch.lerp(targets, targets.roll(1, 0), share)


def _rectangles(images: Tensor, area: Tensor, aspect: Tensor, draws: Draws) -> Tensor:
    """A mask (batch, 1, height, width) of one rectangle for each image, with a share `area` of it."""

    def band(pixels: int, share: Tensor) -> Tensor:
        start = draws.uniform(0, 1) * (1 - share.clamp(max=1))
        centres = (torch.arange(pixels) + 0.5) / pixels
        return sent((centres >= start[:, None]) & (centres < (start + share)[:, None]), images.device)

    rows, columns = band(images.shape[2], (area / aspect).sqrt()), band(images.shape[3], (area * aspect).sqrt())
    return rows[:, None, :, None] & columns[:, None, None, :]
