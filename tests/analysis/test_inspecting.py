"""The report, explain, check, robustness, similar, runs and preview."""

import csv
import io
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import cnn, cnn_json, config, folders, picture, save
from PIL import Image

import cnncli
from cnncli.data.groups import Groups
from cnncli.data.manifest import Sample
from cnncli.reports import pages
from cnncli.runtime.card import Card
from cnncli.runtime.pixels import Preprocessing, load
from cnncli.runtime.task import SingleLabel
from cnncli.scoring.evaluation import Evaluation
from cnncli.scoring.verdict import judge


def photo(seed, size=(160, 120)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)).resize(size)


def test_the_report_is_one_offline_file_with_every_part(run):
    page = run.report_file.read_text(encoding="utf-8")
    titles = [
        "Curves",
        "Confusion",
        "Classes, weakest first",
        "Calibration",
        "Most confident mistakes",
        "Layers",
        "Config",
    ]
    assert re.findall("<h2>(.*?)</h2>", page) == titles
    assert page.index("majority baseline") < page.index("<h2>")
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="(.*?)"', page))


@pytest.mark.parametrize("count", [3, 200, 501])
def test_names_stay_text_in_the_report_however_many(count):
    classes, labels = [f"<script>$^_{number}$" for number in range(count)], np.arange(2 * count) % count
    said = (labels + (np.arange(2 * count) < 2)) % count
    paths = [str(save(picture(0, 0), "a&b.png"))] * len(labels)
    samples = [Sample(path, (classes[label],)) for path, label in zip(paths, labels, strict=True)]
    evaluation = Evaluation(
        "test", SingleLabel(classes), samples, {"probabilities": np.eye(count)[said]}, Groups.none(len(labels))
    )
    page = pages.report(
        "<script>",
        evaluation,
        pages.Lead(evaluation.sentences(), judge([], evaluation.scores, False)),
        Card(classes, False, ["flatten"], Preprocessing(8, 8)),
        [],
        [],
        "<script>",
    )
    assert "<script>" not in page
    assert page.count("data:image/jpeg") == 2
    assert ("Most confused" in page) == (count >= 200)
    assert len(page) < 400_000


def patched(seed, has_patch):
    pixels = np.random.default_rng(seed).integers(0, 80, (48, 96, 3), np.uint8)
    pixels[:12, -20:, 0] += 170 * has_patch
    return Image.fromarray(pixels)


@pytest.mark.parametrize(("ending", "resize"), [("global_pool", "squash"), ("flatten", "pad")])
def test_grad_cam_lands_on_the_deciding_corner_and_matches_captum(ending, resize, quick):
    from captum.attr import LayerGradCam

    for seed in range(60):
        save(patched(seed, seed % 2), f"d/{'patch' if seed % 2 else 'plain'}/{seed}.png")
    layers = [{"conv": 8}, "pool", {"conv": 8}, ending]
    run = cnncli.train(config("d", layers, data={"size": [32, 40], "resize": resize}, epochs=6))
    exif = Image.Exif()
    exif[274] = 6
    path = save(patched(99, True).transpose(Image.ROTATE_90), "turned.jpg", exif=exif, quality=95)
    found = cnncli.explain(path, model=run)
    row, column = np.unravel_index(found.heat.argmax(), found.heat.shape)
    assert (found.label, found.heat.shape) == ("patch", (250, 500))
    assert row / 250 < 0.3
    assert column / 500 > 0.75
    model, card = cnncli.load(run).network, cnncli.load(run).card
    image = torch.tensor(load(path, card.preprocessing).pixels).permute(2, 0, 1)[None] / 255
    expected = LayerGradCam(model, model.conv2_activation).attribute(image, 0, relu_attributions=True)[0, 0].detach()
    np.testing.assert_allclose(found.grid.values, expected / expected.max(), atol=1e-5)
    assert cnn_json("explain", path, "--class", "plain", "--out", "why.png")["explained"] == "plain"
    assert Image.open("why.png").height > 800


def test_grad_cam_speaks_for_either_class_of_one_logistic_unit(quick):
    run = cnncli.train(config(folders("d"), [{"conv": 8}, "global_pool", {"output": "sigmoid"}]))
    assert [cnncli.explain(picture(kind, 50), model=run).heat.max() > 0.9 for kind in range(2)] == [True, True]


