"""The one way from an image to the pixels that a network sees."""

import os
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from . import tones
from .errors import UnreadableImage
from .formats import open_image, orientation, read_file, upright

Source = str | os.PathLike[str] | bytes | Image.Image | np.ndarray
Box = tuple[float, float, float, float]

_BACKGROUNDS = {"white": 255, "gray": 128, "black": 0}


@dataclass(frozen=True)
class Preprocessing:
    height: int
    width: int
    color: str = "rgb"
    resize: str = "squash"
    background: str = "white"
    resample: str = "bilinear"
    levels: tuple[float, float] | None = None  # the values of a deep image that become black and white

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, 3 if self.color == "rgb" else 1

    def scaled_size(self, width: float, height: float) -> tuple[int, int]:
        """The width and height that a whole picture is scaled to, before any padding or cropping."""
        if self.resize == "squash":
            return self.width, self.height
        scale = (min if self.resize == "pad" else max)(self.width / width, self.height / height)
        return max(1, round(width * scale)), max(1, round(height * scale))


class Picture(NamedTuple):
    pixels: np.ndarray  # uint8, (height, width, channels)
    size: tuple[int, int]  # the upright original's width and height
    deep: np.ndarray | None = None  # a deep image's resized values, before they are cut to 8 bits


def load(source: Source, preprocessing: Preprocessing) -> Picture:
    """Decode a path, a file's bytes, a Pillow image or an array: upright, opaque, in sRGB and resized."""
    try:
        return _load(source, preprocessing)
    except Exception as error:  # decoders answer damaged files with exceptions of every kind
        raise UnreadableImage(str(error) or type(error).__name__) from error


def _load(source: Source, preprocessing: Preprocessing) -> Picture:
    if isinstance(source, np.ndarray):
        return _from_array(source, preprocessing)
    if isinstance(source, Image.Image):
        # While it is still undecoded its file says the same, and gives exactly what the path would.
        if not (getattr(source, "tile", None) and getattr(source, "filename", "") and source.tell() == 0):
            return _from_image(source.copy(), None, preprocessing)
        source = source.filename  # type: ignore[attr-defined]
    content = source if isinstance(source, bytes) else read_file(source)  # type: ignore[arg-type]
    return _from_image(open_image(content), content, preprocessing)


def _from_array(array: np.ndarray, preprocessing: Preprocessing) -> Picture:
    if array.ndim not in (2, 3) or np.atleast_3d(array).shape[2] not in (1, 3, 4) or not array.size:
        raise UnreadableImage(f"an array must be (height, width) or (height, width, 3), not {array.shape}")
    samples = np.atleast_3d(array)
    if samples.dtype == np.uint8:
        image = Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples)
        return _from_image(image, None, preprocessing)
    if preprocessing.levels is None and samples.min() < 0:
        raise UnreadableImage("the array has negative values: pass plain pixels, the model normalises them")
    opaque = 65535 if samples.dtype == np.uint16 else tones.usual_levels(float(samples.max()))[1]
    return _from_deep(samples, preprocessing, opaque)


def _from_image(image: Image.Image, content: bytes | None, preprocessing: Preprocessing) -> Picture:
    if (samples := tones.deep_samples(image, content)) is not None:
        return _from_deep(samples, preprocessing)
    profile = image.info.get("icc_profile")
    drafted = image.format in ("JPEG", "MPO")
    if drafted:
        image, size, box = _draft(image, preprocessing)
    else:
        image = upright(image)
        size, box = image.size, (0, 0, *image.size)
    image = tones.blend(image, _BACKGROUNDS[preprocessing.background])
    if not drafted and (factor := _reduction(size, preprocessing)) > 1:
        # The averaging that a JPEG decoder does, so that a picture's format hardly changes its pixels.
        image, box = image.reduce(factor), (0, 0, size[0] / factor, size[1] / factor)
    return Picture(_finish(tones.to_srgb(_resize(image, box, preprocessing), profile), preprocessing), size)


def _reduction(size: tuple[int, int], preprocessing: Preprocessing) -> int:
    """By how much blocks of pixels may be averaged first. The margin lets the real filter smooth out their grid."""
    width, height = preprocessing.scaled_size(*size)
    return next((n for n in (8, 4, 2) if min(size[0] / width, size[1] / height) >= 1.4 * n), 1)


def _draft(image: Image.Image, preprocessing: Preprocessing) -> tuple[Image.Image, tuple[int, int], Box]:
    """Decode a JPEG straight to a fraction of its size: the upright result, the full size, and the part it covers."""
    turn = orientation(image)
    size = (image.height, image.width) if turn in (5, 6, 7, 8) else image.size
    factor = _reduction(size, preprocessing)
    image.draft(None, (image.width // factor, image.height // factor))
    image = upright(image)
    factor = round(max(size) / max(image.size))
    width, height = size[0] / factor, size[1] / factor
    # The decoder rounds sizes up, and turning the picture can move that slack to the left or the top.
    left = image.width - width if turn in (2, 3, 6, 7) else 0
    top = image.height - height if turn in (3, 4, 7, 8) else 0
    return image, size, (left, top, left + width, top + height)


def _from_deep(samples: np.ndarray, preprocessing: Preprocessing, opaque: float = 65535) -> Picture:
    height, width, channels = samples.shape

    def resized(planes: np.ndarray) -> np.ndarray:
        images = (Image.fromarray(plane) for plane in np.moveaxis(planes, 2, 0))
        return np.dstack([np.asarray(_resize(image, (0, 0, width, height), preprocessing)) for image in images])

    values = np.nan_to_num(samples.astype(np.float32), posinf=0, neginf=0)
    alpha: np.ndarray | float = 1.0
    if channels in (2, 4):
        cover = values[..., -1:] / np.float32(opaque)
        values, alpha = values[..., :-1] * cover, resized(cover).clip(1e-6, 1)
    black, white = preprocessing.levels or tones.usual_levels(float(values.max()))
    values = resized(values) / alpha
    shades = ((values - black) / (white - black)).clip(0, 1) * 255
    shades = np.rint(shades * alpha + _BACKGROUNDS[preprocessing.background] * (1 - alpha)).astype(np.uint8)
    image = Image.fromarray(shades[..., 0] if channels < 3 else shades)
    return Picture(_finish(image, preprocessing), (width, height), values)


def _resize(image: Image.Image, box: Box, preprocessing: Preprocessing) -> Image.Image:
    left, top, right, bottom = box
    width, height = preprocessing.scaled_size(right - left, bottom - top)
    if preprocessing.resize == "crop":
        trim_x = (right - left) * (1 - preprocessing.width / width) / 2
        trim_y = (bottom - top) * (1 - preprocessing.height / height) / 2
        box = (left + trim_x, top + trim_y, right - trim_x, bottom - trim_y)
        width, height = preprocessing.width, preprocessing.height
    return image.resize((width, height), Image.Resampling[preprocessing.resample.upper()], box)


def _finish(image: Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    height, width, channels = preprocessing.shape
    mode = "RGB" if channels == 3 else "L"
    if image.mode != mode:
        image = image.convert(mode)
    if image.size != (width, height):
        canvas = Image.new(mode, (width, height), (_BACKGROUNDS[preprocessing.background],) * channels)
        canvas.paste(image, ((width - image.width) // 2, (height - image.height) // 2))
        image = canvas
    return np.asarray(image).reshape(height, width, channels)
