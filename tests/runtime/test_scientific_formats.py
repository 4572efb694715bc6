"""Multi-band TIFF and DICOM, and what happens without their packages."""

import sys
from contextvars import copy_context
from dataclasses import replace

import numpy as np
import pytest
from helpers import ROOT, save
from PIL import Image
from pixel_helpers import SMALL, dicom, gap, photo, tiff

from cnncli import UnreadableImage
from cnncli.runtime.dicom import patient_hash
from cnncli.runtime.formats import is_image_file, pixel_limit
from cnncli.runtime.pixels import Preprocessing, load

RGB = np.asarray(photo((40, 30)))
DEEP = RGB * np.uint16(257)
THIRTEEN = np.dstack([DEEP[..., :1] // 2, DEEP[..., ::-1], *[DEEP // 3] * 3])  # red is band 4, as in Sentinel-2
RAMP = np.tile(np.arange(16), (12, 1))


def planes(samples):
    return np.moveaxis(samples, 2, 0)


@pytest.mark.parametrize(
    ("samples", "options"),
    [
        (planes(DEEP), {"planarconfig": "separate"}),
        (planes(RGB), {"planarconfig": "separate"}),
        (planes(DEEP), {"planarconfig": "separate", "compression": "lzw", "tile": (16, 16), "bigtiff": True}),
        (DEEP, {"byteorder": ">"}),
        (RGB / 255, {}),
        (np.dstack([DEEP, DEEP[..., 0]]), {"extrasamples": [0]}),
        (np.rot90(RGB / 255), {"extratags": [(274, "H", 1, 6)]}),
        (DEEP, {"photometric": "minisblack", "planarconfig": "contig"}),
    ],
)
def test_colour_tiffs_load_in_any_layout(samples, options):
    assert gap(tiff("a.tif", samples, **{"photometric": "rgb", **options}), Image.fromarray(RGB)) == 0


def test_premultiplied_alpha_is_blended_or_left_out():
    half = np.dstack([DEEP // 2, np.full((30, 40), 32768, np.uint16)])
    for samples in (half, (half // 257).astype(np.uint8)):
        path = tiff("a.tif", samples, photometric="rgb", extrasamples=[1])
        assert gap(path, Image.fromarray(RGB // 2 + 128)) <= 2
        assert gap(path, Image.fromarray(RGB // 2), replace(SMALL, alpha="ignore")) <= 1


@pytest.mark.parametrize(
    ("samples", "options"),
    [(THIRTEEN, {"planarconfig": "contig"}), (planes(THIRTEEN), {"planarconfig": "separate"}), (THIRTEEN, {})],
)
def test_many_bands_are_refused_until_some_are_picked(samples, options):
    path = tiff("a.tif", samples, photometric="minisblack", **options)
    with pytest.raises(UnreadableImage, match=r"13 bands: set data\.bands"):
        load(path, SMALL)
    assert gap(path, load(RGB, SMALL).pixels, replace(SMALL, bands=(4, 3, 2))) == 0
    assert gap(path, load(RGB[..., 0], SMALL).pixels, replace(SMALL, bands=(4,))) == 0
    with pytest.raises(UnreadableImage, match="band 14, and it has only 13"):
        load(path, replace(SMALL, bands=(14,)))


def test_bands_are_also_picked_from_pages_arrays_and_ordinary_files():
    expected, pages = load(RGB, SMALL).pixels, tiff("a.tif", planes(THIRTEEN), photometric="minisblack")
    assert load(pages, SMALL).original.has_more_pages
    for source in (pages, THIRTEEN, save(np.dstack([RGB[..., :1], RGB[..., ::-1]]), "a.png")):
        assert gap(source, expected, replace(SMALL, bands=(4, 3, 2))) == 0


def window(values, centre, width):
    """The DICOM standard's linear function (part 3, C.11.2.1.2), out of 255."""
    return np.rint(((values - (centre - 0.5)) / (width - 1) + 0.5).clip(0, 1) * 255)[..., None]


@pytest.mark.parametrize("photometric", ["MONOCHROME2", "MONOCHROME1"])
def test_dicom_is_rescaled_then_windowed_then_inverted(photometric):
    def shown(shades):
        return 255 - shades if photometric == "MONOCHROME1" else shades

    stored, rescale = (400 + 20 * RAMP).astype(np.uint16), {"RescaleSlope": 2, "RescaleIntercept": -1024}
    path = dicom("a.dcm", stored, photometric, WindowCenter=[40, 600], WindowWidth=[400, 2000], **rescale)
    assert gap(path, shown(window(2.0 * stored - 1024, 40, 400))) <= 1
    plain = dicom("b.dcm", (273 * RAMP).astype(np.uint16), photometric)
    assert gap(plain, shown(17 * RAMP[..., None])) == 0


def test_levels_take_the_place_of_a_dicom_window():
    header = {"RescaleSlope": 1, "RescaleIntercept": -1000, "WindowCenter": 40, "WindowWidth": 10}
    path = dicom("a.dcm", (100 * RAMP).astype(np.int16), bits=16, **header)
    assert gap(path, 17 * RAMP[..., None], Preprocessing(12, 16, levels=(-1000, 500))) == 0


def test_dicom_in_colour_or_in_frames_and_without_a_suffix():
    assert gap(dicom("IM0001", RGB, "RGB", 8), Image.fromarray(RGB)) == 0
    assert is_image_file("IM0001")
    assert not is_image_file(str(dicom("DICOMDIR", RGB, "RGB", 8)))
    frames = dicom("b.dcm", np.ascontiguousarray(planes(RGB)), bits=8)
    assert gap(frames, Image.fromarray(RGB[..., 0])) == 0
    assert load(frames, SMALL).original.has_more_pages


def test_of_a_dicom_header_only_a_hash_of_the_patient_comes_out():
    stored = RAMP.astype(np.uint16)
    hashes = [patient_hash(str(dicom(f"{n}.dcm", stored + n, PatientID=f"Doe{n // 2}"))) for n in range(3)]
    assert hashes[0] == hashes[1] != hashes[2]
    assert "Doe" not in "".join(hashes)
    assert (
        patient_hash(str(dicom("a.dcm", stored))) is patient_hash(str(save(RGB, "a.png"))) is patient_hash("x") is None
    )
    with pytest.raises(UnreadableImage, match="damaged") as refusal:
        load(dicom("b.dcm", stored, PhotometricInterpretation="DOE"), SMALL)
    assert "DOE" not in str(refusal.value)


def test_a_missing_package_is_named_and_ordinary_files_need_none(monkeypatch):
    needs = {
        dicom("a.dcm", RGB, "RGB", 8): "pip install pydicom",
        tiff("a.tif", RGB / 255, photometric="rgb"): "pip install tifffile",
        ROOT / "tests/fixtures/photo.heic": "pip install pillow-heif",
    }
    ordinary = [save(RGB, "b.tif", compression="tiff_lzw"), tiff("c.tif", DEEP), save(RGB, "d.png")]
    for module in ("pydicom", "tifffile", "pillow_heif"):
        monkeypatch.setitem(sys.modules, module, None)
    for path, command in needs.items():
        with pytest.raises(UnreadableImage, match=command):
            load(path, SMALL)
    assert [gap(path, Image.fromarray(RGB)) for path in ordinary] == [0, 0, 0]


def test_the_pixel_limit_holds_for_every_decoder():
    sources = [tiff("a.tif", RGB), tiff("b.tif", RGB / 255, photometric="rgb"), dicom("a.dcm", RGB, "RGB", 8), RGB]
    limited = copy_context()
    limited.run(pixel_limit.set, 1000)
    for source in sources:
        with pytest.raises(UnreadableImage, match="30x40 is past the limit of 1,000 pixels"):
            limited.run(load, source, SMALL)
