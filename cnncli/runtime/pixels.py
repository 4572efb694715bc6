"""The one way from an image to the pixels that a network sees."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from . import tones
from .arrays import Tensor, is_array, read_array
from .dicom import read_dicom
from .errors import UnreadableImage
from .formats import PILLOW_FORMATS, is_dicom, is_tiff, open_image, orientation, read_file, upright
from .preprocessing import BACKGROUNDS, Preprocessing
from .raster import Raster, as_floats, from_deep_image, from_plain_image
from .tiff import open_tiff

Source = str | os.PathLike[str] | bytes | Image.Image | np.ndarray | Tensor
Box = tuple[float, float, float, float]

_RGBA_SAMPLE_SIDE = 128


class Original(NamedTuple):
    """What an image was before it became pixels. Training fits its preprocessing to this."""

    bits: int | None = 8  # as in `Raster`
    full_scale: float | None = 255
    values: np.ndarray | None = None  # a deep image's resized values, before they are cut to 8 bits
    rgba: np.ndarray | None = None  # an even sample of a transparent image's pixels, before they are blended
    has_more_pages: bool = False
    range_problem: str = ""  # why the pixels show nothing of the picture


class Picture(NamedTuple):
    pixels: np.ndarray  # uint8, (height, width, channels)
    size: tuple[int, int]  # the upright original's width and height
    original: Original


def load(source: Source, preprocessing: Preprocessing) -> Picture:
    """Decode a path, a file's bytes, a Pillow image, an array or a tensor: upright, opaque, in sRGB and resized."""
    picture = load_clipped(source, preprocessing)
    if picture.original.range_problem:
        raise UnreadableImage(picture.original.range_problem)
    return picture


def load_clipped(source: Source, preprocessing: Preprocessing) -> Picture:
    """Like `load`, but an image outside the range is returned, since training may yet fit a range that holds it."""
    try:
        image, has_more_pages = _open(source, preprocessing)
        pixels, size, original = (
            _from_raster(image, preprocessing) if isinstance(image, Raster) else _from_image(image, preprocessing)
        )
    except Exception as error:  # decoders answer damaged files with exceptions of every kind
        raise UnreadableImage(str(error) or type(error).__name__) from error
    return Picture(pixels, size, original._replace(has_more_pages=True) if has_more_pages else original)


def each_image(images: Source | Iterable[Source]) -> Iterable[Source]:
    """One image or many, as many. An array or a tensor with four axes is a batch."""
    given: Any = images
    if is_array(given):
        return given if given.ndim == 4 else [given]
    is_many = isinstance(given, Iterable) and not isinstance(given, str | bytes | bytearray)
    return given if is_many else [given]