def test_check_finds_each_kind_changes_nothing_and_feeds_exclude():
    for seed in range(30):
        save(photo(seed), f"d/train/{'ab'[seed % 2]}/{seed}.png")
    save(photo(50), "d/train/rare/50.png")
    save(photo(0, (80, 60)), "d/train/a/small.jpg", quality=60)
    save(photo(1), "d/train/a/other label.webp")
    shutil.copy("d/train/a/2.png", save(photo(0), "d/test/a/leaked.png"))
    Path("d/train/b/empty.jpg").touch()
    before = {path: path.stat().st_mtime_ns for path in Path("d").rglob("*")}
    findings = cnn_json("check", "d", "--no-labels", "--exclude-list", "out.txt", status=3)["findings"]
    assert {f["kind"]: sorted(Path(path).name for path in f["paths"]) for f in findings} == {
        "unreadable": ["empty.jpg"],
        "conflict": ["1.png", "other label.webp"],
        "leak": ["2.png", "leaked.png"],
        "duplicate": ["0.png", "small.jpg"],
        "imbalance": [],
    }
    assert len(findings) == 5
    assert before == {path: path.stat().st_mtime_ns for path in Path("d").rglob("*")}
    assert Path("runs/check.html").read_text(encoding="utf-8").count("data:image/jpeg") == 7
    assert (
        len(list(csv.DictReader(io.StringIO(cnn("check", "d", "--no-labels", "--format", "csv", status=3).stdout))))
        == 8
    )
    cleaned = cnncli.check("d", labels=False, overrides={"data.exclude": "out.txt"})
    assert ([finding.kind for finding in cleaned.findings], cleaned.images) == (["imbalance"], 30)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_check_lists_data_of_which_nothing_is_readable():
    for name in "ab":
        save(photo(0), f"d/{name}/1.jpg").write_text(name)
    assert [finding.kind for finding in cnncli.check("d", labels=False).findings] == ["unreadable"] * 2


def test_check_finds_a_wrong_label(backbone_weights):
    folders("d", count=30)
    save(picture(0, 77), "d/dog/really a cat.png")
    (finding,) = cnncli.check("d").findings
    assert (finding.kind, Path(finding.paths[0]).name) == ("wrong_label", "really a cat.png")


def test_check_says_when_shrinking_loses_the_detail():
    folders("fine", count=2, size=(600, 600))
    for seed in range(4):
        save(photo(seed, (600, 600)), f"smooth/{seed % 2}/{seed}.png")
    assert "throws away" in cnncli.check("fine", labels=False).notes[0]
    assert not cnncli.check("smooth", labels=False).notes


def test_robustness_finds_the_weakness_that_rotate_cures(quick):
    for seed in range(120):  # a bar or a square
        pixels = np.random.default_rng(seed).integers(0, 40, (24, 24), np.uint8)
        pixels[(slice(11, 13), slice(3, 21)) if seed % 2 else (slice(9, 15), slice(9, 15))] = 255
        save(pixels, f"d/{seed % 2}/{seed}.png")
    curves = []
    for augment in ({}, {"rotate": 45}):
        values = config("d", [{"conv": 8}, "pool", "flatten"], augment, {"size": 24, "test": 0.2}, epochs=8)
        curves.append(cnn_json("evaluate", "--robustness", "--model", cnncli.train(values))["robustness"]["curves"])
    assert curves[0]["rotation"]["advice"] == "augment.rotate: 45"
    assert min(curves[0]["rotation"]["scores"].values()) < 0.7 < 0.95 < min(curves[1]["rotation"]["scores"].values())
    assert Image.open("runs/d/robustness.png").width > 500


def test_similar_finds_the_image_itself_and_then_its_class(run):
    first = next(
        row["path"] for row in csv.DictReader(run.split_file.read_text().splitlines()) if row["label"] == "dog"
    )
    found = cnn_json("similar", first, "--model", run, "--top", 5, "--out", "near.png")["similar"]
    assert (found[0]["path"], found[0]["similarity"]) == (first, pytest.approx(1, abs=1e-4))
    assert [neighbour["label"] for neighbour in found] == ["dog"] * 5


def test_runs_shows_state_and_only_the_settings_that_differ(run):
    for name in ("a", "b"):
        shutil.copytree(run, f"runs/{name}")
    Path("runs/b/result.json").unlink()
    Path("runs/b/config.yaml").write_text(run.config_file.read_text().replace("lr: 0.01", "lr: 0.5"))
    rows = [(row["state"], row["val"], row["settings"]) for row in cnn_json("runs")["runs"]]
    assert rows == [("finished", 1, {"train.lr": 0.01}), ("stopped", 1, {"train.lr": 0.5})]
    with cnncli.Run(Path("runs/b")).locked():
        assert "running" in cnn("runs").stdout


def test_preview_takes_a_run_and_shows_the_augmentation(run):
    cnn("preview", run, "--out", "flips.png")
    assert not np.array_equal(Image.open("flips.png"), cnncli.preview(run, overrides=["augment.brightness=0.5"]))
    assert np.array_equal(Image.open("flips.png"), cnncli.preview(run.config_file))


def test_summary_as_json_and_text(run):
    assert (
        cnn_json("summary", run.config_file)["layers"][0].items()
        >= {"name": "conv1", "shape": [6, 10, 10], "parameters": 168}.items()
    )
    assert "receptive field" in cnn("summary", run.config_file, "--classes", 9).stdout
