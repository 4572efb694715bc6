"""Each key does what its unit says, as measured on the images that come out."""

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from torchvision.transforms.v2 import functional as reference

from cnncli.config.schema import Augment
from cnncli.nn import transforms
from cnncli.nn.augment import Draws, augment

COUNT, HEIGHT, WIDTH = 200, 48, 96


def augmented(image, **keys):
    images = image.expand(COUNT, *image.shape) if image.ndim == 3 else image
    return augment(images, torch.eye(COUNT), Augment(**keys), Draws(np.random.default_rng(0), COUNT))


def moved_dots(**keys):
    """Where dots at the centre, 12 pixels right of it and 12 below it end up, as (x, y) from the centre."""
    ys, xs = torch.meshgrid(torch.arange(HEIGHT) - 23.5, torch.arange(WIDTH) - 47.5, indexing="ij")
    dots = torch.stack([(-((xs - x) ** 2 + (ys - y) ** 2) / 4).exp() for x, y in ((0, 0), (12, 0), (0, 12))])
    images = augmented(dots, **keys)[0]
    places = torch.stack([(images * axis).sum((2, 3)) / images.sum((2, 3)) for axis in (xs, ys)], -1)
    return places.numpy().transpose(1, 0, 2)


def assert_spans(values, low, high):
    slack = 0.04 * (high - low)
    assert (float(values.min()), float(values.max())) == pytest.approx((low, high), abs=slack)
    assert len(np.unique(np.asarray(values).round(4))) > COUNT / 2  # each image has its own draw


def test_rotate_is_in_degrees_and_rigid_on_a_wide_image():
    _, right, below = moved_dots(rotate=30)
    angle = np.degrees(np.arctan2(right[:, 1], right[:, 0]))
    assert_spans(angle, -30, 30)
    np.testing.assert_allclose(np.degrees(np.arctan2(below[:, 1], below[:, 0])) - angle, 90, atol=0.3)
    np.testing.assert_allclose(np.hypot(*below.T), 12, atol=0.05)


def test_shear_is_in_degrees():
    _, right, below = moved_dots(shear=20)
    assert_spans(np.degrees(np.arctan2(below[:, 0], below[:, 1])), -20, 20)
    np.testing.assert_allclose(right, [[12, 0]] * COUNT, atol=0.05)


def test_zoom_scales_both_ways_alike():
    _, right, below = moved_dots(zoom=0.2)
    assert_spans(right[:, 0] / 12, 0.8, 1.2)
    np.testing.assert_allclose(right[:, 0], below[:, 1], atol=0.1)


def test_stretch_changes_the_aspect_and_keeps_the_area():
    _, right, below = moved_dots(stretch=0.2)
    assert_spans(right[:, 0] / below[:, 1], 0.8, 1.2)
    np.testing.assert_allclose(right[:, 0] * below[:, 1], 144, atol=1.5)


def test_shift_is_a_share_of_each_side():
    centre, _, _ = moved_dots(shift=0.1, rotate=1)
    assert_spans(centre[:, 0] / WIDTH, -0.1, 0.1)
    assert_spans(centre[:, 1] / HEIGHT, -0.1, 0.1)


def test_a_shift_alone_moves_by_whole_pixels_even_when_it_is_less_than_one():
    centre, _, _ = moved_dots(shift=0.125)
    np.testing.assert_allclose(centre, centre.round(), atol=1e-3)
    np.testing.assert_allclose(abs(centre).max(0), [12, 6], atol=1e-3)
    assert abs(moved_dots(shift=0.4 / WIDTH)[0][:, 0]).mean() == pytest.approx(0.2, abs=0.08)


@pytest.mark.parametrize("other", [{}, {"zoom": 0.01}])
@pytest.mark.parametrize(("flip", "shares"), [("horizontal", (0.5, 0)), ("vertical", (0, 0.5)), ("both", (0.5, 0.5))])
def test_flips(flip, shares, other):
    _, right, below = moved_dots(flip=flip, **other)
    assert ((right[:, 0] < 0).mean(), (below[:, 1] < 0).mean()) == pytest.approx(shares, abs=0.1)


def test_all_geometry_is_one_resampling(monkeypatch):
    calls, sample = [], torch.nn.functional.grid_sample
    monkeypatch.setattr(torch.nn.functional, "grid_sample", lambda *a, **k: calls.append(1) or sample(*a, **k))
    moved_dots(flip="both", rotate=9, shear=9, zoom=0.1, stretch=0.1, shift=0.1)
    assert calls == [1]


def test_fill():
    white = torch.ones(1, 8, 8)
    assert augmented(white, shift=0.4)[0].min() > 0.999
    assert augmented(white, shift=0.4, fill="black")[0].min() == 0


def test_colour_changes_match_independent_ones():
    images, factor = torch.rand(2, 3, 20, 30), torch.tensor([1.3, 1.3])
    torch.testing.assert_close(transforms.brighten(images, factor), reference.adjust_brightness(images, 1.3))
    torch.testing.assert_close(
        transforms.contrast(images, factor), reference.adjust_contrast(images, 1.3), atol=1e-3, rtol=0
    )
    torch.testing.assert_close(
        transforms.saturate(images, factor), reference.adjust_saturation(images, 1.3), atol=1e-3, rtol=0
    )
    thirds = torch.tensor([1 / 3, 1 / 3])
    torch.testing.assert_close(
        transforms.turn_hue(images, thirds), reference.adjust_hue(images, 1 / 3), atol=1e-4, rtol=0
    )
    expected = gaussian_filter(images.numpy(), (0, 0, 1, 1), mode="nearest", truncate=3)
    np.testing.assert_allclose(transforms.blur(images, torch.tensor([0.05, 0.05])), expected, atol=1e-3)


def test_colour_keys_span_their_ranges():
    image = torch.tensor([[[0.5, 0.3]], [[0.4, 0.2]], [[0.4, 0.2]]])
    assert_spans(augmented(image, brightness=0.2)[0][:, 0, 0, 0] / 0.5, 0.8, 1.2)
    assert_spans(-augmented(image, contrast=0.2)[0][:, 0, 0].diff()[:, 0] / 0.2, 0.8, 1.2)
    assert_spans(-augmented(image, saturation=0.2)[0][:, :2, 0, 0].diff()[:, 0] / 0.1, 0.8, 1.2)
    red, green, blue = augmented(image, hue=0.1)[0][:, :, 0, 0].T
    assert_spans(torch.atan2(3**0.5 * (green - blue), 2 * red - green - blue) / (2 * np.pi), -0.1, 0.1)


def test_erase_is_a_chance():
    erased = (augmented(torch.ones(1, HEIGHT, WIDTH), erase=0.3)[0] != 1).float().mean((1, 2, 3))
    assert float((erased > 0).float().mean()) == pytest.approx(0.3, abs=0.08)
    assert 0.015 < erased[erased > 0].min() < erased.max() < 0.27


@pytest.mark.parametrize("keys", [{"mixup": 1}, {"cutmix": 1}, {"mixup": 1, "cutmix": 1}])
def test_mixing_blends_labels_exactly_as_it_blends_pixels(keys):
    levels = torch.rand(COUNT)
    images, targets = augmented(levels.view(-1, 1, 1, 1).expand(-1, 1, 20, 30), **keys)
    torch.testing.assert_close(images.mean((1, 2, 3)), targets @ levels)
    assert targets.diag().std() > 0.2
    if "mixup" not in keys:
        assert torch.isin(images, levels).all()
