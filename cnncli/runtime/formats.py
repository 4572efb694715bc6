"""Which files are images, and opening them."""

import io
import logging
import os
import re
import struct
import warnings
from contextvars import ContextVar
from importlib import import_module
from typing import Any

from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from .errors import UnreadableImage

MAX_PIXELS = 300_000_000  # above a 200-megapixel phone photo
pixel_limit = ContextVar("pixel_limit", default=MAX_PIXELS)  # a server lowers it on its own threads

# Pillow knows more formats, but some of those start other programs. The first four load fastest.
PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "AVIF", "PPM")
# What may be installed later, and then reads files that could not be read before.
OPTIONAL_DECODERS = ("pillow_heif", "tifffile", "imagecodecs", "pydicom", "gdcm", "pylibjpeg", "libjpeg", "jpeg_ls")
SIGNATURE_BYTES = 132

_IMAGE_SUFFIX = re.compile(r"\.(jpe?g|jpe|jfif|mpo|a?png|bmp|gif|webp|tiff?|avif|hei[cf]|hif|p[bgp]m|dcm|dicom)$", re.I)
# Camera raw files and slide scans begin like a TIFF, of which Pillow would see only the thumbnail.
_OTHER_PICTURE_SUFFIX = re.compile(
    r"\.(arw|cr[23]|dng|nef|nrw|orf|pef|raf|rw2|srw|svs|ndpi|czi|nd2|nii|nii\.gz|fits"
    r"|psd|xcf|svg|eps|ico|jp2|j2k|jxl|tga|pcx|dds|exr|hdr)$",
    re.I,
)
_TIFF = re.compile(rb"II[*+]\0|MM\0[*+]")
_HEIF = re.compile(rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)", re.S)
_DICOM = re.compile(rb".{128}DICM", re.S)
_DICOM_WITHOUT_PREAMBLE = re.compile(rb"[\x02\x08]\0[\0-\x20]\0")
_OTHER_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|BM....\0{4}|RIFF....WEBP|....ftypavi[fs]", re.S)

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Image.MAX_IMAGE_PIXELS = MAX_PIXELS
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # editors leave megabytes of history there
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # `open_image` refuses these
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")  # remarks on odd metadata
for _library in ("PIL", "tifffile"):  # they log what they also raise
    logging.getLogger(_library).addHandler(logging.NullHandler())


class TooLarge(UnreadableImage):
    """An image with more pixels than may be decoded."""


def has_image_suffix(name: str) -> bool:
    return _IMAGE_SUFFIX.search(name) is not None


def is_picture_like(name: str) -> bool:
    """Whether a file's name says that it is a picture in a format that is not read."""
    return _OTHER_PICTURE_SUFFIX.search(name) is not None


def is_image_file(path: str) -> bool:
    """Whether a file claims to be an image, by its name or else by its first bytes."""
    if has_image_suffix(path):
        return True
    if is_picture_like(path) or os.path.basename(path).upper() == "DICOMDIR":  # DICOM's index of a folder
        return False
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        start = file.read(SIGNATURE_BYTES)
    return any(signature.match(start) for signature in (_OTHER_SIGNATURE, _TIFF, _HEIF, _DICOM))


def is_tiff(content: bytes) -> bool:
    return _TIFF.match(content) is not None


def is_dicom(content: bytes) -> bool:
    return bool(_DICOM.match(content) or _DICOM_WITHOUT_PREAMBLE.match(content))


def decoder(module: str, needed_for: str, packages: str) -> Any:
    """An optional library. If it is absent, the error gives the command that installs it."""
    try:
        return import_module(module)
    except ImportError:
        raise UnreadableImage(f"to read {needed_for}, run: pip install {packages}") from None


def check_size(height: int, width: int, bands: int = 1) -> None:
    """Refuse, from its header, an image that is too large to decode. Four bands count as one pixel."""
    if height * width * max(1, bands / 4) > (limit := pixel_limit.get()):
        size = f"{height}x{width}" + (f" in {bands} bands" if bands > 4 else "")
        raise TooLarge(f"{size} is past the limit of {limit:,} pixels")


def read_file(path: str | os.PathLike[str]) -> bytes:
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise UnreadableImage("not a regular file")
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise UnreadableImage(str(error.strerror).lower()) from error


def open_image(content: bytes) -> Image.Image:
    """Read an image's header, going by its content. The pixels are decoded on first use."""
    if not content:
        raise UnreadableImage("the file is empty")
    try:
        if _HEIF.match(content) and b"avif" not in content[8:32]:
            image = decoder("pillow_heif", "HEIC images", "pillow-heif").HeifImageFile(io.BytesIO(content))
        else:
            image = Image.open(io.BytesIO(content), formats=PILLOW_FORMATS)
    except UnidentifiedImageError:
        is_page = content.lstrip()[:1] == b"<"
        raise UnreadableImage("a web page, not an image" if is_page else "not a known image format") from None
    check_size(image.height, image.width)
    return image


def orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):  # viewers show a picture whose EXIF is broken
        return 1


def upright(image: Image.Image) -> Image.Image:
    """Decode and turn. Pillow's `exif_transpose` also rewrites the EXIF, and fails on any odd value in it."""
    image.load()  # which for a TIFF does the turning
    return image.transpose(_TURNS[number]) if (number := orientation(image)) in _TURNS else image
