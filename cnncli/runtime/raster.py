"""Images that a Pillow image cannot hold: more than 8 bits a sample, or bands to choose from."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from .errors import UnreadableImage
from .formats import open_image, upright

STRIP_PIXELS = 4_000_000  # large images are converted a strip at a time, so that no wider copy of them is whole

# Floats count as 0..1 although filters overshoot that range, and although a few pixels are hot.
_OVERSHOOT, _STRAY_SHARE = 0.1, 0.01
_DEEP_COLOUR = re.compile(r"(RGB|RGBA|RGBX|LA);16([BLN])")
_WHITE_IS_ZERO, _UNSIGNED = 0, 1


@dataclass(frozen=True)
class Raster:
    samples: np.ndarray  # upright, (height, width, bands)
    bits: int | None  # None for floats and for signed or wide integers, whose type does not say what is white
    colours: int | None  # how many of the first bands make the picture, 1 or 3, if that is known
    has_alpha: bool = False  # in the band after those
    profile: bytes | None = None
    has_more_pages: bool = False

    @cached_property
    def full_scale(self) -> float | None:
        """The value of white: by the type, or else by the two scales in which pictures are passed around.

        None for anything else, which is measurements in some unit.
        """
        if self.bits:
            return 2.0**self.bits - 1
        could_be_8_bits, brightest, strays = True, 0.0, 0
        for strip in map(as_floats, self.strips()):
            could_be_8_bits = could_be_8_bits and np.array_equal(strip, np.rint(strip).clip(0, 255))
            brightest = max(brightest, strip.max())
            strays += int(np.sum((strip < -_OVERSHOOT) | (strip > 1 + _OVERSHOOT)))
        is_float = self.samples.dtype.kind == "f"
        if could_be_8_bits and (brightest > 1 or not is_float):
            return 255.0
        return 1.0 if is_float and strays <= _STRAY_SHARE * self.samples.size else None

    def strips(self) -> Iterator[np.ndarray]:
        height, width, _ = self.samples.shape
        rows = max(1, STRIP_PIXELS // width)
        return (self.samples[top : top + rows] for top in range(0, height, rows))

    def picked(self, bands: tuple[int, ...] | None, keep_alpha: bool) -> "Raster":
        """Only the bands that make the picture: grey or RGB, and perhaps alpha."""
        count = self.samples.shape[2]
        if bands:
            if max(bands) > count:
                raise UnreadableImage(f"data.bands asks for band {max(bands)}, and it has only {count}")
            return Raster(self.samples[..., [band - 1 for band in bands]], self.bits, len(bands))
        if self.colours is None:
            raise UnreadableImage(
                f"it has {count} bands: set data.bands to the one to read as grey, or to the three to read as "
                f"red, green and blue, such as [1, 2, {min(count, 3)}]"
            )
        has_alpha = self.has_alpha and keep_alpha
        return replace(self, samples=self.samples[..., : self.colours + has_alpha], has_alpha=has_alpha)

    def to_image(self) -> Image.Image:
        """At 8 bits, with the full scale as white."""
        samples = self.samples
        if samples.dtype != np.uint8 or self.bits != 8:
            step = np.float32(255 / (self.full_scale or 1))
            samples = np.vstack([np.rint(as_floats(s) * step).clip(0, 255).astype(np.uint8) for s in self.strips()])
        image = Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples)
        image.info["icc_profile"] = self.profile
        return image


def as_floats(samples: np.ndarray) -> np.ndarray:
    """A float32 copy in which whatever is no number is 0."""
    with np.errstate(over="ignore"):
        floats = samples.astype(np.float32)
    return np.nan_to_num(floats, copy=False, posinf=0, neginf=0) if samples.dtype.kind == "f" else floats


def from_samples(samples: np.ndarray, bits: int | None, profile: bytes | None = None) -> Raster:
    """Grey, grey and alpha, RGB or RGBA, by the number of bands."""
    bands = samples.shape[2]
    return Raster(samples, bits, {1: 1, 2: 1, 3: 3, 4: 3}.get(bands), bands in (2, 4), profile)


def from_plain_image(image: Image.Image) -> Raster:
    """An 8-bit image's samples."""
    mode = ("L" if image.mode in ("1", "L", "LA") else "RGB") + ("A" if image.has_transparency_data else "")
    return from_samples(np.atleast_3d(np.asarray(upright(image).convert(mode))), 8, image.info.get("icc_profile"))


def from_deep_image(image: Image.Image, content: bytes | None) -> Raster | None:
    """The samples of an image with more than 8 bits, else None. `content` is its file, if it has one."""
    tags = getattr(image, "tag_v2", {})
    bits: int | None = 16
    if image.mode.startswith(("I", "F")):
        samples = np.asarray(upright(image))[..., None]
        if image.mode.startswith("I;16"):
            bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
            if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
                samples = 2**bits - 1 - samples
        elif (image.format, image.mode) != ("PPM", "I"):
            bits = None
            if tags and tags.get(ExifTags.Base.SampleFormat, (_UNSIGNED,))[0] == _UNSIGNED:
                samples = samples.view(np.uint32)  # Pillow has only signed 32-bit integers
    elif content and (layout := deep_colour_layout(image)):
        samples = _deep_colour(content, *layout.groups())
    elif 65535 in _decoder_arguments(image):
        raise UnreadableImage("16-bit colour in a PPM file would be cut to 8 bits: save it as a PNG or a TIFF")
    else:
        return None
    if (clear := image.info.get("transparency")) is not None:
        samples = np.dstack([samples, (samples != np.array(clear)).any(axis=2) * np.uint16(65535)])
    return from_samples(samples, bits, image.info.get("icc_profile"))


def deep_colour_layout(image: Image.Image) -> re.Match[str] | None:
    """The bands and byte order of an undecoded image with interleaved 16-bit colour."""
    return _DEEP_COLOUR.fullmatch(str(_decoder_arguments(image)[0]))


def _decoder_arguments(image: Image.Image) -> tuple[Any, ...]:
    tiles = getattr(image, "tile", None)
    arguments = tiles[0].args if tiles else None
    return arguments if isinstance(arguments, tuple) else (arguments,)


def _deep_colour(content: bytes, bands: str, order: str) -> np.ndarray:
    """Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it yields the low one.

    That reads such PNG files, and the TIFF files that cameras and scanners write, with no further package.
    """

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