def path_of(source: Any) -> str | None:
    """The file that a source stands for. A Pillow image does while it is undecoded, and then reads as its path."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    if isinstance(source, Image.Image) and source.format in (*PILLOW_FORMATS, "MPO"):
        name = getattr(source, "filename", "")
        return os.fsdecode(name) if name and getattr(source, "tile", None) and source.tell() == 0 else None
    return None


def _open(source: Any, preprocessing: Preprocessing) -> tuple[Image.Image | Raster, bool]:
    """An 8-bit image that needs only resizing, or else samples; and whether pages of the file go unread."""
    content, image = None, source
    if (path := path_of(source)) is not None or isinstance(source, bytes | bytearray):
        content = bytes(source) if path is None else read_file(path)
        if is_dicom(content):
            # A model with a range of its own applies that one window to every file.
            image = read_dicom(content, windowed=preprocessing.levels is None)
        else:
            image = open_tiff(content, preprocessing) if is_tiff(content) else open_image(content)
    elif isinstance(source, Image.Image):
        image = source.copy()
    elif is_array(source):
        image = read_array(source, any_bands=bool(preprocessing.bands))
    else:
        raise UnreadableImage(
            f"expected a path, a file's bytes, a Pillow image, an array or a tensor, not {type(source).__name__}"
        )
    if isinstance(image, Raster):
        return image, image.has_more_pages and not preprocessing.bands
    has_more_pages = image.format == "TIFF" and image.is_animated
    raster = from_deep_image(image, content)
    if raster is None and (preprocessing.bands or preprocessing.levels_apply_to_8_bits):
        raster = from_plain_image(image)
    return raster or image, has_more_pages


def _from_image(image: Image.Image, preprocessing: Preprocessing) -> Picture:
    profile = image.info.get("icc_profile")
    if image.format in ("JPEG", "MPO"):
        (image, size, box), factor = _draft(image, preprocessing), 1
    else:
        # The averaging that a JPEG decoder does, so that a picture's format hardly changes its pixels.
        image = upright(image)
        size, factor = image.size, _reduction(image.size, preprocessing)
        box = (0, 0, size[0] / factor, size[1] / factor)
    rgba = _rgba_sample(image) if image.has_transparency_data and preprocessing.alpha == "blend" else None
    resized = _resize(tones.flatten(image, preprocessing, factor), box, preprocessing)
    return Picture(_finish(tones.to_srgb(resized, profile), preprocessing), size, Original(rgba=rgba))


def _rgba_sample(image: Image.Image) -> np.ndarray | None:
    size = min(image.width, _RGBA_SAMPLE_SIDE), min(image.height, _RGBA_SAMPLE_SIDE)
    rgba = np.asarray(image.resize(size, Image.Resampling.NEAREST).convert("RGBA"))
    return rgba if rgba[..., 3].min() < 255 else None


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


def _from_raster(raster: Raster, preprocessing: Preprocessing) -> Picture:
    raster = raster.picked(preprocessing.bands, keep_alpha=preprocessing.alpha == "blend")
    if raster.bits == 8 and not preprocessing.levels_apply_to_8_bits:
        return _from_image(raster.to_image(), preprocessing)
    if preprocessing.whites and preprocessing.levels is None:
        brightest = max(
            float(as_floats(strip)[..., : -1 if raster.has_alpha else None].max()) for strip in raster.strips()
        )
        white = next((white for white in preprocessing.whites if brightest <= white), brightest)
        preprocessing = replace(preprocessing, levels=(0.0, white))
    values, alpha = _resized_values(raster, preprocessing)
    values = tones.values_to_srgb(values, raster.full_scale, raster.profile)
    original = Original(raster.bits, raster.full_scale, values)
    if preprocessing.levels is None:
        # Cut to 8 bits before anything else, so that an exact copy of an 8-bit picture gives exactly its pixels.
        pixels, size, shallow = _from_image(raster.to_image(), preprocessing)
        problem = "" if raster.full_scale else _unknown_scale(raster, values)
        return Picture(pixels, size, original._replace(rgba=shallow.rgba, range_problem=problem))

    is_another_type = preprocessing.full_scale not in (None, raster.full_scale)
    if is_another_type and raster.full_scale and preprocessing.full_scale:
        values = values * (preprocessing.full_scale / raster.full_scale)
    black, white = preprocessing.levels
    shades = ((values - black) / (white - black)).clip(0, 1) * 255
    shades = np.rint(shades * alpha + BACKGROUNDS[preprocessing.background] * (1 - alpha)).astype(np.uint8)
    image = Image.fromarray(shades[..., 0] if shades.shape[2] == 1 else shades)
    shown = values[alpha[..., 0] >= alpha.max() / 2] if isinstance(alpha, np.ndarray) else values
    original = original._replace(
        values=values,
        rgba=_rgba_sample(raster.to_image()) if raster.has_alpha else None,
        range_problem=tones.range_problem(shown, preprocessing.levels, is_another_type),
    )
    return Picture(_finish(image, preprocessing), raster.samples.shape[1::-1], original)  # type: ignore[arg-type]


def _unknown_scale(raster: Raster, values: np.ndarray) -> str:
    return (
        f"its {raster.samples.dtype.name} values, about {values.min():g} to {values.max():g}, are on no known scale: "
        "expected plain pixels (not normalised) as floats in 0..1, whole numbers in 0..255, or uint16. "
        "To train on measurements, set data.levels"
    )


def _resized_values(raster: Raster, preprocessing: Preprocessing) -> tuple[np.ndarray, np.ndarray | float]:
    """The colours as floats, resized with no loss of depth, and their alpha in 0..1."""
    height, width, _ = raster.samples.shape
    (new_width, new_height), (left, top, right, bottom) = _target((0, 0, width, height), preprocessing)
    resample = Image.Resampling[preprocessing.resample.upper()]

    def resized(planes: np.ndarray, rows: int, box: Box) -> np.ndarray:
        images = (Image.fromarray(plane) for plane in np.moveaxis(planes, 2, 0))
        return np.dstack([np.asarray(image.resize((new_width, rows), resample, box)) for image in images])

    opaque = (raster.full_scale or as_floats(raster.samples[..., -1]).max() or 1) if raster.has_alpha else 1
    narrowed = []
    for strip in map(as_floats, raster.strips()):
        if raster.has_alpha:  # weighted by alpha, so that unseen colours do not bleed in
            strip[..., -1] /= np.float32(opaque)
            strip[..., :-1] *= strip[..., -1:]
        narrowed.append(resized(strip, len(strip), (left, 0, right, len(strip))))
    values = resized(np.vstack(narrowed), new_height, (0, top, new_width, bottom))
    if not raster.has_alpha:
        return values, 1.0
    alpha = values[..., -1:].clip(1e-6, 1)
    return values[..., :-1] / alpha, alpha


def _target(box: Box, preprocessing: Preprocessing) -> tuple[tuple[int, int], Box]:
    """The size to resize to, and the part of the box that fills it."""
    left, top, right, bottom = box
    width, height = preprocessing.scaled_size(right - left, bottom - top)
    if preprocessing.resize != "crop":
        return (width, height), box
    trim_x = (right - left) * (1 - preprocessing.width / width) / 2
    trim_y = (bottom - top) * (1 - preprocessing.height / height) / 2
    return (preprocessing.width, preprocessing.height), (left + trim_x, top + trim_y, right - trim_x, bottom - trim_y)


def _resize(image: Image.Image, box: Box, preprocessing: Preprocessing) -> Image.Image:
    size, part = _target(box, preprocessing)
    return image.resize(size, Image.Resampling[preprocessing.resample.upper()], part)


def _finish(image: Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    height, width, channels = preprocessing.shape
    mode = "RGB" if channels == 3 else "L"
    if image.mode != mode:
        image = image.convert(mode)
    if image.size != (width, height):
        canvas = Image.new(mode, (width, height), (BACKGROUNDS[preprocessing.background],) * channels)
        canvas.paste(image, ((width - image.width) // 2, (height - image.height) // 2))
        image = canvas
    return np.asarray(image).reshape(height, width, channels)
