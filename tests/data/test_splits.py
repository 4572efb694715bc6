from pathlib import Path

import pytest
from helpers import STACK, folders, picture, save
from PIL import Image
from related_helpers import scene_of, shots

from cnncli.config.loading import load_config
from cnncli.data.dataset import prepare
from cnncli.data.sources import scan
from cnncli.runtime.pixels import Preprocessing

SMALL = Preprocessing(8, 8)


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


def test_named_data_comes_through_torchvision(monkeypatch):
    class Fake(list):
        classes = ("0 - zero", "T-shirt/top")

        def __init__(self, root, train, download):
            super().__init__((picture(n % 2, n + train * 9), n % 2) for n in range(6 if train else 2))

    monkeypatch.setattr("torchvision.datasets.FashionMNIST", Fake)
    dataset, paths = split("Fashion_MNIST", val=0)
    assert (dataset.classes, len(paths["train"]), len(paths["test"])) == (["0", "T-shirt or top"], 6, 2)


def scenes_in(paths):
    return {name: {scene_of(path) for path in members} for name, members in paths.items()}


def test_related_images_straddle_no_split_or_fold_unless_that_is_turned_off(caplog):
    shots("d", range(20))
    with caplog.at_level("INFO", "cnncli"):
        assert sorted(map(len, scenes_in(split("d", val=0.2, test=0.2)[1]).values())) == [4, 4, 12]
    assert "60 related images form 20 groups" in caplog.text
    folds = [scenes_in(split("d", fold=f"{number}/4")[1]) for number in range(1, 5)]
    assert [sum(map(len, fold.values())) for fold in folds] == [20] * 4
    assert sorted(scene for fold in folds for scene in fold["test"]) == list(range(20))
    loose = scenes_in(split("d", val=0.2, related=False)[1])
    assert loose["val"] & loose["train"]


def test_five_shots_of_one_thing_in_each_class_still_give_validation_images():
    dataset, _ = split(str(shots("d", range(2), count=5, kind="turned")))
    assert [dataset.counts(name).tolist() for name in ("train", "val")] == [[4, 4], [1, 1]]
