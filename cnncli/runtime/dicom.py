"""DICOM files, through pydicom. Their headers name people, so no text from one is passed on, even in an error."""

import hashlib
import io
import re
import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from .errors import UnreadableImage
from .formats import SIGNATURE_BYTES, check_size, decoder, has_image_suffix, is_dicom
from .raster import Raster, from_samples

_SUFFIX = re.compile(r"\.(dcm|dicom)$", re.I)

warnings.filterwarnings("ignore", category=UserWarning, module=r"pydicom\b")  # they quote odd header values


def patient_hash(path: str) -> str | None:
    """A name that all DICOM files of one patient share. None for other files, and where the patient is not known."""
    if has_image_suffix(path) and not _SUFFIX.search(path):
        return None
    try:
        with open(path, "rb") as file:
            if not is_dicom(file.read(SIGNATURE_BYTES)):
                return None
            file.seek(0)
            header = _pydicom().dcmread(file, force=True, stop_before_pixels=True, specific_tags=["PatientID"])
            patient = str(header.get("PatientID") or "").strip()
    except Exception:  # decoding the image will say what is wrong with it
        return None
    return hashlib.sha256(patient.encode(errors="replace")).hexdigest()[:16] if patient else None


def read_dicom(content: bytes, windowed: bool) -> Raster:
    """The first frame. `windowed` applies the file's own window, if it has one, which gives 8 bits as a viewer does."""
    pydicom = _pydicom()
    try:
        dataset = pydicom.dcmread(io.BytesIO(content), force=True)
        if not any(key in dataset for key in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
            raise UnreadableImage("the DICOM file holds no picture")
        check_size(dataset.Rows, dataset.Columns)
        stored = _first_frame(dataset, pydicom)
        if stored.ndim == 2 and dataset.PhotometricInterpretation != "PALETTE COLOR":
            values, bits = _grey(stored, dataset, pydicom.pixels, windowed)
        elif stored.ndim == 2:
            values = pydicom.pixels.apply_color_lut(stored, dataset)
            bits = 8 * values.itemsize
        else:
            values, bits = stored, dataset.BitsStored
        raster = from_samples(np.atleast_3d(values), bits, dataset.get("ICCProfile"))
        return replace(raster, has_more_pages=int(dataset.get("NumberOfFrames") or 1) > 1)
    except UnreadableImage:
        raise
    except Exception as error:
        raise UnreadableImage(f"the DICOM file is damaged or truncated ({type(error).__name__})") from None


def _pydicom() -> Any:
    return decoder("pydicom", "DICOM files", "pydicom")


def _first_frame(dataset: Any, pydicom: Any) -> np.ndarray:
    if not dataset.file_meta.get("TransferSyntaxUID"):  # old files leave it to be told from how they parse
        is_implicit, is_little_endian = dataset.original_encoding
        explicit = pydicom.uid.ExplicitVRLittleEndian if is_little_endian else pydicom.uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian if is_implicit else explicit
    try:
        return pydicom.pixels.pixel_array(dataset, index=0)
    except NotImplementedError:
        raise UnreadableImage("the DICOM file is compressed in a way that pydicom cannot read") from None
    except RuntimeError:  # no installed decoder took it
        raise UnreadableImage(
            "the DICOM file is damaged, or its compression needs: pip install pylibjpeg pylibjpeg-libjpeg"
        ) from None


def _grey(stored: np.ndarray, dataset: Any, pixels: Any, windowed: bool) -> tuple[np.ndarray, int | None]:
    """Values in which more is brighter, and their bits if they span a known scale."""
    rescale, window = (_module(dataset, name) for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"))
    is_inverted = dataset.PhotometricInterpretation == "MONOCHROME1"
    values = pixels.apply_modality_lut(stored, rescale)
    if windowed and (shades := _through_window(values, window, pixels)) is not None:
        return np.rint(255 * (1 - shades if is_inverted else shades)).astype(np.uint8), 8
    if stored.dtype.kind == "f":
        return -values if is_inverted else values, None
    bits = dataset.BitsStored
    lowest = -(2 ** (bits - 1)) if stored.dtype.kind == "i" else 0
    ends = np.array([lowest, lowest + 2**bits - 1])
    rescaled_ends = pixels.apply_modality_lut(ends, rescale)
    is_plain = lowest == 0 and bits <= 16 and np.array_equal(ends, rescaled_ends)
    return rescaled_ends.sum(dtype=float) - values if is_inverted else values, bits if is_plain else None


def _module(dataset: Any, sequence: str) -> Any:
    """Where some attributes are kept: enhanced multi-frame files have them in functional groups."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if dataset.get(groups) and (items := dataset.get(groups)[0].get(sequence)):
            return items[0]
    return dataset


def _through_window(values: np.ndarray, window: Any, pixels: Any) -> np.ndarray | None:
    """Shades in 0..1 under the first window or lookup table, or None if there is neither."""
    if window.get("WindowCenter") is not None and np.ravel(window.get("WindowWidth") or 0)[0] > 0:
        # pydicom takes its output range from the header, so it is given one that says: unsigned, not rescaled.
        header = _pydicom().Dataset()
        header.update({"PhotometricInterpretation": "MONOCHROME2", "BitsStored": 16, "PixelRepresentation": 0})
        header.update({key: window.get(key) for key in ("WindowCenter", "WindowWidth")})
        header.VOILUTFunction = window.get("VOILUTFunction") or ("LINEAR" if _is_wide(window) else "LINEAR_EXACT")
        return pixels.apply_windowing(values, header) / 65535
    if tables := window.get("VOILUTSequence"):
        shades = pixels.apply_voi(np.rint(values).astype(np.int64), window) / (2 ** tables[0].LUTDescriptor[2] - 1)
        return shades.clip(0, 1)
    return None


def _is_wide(window: Any) -> bool:
    """The standard's default function needs a width of at least 1."""
    return bool(np.ravel(window.WindowWidth)[0] >= 1)
