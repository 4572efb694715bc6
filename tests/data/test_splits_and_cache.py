import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import STACK, cnn_json, config, folders, picture, same_weights, save
from PIL import Image

import cnncli
from cnncli.config.loading import load_config
from cnncli.data import images as images_module
from cnncli.data.cache import cache_folder, cache_size
from cnncli.data.dataset import prepare
from cnncli.data.images import load_images
from cnncli.data.sources import scan
from cnncli.runtime.pixels import Preprocessing, load

SMALL = Preprocessing(8, 8)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CNN_CACHE_DIR", str(tmp_path / ".cache"))


def split(path, seed=0, **keys):
    data = load_config({"data": {"path": path, **keys}, "model": STACK}).data
    dataset = prepare(scan(data), data, SMALL, seed)
    return dataset, {name: [Path(dataset.samples[row].path) for row in rows] for name, rows in dataset.rows.items()}


def test_the_automatic_split_is_stratified_and_seeded(caplog):
    folders("d", ("a", "b", "lone"), (80, 20, 1))
    dataset, paths = split("d", test=0.2)
    assert [dataset.counts(name).tolist() for name in ("train", "val", "test")] == [[56, 14, 1], [8, 2, 0], [16, 4, 0]]
    assert "Only one image of lone" in caplog.text
    assert paths == split("d", test=0.2)[1] != split("d", 1, test=0.2)[1]


def test_identical_pictures_never_straddle_even_in_other_formats():
    for path in list(folders("d", count=15).rglob("*.png")):
        Image.open(path).save(path.with_suffix(".bmp"))
    for seed in range(3):
        names = [{path.with_suffix("") for path in paths} for paths in split("d", seed, val=0.3, test=0.2)[1].values()]
        assert all(names)
        assert sum(map(len, names)) == len(set.union(*names))


@pytest.mark.parametrize("group", ["folder", r"^(p\d+)_", "site"])
def test_groups_never_straddle(group):
    rows = ["file,label,site"]
    for number in range(60):
        name = f"{number % 2}/p{number // 6}/p{number // 6}_{number}.png"
        save(picture(number % 2, number), f"d/{name}")
        rows.append(f"{name},{number % 2},{number // 6}")
    Path("d/t.csv").write_text("\n".join(rows))
    paths = split("d/t.csv" if group == "site" else "d", group=group, val=0.2, test=0.2)[1]
    groups = [{path.parent.name for path in members} for members in paths.values()]
    assert [len(members) for members in groups] == [6, 2, 2]
    assert len(set.union(*groups)) == 10


def test_folds_test_every_image_once():
    folders("d", count=10)
    tested = [path for number in range(1, 6) for path in split("d", fold=f"{number}/5")[1]["test"]]
    assert len(tested) == len(set(tested)) == 20


def test_the_cache_notices_changes_and_decodes_only_those(monkeypatch):
    paths, decoded = sorted(map(str, folders("d", count=3).rglob("*.png"))), []
    monkeypatch.setattr(images_module, "load", lambda *arguments: decoded.append(1) or load(*arguments))

    def newly_decoded(paths):
        decoded.clear()
        pixels = load_images(paths, SMALL).take(np.arange(len(paths)))
        assert np.array_equal(pixels, [load(path, SMALL).pixels for path in paths])
        return len(decoded)

    assert [newly_decoded(paths), newly_decoded(paths), newly_decoded(paths[1:])] == [6, 0, 0]
    paths.append(str(save(picture(2, 0), "d/new.bmp")))
    assert newly_decoded(paths) == 1
    before = os.stat(paths[-1])
    os.utime(save(picture(2, 1), paths[-1]), ns=(before.st_atime_ns, before.st_mtime_ns))  # same size, same date
    assert newly_decoded(paths) == 1 or os.name == "nt"
    for rows in cache_folder().rglob("*.rows"):
        os.truncate(rows, 100)
    assert newly_decoded(paths) == 7


def test_two_at_once_share_no_half_built_cache_and_no_folder():
    from cnncli.runs.folder import claim

    paths = sorted(map(str, folders("d", count=40).rglob("*.png")))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: load_images(paths, SMALL).take(np.arange(80)), range(4)))
        assert len(set(pool.map(lambda _: claim("same", None), range(8)))) == 8
    assert all(np.array_equal(pixels, [load(path, SMALL).pixels for path in paths]) for pixels in found)


def test_the_cache_keeps_its_limit_and_can_be_cleared(monkeypatch):
    paths = sorted(map(str, folders("d").rglob("*.png")))
    monkeypatch.setenv("CNN_CACHE_LIMIT_GB", "0.0005")
    for side in range(50, 56):
        load_images(paths, Preprocessing(side, side))
    assert 200_000 < cnn_json("cache")["bytes"] == cache_size() <= 500_000
    assert cnn_json("cache", "--clear")["bytes"] == 0


def test_data_too_large_for_the_cache_trains_to_the_same_weights(monkeypatch, quick):
    cached = cnncli.train(config(folders("d")))
    shutil.rmtree(cache_folder(), ignore_errors=True)
    monkeypatch.setenv("CNN_CACHE_LIMIT_GB", "0")
    assert same_weights(cached, cnncli.train(config("d")))
    assert cache_size() == 0


def test_named_data_comes_through_torchvision(monkeypatch):
    class Fake(list):
        classes = ("0 - zero", "T-shirt/top")

        def __init__(self, root, train, download):
            super().__init__((picture(n % 2, n + train * 9), n % 2) for n in range(6 if train else 2))

    monkeypatch.setattr("torchvision.datasets.FashionMNIST", Fake)
    dataset, paths = split("Fashion_MNIST", val=0)
    assert (dataset.classes, len(paths["train"]), len(paths["test"])) == (["0", "T-shirt or top"], 6, 2)
