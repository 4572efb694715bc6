import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import cnn_json, config, folders, picture, same_weights, save
from PIL import Image
from pixel_helpers import dicom

import cnncli
from cnncli.data import images as images_module
from cnncli.data.cache import Shelf, cache_folder, cache_size, clear_cache, unpacked
from cnncli.data.images import decode_all, load_images
from cnncli.runtime.pixels import Preprocessing, load, load_clipped

SMALL = Preprocessing(8, 8)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CNN_CACHE_DIR", str(tmp_path / ".cache"))


@pytest.fixture
def newly_decoded(monkeypatch):
    """Loads images, checks their pixels, and says how many of them the cache did not have."""
    decoded = []
    monkeypatch.setattr(images_module, "load_clipped", lambda *arguments: decoded.append(1) or load_clipped(*arguments))

    def count(sources):
        decoded.clear()
        pixels = load_images(sources, SMALL).take(np.arange(len(sources)))
        assert np.array_equal(pixels, [load(source, SMALL).pixels for source in sources])
        return len(decoded)

    return count


def some_paths(count=12):
    return sorted(map(str, folders("d", count=count).rglob("*.png")))


def test_the_cache_notices_changes_and_decodes_only_those(newly_decoded):
    paths = some_paths(3)
    assert [newly_decoded(paths), newly_decoded(paths), newly_decoded(paths[1:])] == [6, 0, 0]
    paths.append(str(save(picture(2, 0), "d/new.bmp")))
    assert newly_decoded(paths) == 1
    before = os.stat(paths[-1])
    os.utime(save(picture(2, 1), paths[-1]), ns=(before.st_atime_ns, before.st_mtime_ns))  # same size, same date
    assert newly_decoded(paths) == 1
    for rows in cache_folder().rglob("*.rows"):
        os.truncate(rows, 100)
    assert newly_decoded(paths) == 7


def test_a_change_is_noticed_where_stat_shows_none_as_on_windows(newly_decoded, monkeypatch):
    path, stat = str(save(picture(0, 0), "a.bmp")), os.stat
    first = stat(path)
    monkeypatch.setattr(os, "stat", lambda name, **options: first if name == path else stat(name, **options))
    monkeypatch.setattr(images_module, "STAT_SHOWS_CHANGES", False)
    assert [newly_decoded([path]), newly_decoded([path])] == [1, 0]
    save(picture(0, 1), path)
    assert newly_decoded([path]) == 1


def test_images_that_are_no_files_are_known_by_their_content(newly_decoded):
    import torch

    array, file = np.array(picture(0, 0)), save(picture(0, 1), "a.jpg")
    sources = [array, torch.rand(3, 9, 9), picture(0, 2), file.read_bytes()]
    assert [newly_decoded(sources), newly_decoded([array.copy(), *sources[1:], file, Image.open(file)])] == [4, 0]
    array[0, 0] += 1
    assert newly_decoded(sources) == 1
    assert newly_decoded([array.reshape(8, 32, 3)]) == 1
    assert [bool(image.error) for image in decode_all([array, (1, 2)], SMALL, "")] == [False, True]


def test_an_image_is_tried_again_once_its_decoder_is_installed(monkeypatch):
    paths = [dicom("a.dcm", np.ones((4, 4), np.uint16))]
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pydicom", None)
        assert "pip install pydicom" in load_images(paths, SMALL).errors[0]
    assert not load_images(paths, SMALL).errors


def test_rows_are_found_in_any_earlier_entry(newly_decoded):
    paths = some_paths(4)
    assert [newly_decoded([path]) for path in paths] == [1] * 8
    assert newly_decoded(paths) == 0


def test_two_at_once_share_no_half_built_cache():
    paths = some_paths(40)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: load_images(paths, SMALL).take(np.arange(80)), range(4)))
    assert all(np.array_equal(pixels, [load(path, SMALL).pixels for path in paths]) for pixels in found)


