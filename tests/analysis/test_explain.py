import io
import json
from pathlib import Path

import numpy as np
import pytest
from helpers import BACKBONE, cnn, config, picture, save
from PIL import Image

import cnncli

SAME = {"filters": 6, "padding": "same"}
BRANCHED = [{"conv": SAME | {"stride": 2}}, {"branches": [[], [{"conv": SAME}]]}, {"global_pool": "max"}]


def spotted(seed, spot=None):
    """Grey noise, 64 pixels high and 96 wide, with a bright square around the `spot` (x, y)."""
    pixels = np.random.default_rng(seed).integers(60, 100, (64, 96, 1), np.uint8).repeat(3, 2)
    if spot is not None:
        pixels[spot[1] - 4 : spot[1] + 4, spot[0] - 4 : spot[0] + 4] = 255, 255, 0
    return Image.fromarray(pixels)


@pytest.mark.parametrize("kind", ["branches", "backbone"])
def test_the_peak_is_on_the_spot_and_covering_it_matters_most(kind, quick, request):
    for seed in range(48):
        spot = np.random.default_rng(seed).integers(6, (90, 58)) if seed % 2 else None
        save(spotted(seed, spot), f"d/{'spot' if seed % 2 else 'plain'}/{seed}.png")
    settings = config("d", BRANCHED, data={"size": [64, 96]}, epochs=6)
    if kind == "backbone":
        request.getfixturevalue("backbone_weights")
        settings |= {"model": [{"pretrained": BACKBONE}], "train": {"finetune": "frozen"}}
    spots = [(20, 14), (75, 48)]
    explanations = cnncli.explain([spotted(99, spot) for spot in spots], model=cnncli.train(settings))
    for found, spot in zip(explanations, spots, strict=True):
        assert found.label == "spot"
        assert np.abs(np.subtract(found.peak, spot)).max() <= 8  # a cell of the backbone's finest grid in use
        assert found.covering.marked < min(found.covering.random, found.prediction.confidence)


def test_a_network_without_maps_is_explained_by_its_pixels(quick):
    for seed in range(48):
        save(spotted(seed, (75, 20) if seed % 2 else None), f"d/{'spot' if seed % 2 else 'plain'}/{seed}.png")
    run = cnncli.train(config("d", ["flatten", {"dense": 8}], data={"size": [32, 48]}, lr=0.001))
    found = cnncli.explain(spotted(99, (75, 20)), model=run)
    assert (found.label, found.grid) == ("spot", None)
    assert len(repr(found)) < 80 and Image.open(io.BytesIO(found._repr_png_())).size == found.picture.size
    assert np.abs(np.subtract(found.peak, (75, 20))).max() <= 4


def test_many_images_get_a_picture_each_and_an_unreadable_one_stops_nothing(run):
    save(picture(0, 200), "in/a/1.png"), save(picture(1, 200), "in/b/1.png"), Path("in/a/0.png").write_text("no image")
    output = cnn("explain", "in", "--model", run.path, "--out", "why", "--format", "json", status=3).stdout
    unreadable, *explained = map(json.loads, output.splitlines())
    assert set(unreadable) == {"path", "error"}
    assert [(line["explained"], Path(line["picture"]).name) for line in explained] == [
        ("cat", "explain-1.png"),
        ("dog", "explain-1-2.png"),
    ]
    assert sorted(path.name for path in Path("why").iterdir()) == ["explain-1-2.png", "explain-1.png"]
    assert "must be a folder" in cnn("explain", "in", "--model", run.path, "--out", "why.png", status=2).stderr


def test_a_stranger_is_called_unfamiliar(run):
    save(np.kron(np.eye(2, dtype=np.uint8), np.full((8, 8), 255, np.uint8)), "checks.png")
    assert "checks.png: unfamiliar (" in cnn("explain", "checks.png", "--model", run.path, "--out", "why.png").stdout


def test_no_picture_replaces_one_of_the_images(run):
    save(picture(0, 200), "in/1.png")
    content = save(picture(1, 200), "in/explain-1.png").read_bytes()
    cnn("explain", "in", "--model", run.path, "--out", "in")
    assert (Path("in/explain-1.png").read_bytes(), len(list(Path("in").iterdir()))) == (content, 4)


def test_repeating_the_command_does_not_explain_the_explanations(run):
    save(picture(0, 200), "in/1.png")
    for _ in range(2):
        cnn("explain", "in", "--model", run.path, "--out", "in/why")
    assert [path.name for path in Path("in/why").iterdir()] == ["explain-1.png"]
