"""An image's true values: transparency, colour profiles, and the range that becomes black to white."""

import io
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

from .preprocessing import BACKGROUNDS, Preprocessing
from .raster import STRIP_PIXELS

# The profiles that editors and cameras call sRGB differ by up to 9 shades, where they take its curve for gamma 2.2.
_SRGB_TOLERANCE = 10
_RANGE_TOLERANCE = 0.05  # as a share of the range: new images may be a little darker or brighter than any before
_STRAY_SHARE = 0.01


def flatten(image: Image.Image, preprocessing: Preprocessing, factor: int) -> Image.Image:
    """An 8-bit image as opaque L, RGB or CMYK, with blocks of `factor` by `factor` pixels averaged."""
    if image.mode in ("L", "RGB", "CMYK") and not image.has_transparency_data:
        return image.reduce(factor) if factor > 1 else image
    flat = Image.new("RGB", (-(-image.width // factor), -(-image.height // factor)))
    rows = factor * max(1, STRIP_PIXELS // (image.width * factor))
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        if strip.has_transparency_data and preprocessing.alpha == "blend":
            canvas = Image.new("RGBA", strip.size, (*[BACKGROUNDS[preprocessing.background]] * 3, 255))
            strip = Image.alpha_composite(canvas, strip.convert("RGBA"))
        flat.paste(strip.convert("RGB").reduce(factor), (0, top // factor))
    return flat


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    transform = _srgb_transform(profile, image.mode) if profile and image.mode != "L" else None
    return transform.apply(image) if transform else image


def values_to_srgb(values: np.ndarray, full_scale: float | None, profile: bytes | None) -> np.ndarray:
    """Deep RGB values in sRGB. Pillow converts only 8 bits, so each value moves as far as its nearest shade does."""
    if not profile or not full_scale or values.shape[2] != 3:
        return values
    shades = np.rint(values * (255 / full_scale)).clip(0, 255).astype(np.uint8)
    moved = np.asarray(to_srgb(Image.fromarray(shades), profile), np.float32) - shades
    return values + moved * (full_scale / 255)


@lru_cache(maxsize=32)
def _srgb_transform(profile: bytes, mode: str) -> Any:
    """None if the profile is sRGB, which is told by what it does to colours, since names mislead."""
    from PIL import ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        # Without its one-pixel cache, a transform can be shared between threads.
        flags = ImageCms.Flags.NOCACHE
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags)
    except (OSError, ImageCms.PyCMSError):
        return None  # viewers, too, show a picture whose profile is broken
    if mode != "RGB":
        return transform
    colours = np.stack(np.meshgrid(*[np.arange(0, 256, 15, dtype=np.uint8)] * 3), axis=-1).reshape(1, -1, 3)
    change = np.abs(np.asarray(transform.apply(Image.fromarray(colours)), int) - colours).max()
    return transform if change > _SRGB_TOLERANCE else None


def range_problem(values: np.ndarray, levels: tuple[float, float], is_another_type: bool) -> str:
    """Why these values would leave nothing of the picture under these levels, or an empty text.

    An image of another type than the model was trained on may have been stretched on its way there. It must fit better.
    """
    black, white = levels
    width, (low, high) = white - black, (values.min(), values.max())
    if low > white + _RANGE_TOLERANCE * width or high < black - _RANGE_TOLERANCE * width:
        extent = "wholly"
    elif is_another_type and np.mean((values > white + width) | (values < black - width)) > _STRAY_SHARE:
        extent = "far"
    else:
        return ""
    converted = ", at the bit depth of the training images," if is_another_type else ""
    return f"its values{converted} are {low:g} to {high:g}: {extent} outside the model's range, {black:g} to {white:g}"
