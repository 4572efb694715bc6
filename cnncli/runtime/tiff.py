"""TIFF files that Pillow cannot read, or would misread: many bands, deep colour in planes, floats in colour."""

import io
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from .errors import UnreadableImage
from .formats import TooLarge, check_size, decoder, open_image
from .preprocessing import Preprocessing
from .raster import Raster, deep_colour_layout

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _YCBCR = 0, 1, 2, 6  # PhotometricInterpretation
_PREMULTIPLIED_ALPHA, _ALPHA = 1, 2  # ExtraSamples
_SEPARATE_PLANES = 2  # PlanarConfiguration
_MOST_BANDS_AS_COLUMNS = 16
# For each EXIF orientation, the axes to flip once rows and columns have changed places where it says so.
_FLIPS = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}


def open_tiff(content: bytes, preprocessing: Preprocessing) -> Image.Image | Raster:
    """Through Pillow where that reads the file rightly, so that ordinary TIFF files need no further package."""
    try:
        image = open_image(content)
        if not preprocessing.bands and _suits_pillow(image, preprocessing):
            return image
    except TooLarge:
        raise
    except (UnreadableImage, ValueError):
        pass
    tifffile = decoder("tifffile", "this kind of TIFF file", "tifffile imagecodecs")
    with tifffile.TiffFile(io.BytesIO(content)) as file:
        if not file.pages:
            raise UnreadableImage("the TIFF file is damaged or truncated")
        return _raster(file, preprocessing)


def _suits_pillow(image: Any, preprocessing: Preprocessing) -> bool:
    tags = image.tag_v2
    bands, colours = tags.get(ExifTags.Base.SamplesPerPixel, 1), len(image.getbands())
    if bands > colours == 1 or (image.is_animated and _has_bands_as_columns(image.width, tags.get(270, ""))):
        return False
    if preprocessing.alpha == "ignore" and _PREMULTIPLIED_ALPHA in tags.get(ExifTags.Base.ExtraSamples, ()):
        return False  # Pillow would divide the colours by that band
    if colours == 1 or image.mode == "CMYK" or max(tags.get(ExifTags.Base.BitsPerSample, (1,))) <= 8:
        return True
    return tags.get(ExifTags.Base.PlanarConfiguration) != _SEPARATE_PLANES and deep_colour_layout(image) is not None


def _has_bands_as_columns(width: int, description: object) -> bool:
    """Given a (height, width, bands) array and nothing else, tifffile writes each row as a narrow page."""
    return width <= _MOST_BANDS_AS_COLUMNS and str(description).startswith('{"shape"')


def _raster(file: Any, preprocessing: Preprocessing) -> Raster:
    page = file.pages.first
    is_rgb = page.photometric == _RGB or (page.photometric == _YCBCR and page.compression.name == "JPEG")
    if not is_rgb and page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO):
        raise UnreadableImage("a TIFF file of this layout must be RGB or grey")
    if page.dtype is None or page.dtype.kind not in "buif":
        raise UnreadableImage("the TIFF file's values are not real numbers")
    if page.compression not in decoder("tifffile", "this kind of TIFF file", "tifffile").TIFF.DECOMPRESSORS:
        decoder("imagecodecs", "this TIFF file's compression", "imagecodecs")
    samples = _samples(file, preprocessing.bands or ())
    bits = page.bitspersample if page.dtype.kind in "bu" and page.bitspersample <= 16 else None
    if page.photometric == _WHITE_IS_ZERO and bits:
        samples = np.uint16(2**bits - 1) - samples
    turn = page.tags.valueof(ExifTags.Base.Orientation, 1)
    samples = np.flip(samples.swapaxes(0, 1) if turn in (5, 6, 7, 8) else samples, _FLIPS.get(turn, ()))

    count, extra = samples.shape[2], next(iter(page.extrasamples), None)
    has_alpha = extra in (_PREMULTIPLIED_ALPHA, _ALPHA) and (is_rgb or count == 2)
    colours = 3 if is_rgb or count == 3 else 1 if count == 1 + has_alpha else None
    if has_alpha and extra == _PREMULTIPLIED_ALPHA and preprocessing.alpha == "blend" and not preprocessing.bands:
        samples = _straightened(samples, colours or 1, 2**bits - 1 if bits else 1)
    return Raster(samples, bits, colours, has_alpha, page.iccprofile, len(file.pages) > 1)


def _samples(file: Any, bands: Sequence[int]) -> np.ndarray:
    """(height, width, bands). Pages of one band each are the bands, if bands are asked for."""
    first = file.pages.first
    if first.samplesperpixel > 1:
        check_size(first.imagelength * first.imagedepth, first.imagewidth, first.samplesperpixel)
        planes, _, height, width, interleaved = first.shaped
        volume = first.asarray(squeeze=False, maxworkers=1)[:, 0]
        return np.moveaxis(volume, 0, 2).reshape(height, width, planes * interleaved)
    if len(file.pages) > 1 and _has_bands_as_columns(first.imagewidth, first.description):
        check_size(len(file.pages), first.imagelength, first.imagewidth)
        return np.stack([page.asarray() for page in file.pages])
    pages = list(islice((page for page in file.pages if page.shape == first.shape), max(bands, default=1)))
    check_size(first.imagelength * first.imagedepth, first.imagewidth, len(pages))
    return np.dstack([page.asarray(squeeze=False, maxworkers=1)[0, 0] for page in pages])


def _straightened(samples: np.ndarray, colours: int, opaque: float) -> np.ndarray:
    """Colours that were stored multiplied by alpha, as they were before."""
    straight = samples[..., : colours + 1].astype(np.float32)
    alpha = straight[..., -1:] / opaque
    np.divide(straight[..., :-1], alpha, out=straight[..., :-1], where=alpha > 0)
    return straight
