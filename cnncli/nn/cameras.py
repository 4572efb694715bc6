"""Copies of images as another camera would take them. A head that has seen some learns what not to rely on."""

import io

import numpy as np
from PIL import Image

from cnncli.data.images import Images

COPIED_SHARE = 1 / 8
_FEWEST_COPIES, _MOST_COPIES = 32, 500


def by_content(images: Images, rows: np.ndarray, count: int) -> np.ndarray:
    """The places in `rows` of `count` of the `images`, drawn by their content, so that new images displace few."""
    return np.argsort(images.facts["fingerprint"][rows], kind="stable")[:count]


def copied(images: Images, rows: np.ndarray) -> np.ndarray:
    """The places in `rows` of the `images` that get a changed copy."""
    count = int(np.clip(COPIED_SHARE * len(rows), _FEWEST_COPIES, _MOST_COPIES))
    return np.sort(by_content(images, rows, count))


def another_camera(pixels: np.ndarray, original_size: tuple[int, int], seed: int) -> np.ndarray:
    """One image with another exposure, tone curve, white balance, resolution and JPEG quality, drawn by `seed`.

    `pixels` are uint8 (height, width, channels), resized from an image of `original_size` (width, height).
    """
    rng, (height, width, channels) = np.random.default_rng(seed), pixels.shape
    gamma, gain, *tint = np.exp(rng.uniform([-0.2, -0.3, *[-0.04] * channels], [0.2, 0.2, *[0.04] * channels]))
    is_grey = not np.ptp(pixels, axis=2).any()
    toned = 255 * (pixels / 255) ** gamma * gain * (1 if is_grey else np.array(tint))
    image = Image.fromarray(toned.clip(0, 255).round().astype(np.uint8).squeeze(2 if channels == 1 else ()))
    # The camera's pixels are the original's: a small image loses detail even though it was enlarged since.
    scale, file = rng.uniform(0.4, 1), io.BytesIO()
    size = [max(1, min(now, round(was * scale))) for now, was in zip((width, height), original_size, strict=True)]
    image.resize((size[0], size[1]), Image.Resampling.BICUBIC).save(file, "JPEG", quality=int(rng.integers(40, 96)))
    return np.asarray(Image.open(file).resize((width, height), Image.Resampling.BICUBIC)).reshape(pixels.shape)
