import io
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, cnn, config, picture, probabilities, process, save
from PIL import Image
from pixel_helpers import SMALL, deep_png, gap, photo, red_for_blue_profile, srgb_profile, tiff

import cnncli
from cnncli import UnreadableImage
from cnncli.runtime.pixels import Preprocessing, load

# What must be done to an upright picture for each EXIF orientation to show it upright again.
STORED_AS = {1: None, 2: Image.FLIP_LEFT_RIGHT, 3: Image.ROTATE_180, 4: Image.FLIP_TOP_BOTTOM, 5: Image.TRANSPOSE,
             6: Image.ROTATE_90, 7: Image.TRANSVERSE, 8: Image.ROTATE_270}  # fmt: skip


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF"])
def test_formats_load_whatever_their_extension(kind):
    options = {"quality": 98} if kind in ("JPEG", "WEBP", "AVIF") else {}
    image = photo().quantize().convert("RGB")  # colours that every format can hold
    assert gap(save(image, "wrong.jpg" if kind != "JPEG" else "wrong.png", format=kind, **options), image) <= 6


def test_heic_loads():
    """The file is photo((64, 48)), encoded with libheif."""
    assert gap(ROOT / "tests/fixtures/photo.heic", photo((64, 48))) <= 8


@pytest.mark.parametrize(("kind", "tolerance"), [("png", 0), ("tiff", 0), ("jpg", 6)])
def test_all_eight_orientations_give_one_picture_and_one_prediction(kind, tolerance, run):
    paths = []
    for orientation, turn in STORED_AS.items():
        exif = Image.Exif()
        exif[274] = orientation
        stored = photo() if turn is None else photo().transpose(turn)
        options = {"quality": 98, "subsampling": 0} if kind == "jpg" else {}
        paths.append(save(stored, f"{orientation}.{kind}", exif=exif, **options))
        assert gap(paths[-1], photo()) <= tolerance
        assert load(paths[-1], SMALL).size == photo().size
    assert np.ptp(probabilities(cnncli.load(run).predict(paths)), axis=0).max() <= 1e-6 + 0.01 * tolerance


def test_broken_exif_and_long_metadata_do_not_make_a_picture_unreadable():
    from PIL.PngImagePlugin import PngInfo

    history = PngInfo()
    history.add_text("XML:com.adobe.xmp", "x" * 2_000_000, zip=True)
    assert gap(save(photo(), "a.png", exif=b"Exif\0\0garbage!", pnginfo=history), photo()) == 0


def test_deep_colour_that_pillow_would_cut_to_8_bits_is_refused():
    with pytest.raises(UnreadableImage, match="16-bit colour"):
        load(b"P6 2 2 65535 " + bytes(24), SMALL)


def test_modes_load_as_a_viewer_shows_them():
    assert gap(save(photo().convert("CMYK"), "cmyk.jpg", quality=98), photo()) <= 6
    assert gap(save(photo().quantize(), "palette.png"), photo().quantize().convert("RGB")) == 0
    assert gap(save(photo().convert("L"), "grey.png"), photo().convert("L").convert("RGB")) == 0
    assert gap(save(Image.new("1", (9, 9), 1), "bits.png"), 255) == 0


def test_a_colour_profile_goes_by_its_content_at_any_bit_depth():
    red, swapped = Image.new("RGB", (9, 9), "red"), red_for_blue_profile()
    assert gap(save(red, "a.png", icc_profile=swapped), (0, 0, 255)) <= 2
    assert gap(save(red, "b.png", icc_profile=b"broken"), (255, 0, 0)) == 0
    renamed = srgb_profile().replace("sRGB".encode("utf-16-be"), "mine".encode("utf-16-be"))
    assert gap(save(photo(), "c.png", icc_profile=renamed), photo()) == 0
    deep = np.asarray(red) * np.uint16(257)
    for source in (
        deep_png(deep, 2, swapped),
        tiff("a.tif", np.asarray(red) / 255, photometric="rgb", iccprofile=swapped),
    ):
        assert gap(source, (0, 0, 255)) <= 2
        assert gap(source, (0, 0, 255), Preprocessing(4, 4, levels=(0, 65535), full_scale=65535)) <= 2