def test_the_cache_keeps_its_limit_and_can_be_cleared(monkeypatch):
    paths = some_paths()
    monkeypatch.setenv("CNN_CACHE_LIMIT_GB", "0.0005")
    for side, first in [*((side, 0) for side in range(50, 56)), (55, 1), (55, 2), (55, 3)]:
        load_images(paths[first:], Preprocessing(side, side))
        assert cache_size() <= 500_000
    assert 200_000 < cnn_json("cache")["bytes"] == cache_size()
    assert cnn_json("cache", "--clear")["bytes"] == 0


def test_the_entry_used_longest_ago_goes_first(monkeypatch):
    monkeypatch.setenv("CNN_CACHE_LIMIT_GB", "0.00025")
    built = []

    def use(name):
        for index in cache_folder().rglob("*.npz"):  # a minute passes
            os.utime(index, (index.stat().st_mtime - 60,) * 2)
        rows, index = [np.zeros(100_000)], {"names": np.array([name], "S1")}
        Shelf(name, (100_000,), np.uint8).entry(name, 1, lambda: built.append(name) or rows, lambda: index)

    for name in "abacab":
        use(name)
    assert built == list("abcb")


def test_clearing_and_eviction_leave_the_users_own_files(monkeypatch):
    names = ["a.npz", "a.rows", "a.lock", "b.rows.txt", "b.npz.partial", "2024-01.npz", "../datasets/mine.partial/a"]
    for path in (theirs := [cache_folder() / "arrays" / name for name in names]):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    monkeypatch.setenv("CNN_CACHE_LIMIT_GB", "0.0003")
    for side in (50, 51):
        load_images(some_paths(), Preprocessing(side, side))
    unpacked("mine.zip", "mine", Path.mkdir)
    clear_cache()
    assert cache_size() == 0
    assert [path.read_text() for path in theirs] == ["mine"] * len(names)


def test_an_entry_whose_rows_cannot_be_deleted_stays_whole(newly_decoded, monkeypatch):
    """Windows refuses to delete a file that another run has mapped."""
    paths, unlink = some_paths(2), Path.unlink

    def refusing(path, **options):
        if path.suffix == ".rows":
            raise PermissionError
        unlink(path, **options)

    assert newly_decoded(paths) == 4
    monkeypatch.setattr(Path, "unlink", refusing)
    clear_cache()
    assert newly_decoded(paths) == 0


def test_data_too_large_for_the_cache_trains_to_the_same_weights(monkeypatch, quick):
    cached = cnncli.train(config(folders("d")))
    shutil.rmtree(cache_folder(), ignore_errors=True)
    monkeypatch.setenv("CNN_CACHE_LIMIT_GB", "0")
    assert same_weights(cached, cnncli.train(config("d")))
    assert cache_size() == 0


@pytest.fixture
def with_workers(monkeypatch):
    monkeypatch.setattr(images_module, "_WORTH_PROCESSES", 10)
    monkeypatch.setattr(images_module, "_CHUNK_BYTES", 0)
    monkeypatch.setattr(images_module, "_QUICK_READ_SECONDS", 10)
    monkeypatch.setattr(images_module.workers, "ARE_AVAILABLE", True)
    return sorted(folders("tiny é", count=30).glob("*/*"))


def test_many_tiny_files_are_decoded_in_other_processes_and_later_copied(with_workers, newly_decoded):
    Path("random.py").write_text("raise SystemExit")  # a user's file must not stand in for a module of Python's
    assert newly_decoded(with_workers) == 0  # none in this process
    assert newly_decoded([*with_workers, save(picture(2, 0), "new.png")]) == 1


def test_other_processes_give_the_same_facts_and_errors(with_workers, monkeypatch):
    with_workers[17].write_bytes(b"<html>")
    theirs = list(decode_all(with_workers, SMALL, ""))
    monkeypatch.setattr(images_module.workers, "ARE_AVAILABLE", False)
    assert [image[1:] for image in theirs] == [image[1:] for image in decode_all(with_workers, SMALL, "")]
    assert [row for row, image in enumerate(theirs) if image.error] == [17]
