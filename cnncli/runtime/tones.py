"""An image's true values: colour profiles, transparency, and more than 8 bits a sample."""

import io
import re
import sys
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from .errors import UnreadableImage
from .formats import open_image, upright

_DEEP_COLOUR = re.compile(r"(RGB|RGBA|RGBX|LA);16([BLN])")
_WHITE_IS_ZERO, _SEPARATE_PLANES = 0, 2


def blend(image: Image.Image, background: int) -> Image.Image:
    """An 8-bit image as L, RGB or CMYK, with any transparency blended on a grey level."""
    if image.has_transparency_data:
        canvas = Image.new("RGBA", image.size, (background, background, background, 255))
        return Image.alpha_composite(canvas, image.convert("RGBA")).convert("RGB")
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    transform = _srgb_transform(profile, image.mode) if profile and image.mode != "L" else None
    return transform.apply(image) if transform else image


@lru_cache(maxsize=32)
def _srgb_transform(profile: bytes, mode: str) -> Any:
    from PIL import ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" in ImageCms.getProfileDescription(source):
            return None
        # Without its one-pixel cache, a transform can be shared between threads.
        flags = ImageCms.Flags.NOCACHE
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags)
    except (OSError, ImageCms.PyCMSError):
        return None  # viewers, too, show a picture whose profile is broken


def deep_samples(image: Image.Image, content: bytes | None) -> np.ndarray | None:
    """The upright samples of an image with more than 8 bits, else None.

    Shaped (height, width, channels): grey, grey and alpha, RGB, or RGBA, with alpha out of 65,535.
    """
    tags = getattr(image, "tag_v2", {})
    inverted = image.mode == "I;16" and tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    in_planes = tags.get(ExifTags.Base.PlanarConfiguration) == _SEPARATE_PLANES
    if image.mode.startswith(("I", "F")):
        samples = np.asarray(upright(image))[..., None]
    elif content and not in_planes and (layout := _DEEP_COLOUR.fullmatch(str(_decoder_arguments(image)[0]))):
        samples = _deep_colour(content, *layout.groups())
    elif image.mode != "CMYK" and (
        16 in tags.get(ExifTags.Base.BitsPerSample, ()) or 65535 in _decoder_arguments(image)
    ):
        raise UnreadableImage(
            "16-bit colour in a layout that would be misread: save it as a PNG or an interleaved TIFF"
        )
    else:
        return None
    if (clear := image.info.get("transparency")) is not None:
        samples = np.dstack([samples, 65535 * (samples != np.array(clear)).any(axis=2)])
    return 65535 - samples if inverted else samples


def _decoder_arguments(image: Image.Image) -> tuple[Any, ...]:
    tiles = getattr(image, "tile", None)
    arguments = tiles[0].args if tiles else None
    return arguments if isinstance(arguments, tuple) else (arguments,)


def _deep_colour(content: bytes, bands: str, order: str) -> np.ndarray:
    """Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it yields the low one."""

    def decode(raw_mode: str) -> np.ndarray:
        image: Any = open_image(content)
        image.tile = [
            tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
            for tile in image.tile
        ]
        return np.asarray(upright(image)).astype(np.uint16)

    if bands == "LA":
        both = decode("RGBA")
        return both[..., 0::2] << 8 | both[..., 1::2]
    is_big_endian = order == "B" or (order == "N" and sys.byteorder == "big")
    return decode(f"{bands};16{order}") << 8 | decode(f"{bands};16{'L' if is_big_endian else 'B'}")


def usual_levels(brightest: float) -> tuple[float, float]:
    """Black and white for a deep image when no range was fitted: the smallest usual scale that holds it."""
    return 0.0, next((top for top in (1.0, 255.0, 4095.0, 65535.0) if brightest <= top), brightest)