@pytest.mark.parametrize(("background", "level"), [("white", 255), ("black", 0)])
def test_transparency_is_blended_on_the_background(background, level):
    preprocessing = Preprocessing(4, 4, background=background)
    half = save(Image.new("RGBA", (9, 9), (200, 0, 0, 128)), "half.png")
    assert gap(half, np.array([100, 0, 0]) + level // 2, preprocessing) <= 1
    for source in (
        save(Image.new("LA", (9, 9), (90, 0)), "grey.png"),
        save(Image.new("P", (9, 9), 0), "palette.gif", transparency=0),
        save(Image.new("RGB", (9, 9), (1, 2, 3)), "keyed.png", transparency=(1, 2, 3)),
        deep_png(np.full((9, 9, 2), (30000, 0)), 4),
        deep_png(np.full((9, 9, 4), (30000, 9, 9, 0)), 6),
    ):
        assert gap(source, level, preprocessing) == 0


def test_deep_images_keep_their_tones():
    ramp = np.linspace(0, 1, 16)[None].repeat(12, 0)
    expected = np.rint(ramp * 255)[..., None]
    assert gap(save((ramp * 65535).astype(np.uint16), "16.png"), expected) <= 1
    twelve_bits = Preprocessing(12, 16, levels=(0, 4095))
    assert gap(save((ramp * 4095).astype(np.uint16), "12.tif"), expected, twelve_bits) <= 1
    assert gap(save(ramp.astype(np.float32), "float.tif"), expected) <= 1
    colour = np.dstack([ramp, ramp * 0, 1 - ramp])
    assert gap(deep_png(colour * 4095, 2), np.rint(colour * 255), twelve_bits) <= 1
    assert gap(deep_png(1000 + colour * 100, 2), np.rint(colour * 255), Preprocessing(12, 16, levels=(1000, 1100))) <= 3


@pytest.mark.parametrize("brightest", [1, 15, 255])
@pytest.mark.parametrize(
    "levels", [{}, {"levels": (0, 40000), "full_scale": 65535}, {"levels": (0, 0.7), "full_scale": 1}]
)
def test_one_picture_gives_the_same_pixels_at_any_bit_depth(brightest, levels):
    preprocessing = Preprocessing(12, 16, **levels)
    colour = np.rint(np.asarray(photo()) * (brightest / 255)).astype(np.uint8)
    grey = colour[..., 0]
    hot = (grey / 255).astype(np.float32)
    hot[0, 0] = 1.001
    expected = load(grey, preprocessing).pixels
    for copy in (
        save(grey * np.uint16(257), "a.png"),
        save(grey * np.uint16(257), "a.pgm"),
        grey / 255,
        grey.astype(int),
    ):
        assert gap(copy, expected, preprocessing) <= bool(levels)
    assert gap(save(hot, "hot.tif"), expected, preprocessing) <= 2
    for copy in (deep_png(colour * np.uint16(257), 2), tiff("b.tif", colour * np.uint16(257)), colour / 255):
        assert gap(copy, load(colour, preprocessing).pixels, preprocessing) <= bool(levels)


def test_levels_without_a_full_scale_leave_8_bit_images_alone_as_in_format_1():
    assert gap(photo(), load(photo(), SMALL).pixels, Preprocessing(12, 16, levels=(1000, 3000))) == 0


def test_an_image_outside_the_range_is_an_error():
    ranged = Preprocessing(4, 4, levels=(1000, 3000), full_scale=65535)
    assert gap(np.full((9, 9), 3040, np.uint16), 255, ranged) == 0
    for level in (200, 60000):
        with pytest.raises(
            UnreadableImage, match=f"{level} to {level}: wholly outside the model's range, 1000 to 3000"
        ):
            load(np.full((9, 9), level, np.uint16), ranged)
    stretched = np.tile(np.arange(256, dtype=np.uint8), (9, 1))  # an export whose darkest shades happen to fit
    with pytest.raises(UnreadableImage, match="far outside"):
        load(stretched, Preprocessing(4, 64, levels=(0, 4095), full_scale=65535))


def test_arrays_and_tensors_load_in_each_layout_and_type():
    import torch

    array = np.array(photo())
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    for source in (array.astype(np.float32), array.transpose(2, 0, 1), tensor, (tensor / 255).requires_grad_()):
        assert gap(source, photo()) == 0
    assert gap((tensor / 255).bfloat16(), photo()) <= 1
    assert gap(np.ones((5, 5), bool), 255) == 0
    for source, reason in (
        (torch.zeros(3, 20, 3), "channels first or last"),
        (np.zeros((9, 9, 7)), r"must be shaped \(height, width\)"),
        (np.zeros((0, 9)), "must be shaped"),
        (np.array([["a"]]), "must be numbers"),
        (array / 127.5 - 1, "not normalised"),
        (array * 0.9, r"floats in 0\.\.1"),
        (array.astype(int) * 16, r"whole numbers in 0\.\.255"),
        ((array, "cat"), "expected a path, .* not tuple"),
    ):
        with pytest.raises(UnreadableImage, match=reason):
            load(source, SMALL)


def test_memory_follows_the_decoded_picture():
    """One-bit pixels decode to a byte each. Blending them whole in RGBA would take thirteen."""
    Image.new("1", (9000, 9000)).save("bits.png", transparency=0, compress_level=1)
    script = """
import psutil, sys
from cnncli.runtime.pixels import Preprocessing, load
before = psutil.Process().memory_info().rss
assert load("bits.png", Preprocessing(64, 64)).pixels.min() == 255
if sys.platform == "linux":  # ru_maxrss would count the parent's memory too
    print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024 - before)
elif sys.platform == "win32":
    print(psutil.Process().memory_info().peak_wset - before)
else:
    print(__import__("resource").getrusage(0).ru_maxrss - before)
"""
    assert int(process(sys.executable, "-c", script).stdout) < 3 * 9000**2


def test_large_transparent_images_show_no_seams(monkeypatch):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (301, 203, 4), np.uint8))
    deep, ranged = np.asarray(image) * np.uint16(257), Preprocessing(12, 16, levels=(0, 60000))
    whole = load(image, SMALL).pixels, load(deep, ranged).pixels
    for module in ("raster", "tones"):
        monkeypatch.setattr(f"cnncli.runtime.{module}.STRIP_PIXELS", 2000)
    assert gap(image, whole[0]) == gap(deep, whole[0]) == gap(deep, whole[1], ranged) == 0


