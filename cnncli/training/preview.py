"""Training images as the network will see them."""

import numpy as np
from PIL import Image

from cnncli.config.schema import Config
from cnncli.data.dataset import Dataset
from cnncli.nn.augment import Draws, augment
from cnncli.nn.device import as_images, as_pixels
from cnncli.nn.losses import loss_for
from cnncli.reports.contact_sheets import Strip, contact_sheet

_COLUMNS = 8


def augmented_sheet(dataset: Dataset, config: Config, count: int) -> Image.Image:
    """With augmentation, a row of images as loaded and rows of draws below it; without, just images."""
    rng, options = np.random.default_rng(config.train.seed), config.augment
    rows = rng.permutation(dataset.rows["train"])
    rows = np.resize(rows, _COLUMNS) if options.is_on else rows[:count]
    pixels = dataset.images.take(rows)
    height, width = pixels.shape[1:3]
    strips = [Strip(f"As loaded, {height}×{width}", list(pixels), ["; ".join(dataset.samples[r].labels) for r in rows])]
    if options.is_on:
        repeated = np.resize(np.arange(len(rows)), max(_COLUMNS, count - _COLUMNS))
        targets = loss_for(dataset.task).soft_targets(dataset.targets[rows[repeated]])
        images, _ = augment(as_images(pixels[repeated]), targets, options, Draws(rng, len(repeated)))
        named = ", ".join(f"{key} {value}" for key, value in options.model_dump(exclude_defaults=True).items())
        strips.append(Strip(f"Augmented: {named}", list(as_pixels(images))))
    return contact_sheet(strips, columns=_COLUMNS)
