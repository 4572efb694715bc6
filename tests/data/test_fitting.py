"""What training settles from its images: levels, alpha and the background."""

import numpy as np
import pytest
from helpers import picture, save
from pixel_helpers import dicom, drawing, tiff

from cnncli import UserError
from cnncli.config.data.pixels import PixelOptions
from cnncli.data.fitting import glance, load_as_before, load_fitted
from cnncli.data.manifest import Sample
from cnncli.runtime.pixels import Preprocessing, load
from cnncli.support.files import digest


def samples_of(images, label="a", split="train"):
    return [Sample(f"{label} {n}", (label,), split, image=image) for n, image in enumerate(images)]


def fitted(samples, **keys):
    options = PixelOptions(**keys)
    return load_fitted(samples, options.preprocessing(16), options)


def noise(low, high, count, dtype=np.uint16):
    return list(np.random.default_rng(0).uniform(low, high, (count, 16, 16)).astype(dtype))


def pixels(images):
    return images.take(np.arange(len(images.paths)))


def test_levels_come_from_the_training_images_alone():
    images = fitted(samples_of(noise(1000, 3000, 20)) + samples_of(noise(50000, 60000, 1), split="test"))
    assert images.preprocessing.levels == pytest.approx((1000, 3000), abs=5)
    assert list(images.errors) == [20]
    assert "wholly outside" in images.errors[20]


def test_a_burnt_out_image_does_not_set_the_range_but_a_rare_class_does():
    usual, bright = samples_of(noise(1000, 3000, 200)), noise(9000, 9100, 1)
    assert fitted(usual + samples_of(bright)).preprocessing.levels[1] < 3000
    assert not fitted(usual + samples_of(bright, "rare")).errors


def test_one_deep_file_among_8_bit_ones_sets_no_range(caplog):
    images = fitted(samples_of(noise(0, 255, 20, np.uint8) + noise(1000, 1010, 1)))
    assert (images.preprocessing, images.errors) == (Preprocessing(16, 16), {})
    assert "nearly black" in caplog.text


def test_copies_at_other_depths_mix_and_are_known_as_copies():
    shallow = noise(0, 15, 5, np.uint8) + noise(0, 255, 5, np.uint8)
    images = fitted(samples_of([*shallow, *(image * np.uint16(257) for image in shallow)]))
    assert np.array_equal(*np.split(pixels(images), 2))
    assert np.array_equal(*np.split(images.facts["fingerprint"], 2))


def test_many_nearly_black_deep_images_among_8_bit_ones_are_refused_with_both_readings():
    samples = samples_of(noise(0, 255, 10, np.uint8) + noise(0, 4096, 10))
    with pytest.raises(UserError, match=r"(?s)data.levels: \[0, 4095\].*data.levels: \[0, 65535\]"):
        fitted(samples)
    shallow, deep = np.split(pixels(fitted(samples, levels=(0, 4095))).astype(int), 2)  # the same noise in both
    assert np.abs(shallow - deep).max() <= 1
    assert pixels(fitted(samples, levels=(0, 65535)))[10:].max() == 16


def test_measurements_are_fitted_as_they_stand():
    samples = samples_of(noise(0, 1, 5, np.float32) + noise(-20, 300, 15, np.float32))
    images = fitted(samples)
    assert images.preprocessing.levels == pytest.approx((-20, 300), abs=1)
    assert not images.errors
    assert pixels(images)[:5].max() < 20
    assert len(glance(samples, PixelOptions(), 8)) == 20


def test_ct_without_a_window_is_fitted_in_its_units():
    paths = [dicom(f"{n}.dcm", s, RescaleSlope=1, RescaleIntercept=-1024) for n, s in enumerate(noise(24, 2024, 9))]
    assert fitted(samples_of(paths)).preprocessing.levels == pytest.approx((-1000, 1000), abs=3)


@pytest.mark.parametrize(("shades", "background"), [([255], "black"), ([0], "white"), ([0, 255], "gray")])
def test_the_background_is_one_that_shows_the_drawings(shades, background):
    images = fitted(samples_of([drawing(n, shade=shade) for n in range(5) for shade in shades]))
    assert images.preprocessing.background == background
    assert np.ptp(pixels(images), axis=(1, 2, 3)).min() > 100


def test_fingerprints_count_alpha_and_those_of_format_1_are_still_known():
    opaque = picture(0, 0)
    images = fitted(samples_of([drawing(0), drawing(1), opaque, opaque.convert("RGBA")]), background="white")
    first, second, plain, with_alpha = images.facts["fingerprint"]
    assert first != second
    assert plain == with_alpha
    assert images.are_among({digest(bytes([255]) * 16 * 16 * 3)}).tolist() == [True, True, False, False]


@pytest.mark.parametrize("infrared", [(10, 40), (0, 255), (0, 0)])
@pytest.mark.parametrize("step", [np.uint8(1), np.uint16(257)])
def test_infrared_that_is_marked_as_alpha_fades_nothing(infrared, step, caplog):
    colours = [np.asarray(picture(n, n)) * step for n in range(6)]
    samples = samples_of(
        tiff(f"{n}.tif", np.dstack([colours[n], band * step]), photometric="rgb", extrasamples=[2])
        for n, band in enumerate(noise(*infrared, 6, np.uint8))
    )
    assert np.array_equal(pixels(fitted(samples)), pixels(fitted(samples_of(colours))))
    assert "data.alpha: blend" in caplog.text
    assert fitted(samples, alpha="blend").preprocessing.alpha == "blend"


def test_cut_outs_and_soft_drawings_keep_their_alpha():
    cut_outs = [np.dstack([picture(0, n, (32, 32)), drawing(n)[..., 3]]) for n in range(5)]
    soft = [np.dstack([np.zeros((16, 16, 3), np.uint8), alpha]) for alpha in noise(10, 200, 5, np.uint8)]
    assert fitted(samples_of(cut_outs)).preprocessing.alpha == fitted(samples_of(soft)).preprocessing.alpha == "blend"


def test_a_model_to_go_on_from_keeps_what_the_config_leaves_open():
    earlier = Preprocessing(8, 8, background="black", levels=(5, 9), full_scale=65535, bands=(2,), alpha="ignore")
    assert PixelOptions().preprocessing(8, earlier=earlier) == earlier
    assert PixelOptions(background="white", bands=1).preprocessing(8, earlier=earlier).bands == (1,)


def test_a_resumed_run_keeps_the_images_that_it_had_even_outside_the_range():
    paths = [save(image, f"{n}.png") for n, image in enumerate(noise(9000, 9100, 2))]
    ranged = Preprocessing(8, 8, levels=(1000, 3000))
    images = load_as_before(samples_of(paths), ranged, {digest(paths[0].read_bytes())})
    assert list(images.errors) == [1]
    assert np.array_equal(pixels(images)[0], load(np.full((8, 8), 3000, np.uint16), ranged).pixels)
