"""Which files are images, and opening them."""

import io
import os
import re
import struct
import warnings

from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from .errors import UnreadableImage

MAX_PIXELS = 300_000_000  # above a 200-megapixel phone photo

# Pillow knows more formats, but some of those start other programs. The first four load fastest.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "AVIF", "PPM")
_IMAGE_SUFFIX = re.compile(r"\.(jpe?g|jpe|jfif|mpo|a?png|bmp|gif|webp|tiff?|avif|hei[cf]|p[bgp]m)$", re.I)
# Camera raw files begin like a TIFF, of which Pillow would see only the thumbnail.
_CAMERA_RAW = re.compile(r"\.(arw|cr2|dng|nef|nrw|orf|pef|rw2|srw)$", re.I)
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|BM....\0{4}|II\*\0|MM\0\*|RIFF....WEBP|....ftyp(avi[fs]|hei[cx]|mif1)",
    re.S,
)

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


def has_image_suffix(name: str) -> bool:
    return _IMAGE_SUFFIX.search(name) is not None


def is_image_file(path: str) -> bool:
    """Whether a file claims to be an image, by its name or else by its first bytes."""
    if has_image_suffix(path):
        return True
    if _CAMERA_RAW.search(path) or not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return _SIGNATURE.match(file.read(16)) is not None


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
    formats: tuple[str, ...] = _FORMATS
    if content[4:8] == b"ftyp" and b"avif" not in content[8:32]:
        formats = (_register_heif(),)
    try:
        image = Image.open(io.BytesIO(content), formats=formats)
    except UnidentifiedImageError:
        is_page = content.lstrip()[:1] == b"<"
        raise UnreadableImage("a web page, not an image" if is_page else "not a known image format") from None
    if image.width * image.height > MAX_PIXELS:
        raise UnreadableImage(f"{image.height}x{image.width} is past the limit of {MAX_PIXELS:,} pixels")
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


def _register_heif() -> str:
    try:
        import pi_heif
    except ImportError:
        raise UnreadableImage("HEIC images need one more package: pip install pi-heif") from None
    pi_heif.register_heif_opener()
    return "HEIF"
