"""Image files in the less usual formats, and a measure of how far their pixels are from what is expected."""

import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms

from cnncli.runtime.pixels import Preprocessing, load

SMALL = Preprocessing(12, 16)


def photo(size=(203, 117)):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 5, 3), np.uint8)).resize(size)


def gap(source, expected, preprocessing=SMALL):
    wanted = load(expected, preprocessing).pixels if isinstance(expected, Image.Image) else expected
    return np.abs(load(source, preprocessing).pixels.astype(int) - wanted).max()


def deep_png(samples, colour_type, profile=None):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", samples.shape[1], samples.shape[0], 16, colour_type, 0, 0, 0))
    header += chunk(b"iCCP", b"icc\0\0" + zlib.compress(profile)) if profile else b""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def srgb_profile():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def red_for_blue_profile():
    """A profile in which red and blue change places, although its name still says sRGB."""
    profile = bytearray(srgb_profile())
    red, blue = profile.index(b"rXYZ"), profile.index(b"bXYZ")
    profile[red], profile[blue] = profile[blue], profile[red]
    return bytes(profile)


def tiff(path, samples, **options):
    import tifffile

    Path(path).parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, samples, **options)
    return Path(path)


def dicom(path, stored, photometric="MONOCHROME2", bits=12, **header):
    import pydicom

    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(stored, photometric, bits)
    dataset.update(header)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return Path(path)


def drawing(number, upright=False, shade=255):
    """A stroke that only its alpha shows."""
    pixels = np.full((32, 32, 4), (shade, shade, shade, 0), np.uint8)
    pixels[4 + number : 7 + number, 4 : 28 - number % 5, 3] = 255
    return np.ascontiguousarray(pixels.swapaxes(0, 1)) if upright else pixels
