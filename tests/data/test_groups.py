import numpy as np
import pytest
from helpers import picture
from PIL import Image
from related_helpers import KINDS, pair_recall, relatives, scene
from sklearn.datasets import load_digits

from cnncli.data.groups import Exposure, find_groups
from cnncli.data.images import load_images
from cnncli.data.signatures import SIGNATURE, signatures_of
from cnncli.runtime.pixels import Preprocessing


def signed(images, names=(), side=32):
    return signatures_of(load_images([np.asarray(image) for image in images], Preprocessing(side, side)), names)


def sizes(ids):
    return np.unique(ids, return_counts=True)[1]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_relative_is_found_and_no_two_scenes_are_joined(kind):
    count = 6 if kind == "frames" else 3
    found = find_groups(signed(image for seed in range(24) for image in relatives(kind, seed, count))).group_id
    truth = np.repeat(np.arange(24), count)
    assert pair_recall(found, truth) > 0.9
    assert (truth[found] == truth).all()


@pytest.mark.parametrize("kind", ["frames", "exposed"])
def test_a_series_longer_than_any_neighbourhood_is_one_group(kind):
    found = find_groups(signed(image for seed in range(6) for image in relatives(kind, seed, 40))).group_id
    assert found.tolist() == np.repeat(np.arange(6) * 40, 40).tolist()


def test_unrelated_images_stay_apart_however_alike_their_kind_makes_them():
    assert sizes(find_groups(signed(picture(n % 3, n) for n in range(150))).group_id).max() == 1
    digits = sizes(find_groups(signed((load_digits().images[:600] * 15.9).astype(np.uint8))).group_id)
    assert digits.max() < 6
    assert len(digits) > 570


@pytest.mark.parametrize("count", [1, 2, 3, 5, 10])
def test_a_handful_of_images_form_no_group_until_one_has_a_copy(count):
    images = [scene(seed) for seed in range(count)]
    assert find_groups(signed(images), strata=np.arange(count) % 2).group_id.tolist() == list(range(count))
    found = find_groups(signed([*images, images[0].resize((48, 48))]))
    assert found.copy_id.tolist() == found.group_id.tolist() == [*range(count), 0]


def test_a_model_that_sees_few_pixels_still_gets_the_groups():
    found = find_groups(signed([image for seed in range(12) for image in relatives("cropped", seed, 2)], side=6))
    assert pair_recall(found.group_id, np.arange(24) // 2) > 0.9


def test_the_same_shape_in_another_colour_is_related_and_no_copy():
    grey = np.asarray(scene(0).convert("L"), float)[..., None] * 0.5 + 64
    tinted = [(grey + tint).astype(np.uint8) for tint in ([50, -25, 0], [-50, 25, 0])]
    found = find_groups(signed([*tinted, *map(scene, range(1, 12))]))
    assert (found.group_id[1], found.copy_id[1]) == (0, 1)


@pytest.mark.parametrize("count", [10, 30])
def test_one_video_does_not_swallow_its_class(count):
    images, strata = [*relatives("frames", 0, count), *map(scene, range(1, 2 * count + 1))], np.arange(3).repeat(count)
    assert sizes(find_groups(signed(images)).group_id[:count]).tolist() == [count]
    found = find_groups(signed(images), strata=strata)
    assert 2 <= sizes(found.group_id[:count]).max() <= count / 4
    assert found.is_cut.tolist() == (strata == 0).tolist()


def test_parts_that_all_look_the_same_are_neither_copies_nor_one_group():
    rng, strata = np.random.default_rng(0), np.repeat([0, 1], 40)
    parts = [(np.asarray(scene(kind)) + rng.normal(0, 4, (64, 64, 3))).clip(0, 255).astype(np.uint8) for kind in strata]
    found = find_groups(signed(parts), strata=strata)
    assert sizes(found.group_id).max() == sizes(found.copy_id).max() == 1


def test_named_groups_are_joined_by_many_related_pictures_and_not_by_one():
    one, mirror = [scene(seed) for seed in range(12)], Image.Transpose.FLIP_LEFT_RIGHT
    chance = [one[0].transpose(mirror), *map(scene, range(20, 31))]
    again = [image.rotate(90) for image in chance[1:]]
    found = find_groups(signed([*one, *chance, *again], ["p"] * 12 + ["q"] * 12 + ["r"] * 11))
    assert found.group_id.tolist() == [0] * 12 + [12] * 23


def test_known_images_expose_themselves_and_their_relatives():
    known = signed(map(scene, range(20)))
    found = find_groups(signed([scene(3), relatives("augmented", 4, 2)[1], scene(50)]), known)
    assert found.exposure.tolist() == [Exposure.SEEN, Exposure.RELATED, Exposure.NEW]


def test_relatives_are_found_among_more_images_than_can_be_compared_in_pairs():
    rng, many = np.random.default_rng(0), np.zeros(5200, SIGNATURE)
    many["thumbnail"] = rng.integers(0, 200, (5200, 8, 8), np.uint8).repeat(4, axis=1).repeat(4, axis=2)
    many["thumbnail"][-100:] = np.rot90(many["thumbnail"][:100], axes=(1, 2)) // 2 + 40
    for _ in range(2):  # the second time from the cache
        found = find_groups(many).group_id
        assert (found[-100:] == found[:100]).all()
        assert len(set(found)) > 5090