def test_only_the_named_formats_are_opened():
    for kind in ("TGA", "ICO", "PCX", "JPEG2000", "EPS"):
        with pytest.raises(UnreadableImage, match="not a known image format"):
            load(save(photo(), "a.png", format=kind), SMALL)
    with pytest.raises(UnreadableImage, match="not a known image format"):
        load(b"\0\0\0\x18ftypmp42" + bytes(99), SMALL)  # a video, in the container that HEIC uses too


def test_classes_that_differ_only_in_16_bit_level_are_learned_perfectly(quick):
    rng = np.random.default_rng(0)
    for level in (1000, 3000):
        for number in range(20):
            save((level + rng.integers(0, 9, (16, 16))).astype(np.uint16), f"scans/{level}/{number}.tif")
    run = cnncli.train(config("scans", data={"test": 0.2}))
    assert run.result["test"]["accuracy"] == 1
    assert cnncli.load(run).card.preprocessing.levels == pytest.approx((1000, 3008), abs=5)
    assert [answer.label for answer in cnncli.load(run).predict(["scans/1000/0.tif", "scans/3000/0.tif"])] == [
        "1000",
        "3000",
    ]


def test_the_outer_tenth_of_a_strip_decides_under_default_settings(quick):
    rng = np.random.default_rng(0)
    for number in range(60):
        strip = rng.integers(0, 100, (20, 400, 3), np.uint8)
        strip[:, -40:] += 150 * (number % 2)
        save(strip, f"strips/{number % 2}/{number}.png")
    run = cnncli.train({"data": {"path": "strips", "test": 0.2}, "model": [{"conv": 2}, "pool", "flatten"]})
    assert run.result["test"]["accuracy"] == 1


def test_pad_keeps_the_whole_picture_and_crop_its_middle():
    wide = np.zeros((10, 30, 3), np.uint8)
    wide[:, 10:20] = 100
    padded = load(wide, Preprocessing(30, 30, resize="pad")).pixels
    assert np.array_equal(padded[10:20], wide)
    assert (padded[:10] == 255).all()
    assert gap(wide, 100, Preprocessing(10, 10, resize="crop")) == 0


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_unreadable_files_say_why():
    whole = io.BytesIO()
    picture(0, 0, (99, 99)).save(whole, "JPEG")
    huge = deep_png(np.zeros((1, 1, 1)), 0)
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + huge[24:29]
    huge = huge[:12] + header + struct.pack(">I", zlib.crc32(header)) + huge[33:]
    for content, reason in (
        (b"", "empty"),
        (whole.getvalue()[:2000], "truncated"),
        (b"<html>", "web page"),
        (huge, "limit"),
    ):
        with pytest.raises(UnreadableImage, match=reason):
            load(content, SMALL)


def test_unreadable_images_are_left_out_counted_and_listed(quick):
    for kind in range(2):
        for number in range(12):
            save(picture(kind, number), f"data/{kind}/{number}.png")
    Path("data/0/page.jpg").write_text("<html>")
    run = cnncli.train(config("data"))
    assert "page.jpg" in (run.path / "unreadable.csv").read_text()
    assert len(run.split_file.read_text().splitlines()) == 1 + 24
    assert '"skipped": 1' in cnn("evaluate", "data", "--format", "json", status=3).stdout
    for number in range(3):
        Path(f"data/1/empty{number}.jpg").touch()
    with pytest.raises(cnncli.UserError, match="4 of 28 images are unreadable"):
        cnncli.train(config("data"), out="refused")
    assert not Path("refused").exists()
