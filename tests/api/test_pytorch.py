"""Arrays, tensors, Datasets and modules in; modules and embeddings out."""

import ast
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, cnn, config, folders, picture, probabilities, same_weights, written
from safetensors.numpy import load_file
from torch import nn
from torch.utils.data import Subset, TensorDataset
from torchvision import datasets, transforms

import cnncli
from cnncli import UserError

pytestmark = pytest.mark.usefixtures("quick")

LABELS = np.arange(36) // 12
IMAGES = np.stack([picture(kind, seed) for kind in range(3) for seed in range(12)])
TENSOR = torch.tensor(IMAGES).permute(0, 3, 1, 2)
NET = """
from torch import nn

open("imported", "w").close()

class Net(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.Conv2d(3, width, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 3))
"""


def on(data, **options):
    values = config("", **options)
    return values | {"data": values["data"] | {"path": data}}


def test_a_run_on_arrays_does_not_guess_its_splits_from_their_order():
    run = cnncli.train(on((IMAGES, LABELS), epochs=1))
    with pytest.raises(UserError, match="no val split"):
        cnncli.evaluate((IMAGES[::-1], LABELS[::-1]), model=run, split="val")
    with pytest.raises(UserError, match="data in memory"):
        cnncli.evaluate(model=run)


def test_a_run_on_arrays_is_bundled_without_image_files():
    run = cnncli.train(on((IMAGES, LABELS), epochs=1))
    bundled = cnncli.load(cnncli.export(run, bundle="service").path)
    assert np.array_equal(*(probabilities(model.predict(IMAGES)) for model in (bundled, cnncli.load(run))))
    with pytest.raises(UserError, match="data in memory"):
        cnncli.export(run, int8=True)


@pytest.mark.parametrize(
    "data",
    [
        (IMAGES, LABELS),
        [TENSOR, torch.tensor(LABELS)],
        (list(IMAGES), np.eye(3)[LABELS]),
        TensorDataset(TENSOR, torch.tensor(LABELS)),
    ],
    ids=["arrays", "tensors", "one-hot", "dataset"],
)
def test_data_in_memory_trains_as_the_same_files_do_and_writes_no_image(data):
    run = cnncli.train(on(data))
    assert not list(Path().rglob("*.png"))
    for row, (pixels, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        Path(f"d/{label}").mkdir(parents=True, exist_ok=True)
        transforms.ToPILImage()(pixels).save(f"d/{label}/{row:02}.png")
    assert same_weights(run, cnncli.train(config("d")))
    found = cnncli.evaluate(data, model=run)
    assert (found.scores.accuracy, found.scores.images) == (1, run.result["val"]["images"])
    assert len(cnncli.train(data, resume=run, overrides={"train.epochs": 4}).history) == 4


def test_a_datasets_classes_give_the_names_and_floats_read_as_bytes_do():
    dataset = datasets.ImageFolder(folders("d", ("cat", "dog", "fox")), transforms.ToTensor())
    run = cnncli.train(
        Subset(dataset, range(36)), overrides={"data.test": Subset(dataset, [0, 35]), "train.epochs": 20}
    )
    answers = [cnncli.load(run).predict(images) for images in (IMAGES, TENSOR, TENSOR / 255)]
    assert [answer.label for answer in answers[0]] == [dataset.classes[label] for label in LABELS]
    for others in answers[1:]:
        np.testing.assert_allclose(probabilities(others), probabilities(answers[0]), atol=0.02)
    assert run.result["test"]["seen_in_training"] == 2


def test_rows_of_marks_are_multi_label():
    marks = np.stack([LABELS != 1, LABELS != 0], axis=1)
    model = cnncli.load(cnncli.train(on((IMAGES, marks), epochs=6)))
    assert [answer.labels for answer in model.predict(IMAGES[::12])] == [["0"], ["1"], ["0", "1"]]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (IMAGES, "no labels"),
        (TENSOR, "no labels"),
        ((IMAGES, LABELS[1:]), "36 images and 35 labels"),
        ((IMAGES, LABELS, LABELS), r"Expected \(images, labels\)"),
        ((IMAGES.reshape(36, -1), LABELS), "must be shaped"),
        ((TENSOR[..., :3], LABELS), "first or last"),
        ((IMAGES / 64 - 2, LABELS), r"floats in 0\.\.1"),
        ((IMAGES, LABELS / 2), "whole number"),
        ((IMAGES, LABELS - 1), "from -1 to 1"),
        (TensorDataset(TENSOR), r"\(image, label\)"),
        (7, "data.path"),
    ],
)
def test_unclear_data_says_what_is_expected(data, words):
    with pytest.raises(UserError, match=words):
        cnncli.train(data)


@pytest.mark.parametrize("output", ["softmax", "sigmoid"])
def test_the_trained_module_agrees_with_predict(output):
    run = cnncli.train(config(folders("d"), [{"conv": 4}, "pool", "flatten", {"output": output}], data={"size": 16}))
    model, images = cnncli.load(run), TENSOR / 255
    assert model.card.temperature != 1
    for module in (model.module(), cnncli.build(run), cnncli.build(run.model_file)):
        logits = module(images).detach()
        found = logits.softmax(1)[:, 1] if output == "softmax" else logits.sigmoid()[:, 0]
        np.testing.assert_allclose(found, probabilities(model.predict(IMAGES))[:, 1], atol=1e-5)
    np.testing.assert_allclose(model.embed(IMAGES), model.module()[:-1](images).detach(), atol=1e-5)
    with pytest.raises(UserError, match="is trained"):
        cnncli.build(run, classes=5)


def test_a_model_of_format_1_gives_embeddings_through_torch():
    model = cnncli.load(ROOT / "tests/fixtures/format-1")
    assert model.embed(IMAGES[:2]).shape == (2, model.network.output.in_features)


def test_a_module_from_python_trains_exports_and_resumes_only_with_itself(pets):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(400, 3))
    net[0].requires_grad_(False)
    run = cnncli.train(config(pets, net))
    assert run.result["test"]["accuracy"] == 1 and run.report_file.exists()
    assert np.array_equal(load_file(run.model_file)["module1.0.weight"], net[0].weight)
    assert cnncli.load(run).predict(picture(1, 0))[0].label == "dog"
    with pytest.raises(UserError, match="give the module again"):
        cnncli.train(resume=run, overrides={"train.epochs": 4})
    assert len(cnncli.train(config(pets, net, epochs=4), resume=run).history) == 4
    assert cnncli.train(config(pets, net), start_from=run).is_finished


def test_opening_a_model_or_a_run_never_imports_the_module_that_it_names(pets, monkeypatch):
    Path("own_nets.py").write_text(NET)
    cnn("train", written(config(pets, [{"module": {"name": "own_nets:Net", "args": {"width": 4}}}])), "--out", "run")
    Path("imported").unlink()
    monkeypatch.delitem(sys.modules, "own_nets", raising=False)
    image = pets / "test/dog/100.png"
    for command in (["predict", image], ["evaluate", "--report"], ["export"]):
        cnn(*command, "--model", "run")
    shutil.copy("run/model.safetensors", "alone.safetensors")
    for command in (
        *(["train", flag, "run", "--set", "train.epochs=9"] for flag in ("--resume", "--from")),
        *([name, "run"] for name in ("summary", "train")),
        *([name, image, "--model", "run"] for name in ("explain", "similar")),
        ["export", "--model", "alone.safetensors"],
        ["predict", image, "--model", "alone.safetensors"],
    ):
        assert "never import" in cnn(*command, status=2).stderr
    assert not Path("imported").exists()


def test_the_notebook_runs_and_shows_tables_pictures_and_bars():
    import nbclient
    import nbformat

    notebook = nbclient.execute(nbformat.read(ROOT / "docs/arrays.ipynb", 4), timeout=300)
    run, preview, evaluation, answer, by_module = (cell.outputs for cell in notebook.cells if cell.get("outputs"))
    assert "\rEpoch 1:" in "".join(output.get("text", "") for output in run)
    assert "accuracy" in run[-1].data["text/html"] and "image/png" in preview[-1].data
    assert "<table" in evaluation[-1].data["text/html"] and len(evaluation[-1].data["text/plain"]) < 1000
    (label, confidence), expected = (ast.literal_eval(out[-1].data["text/plain"]) for out in (answer, by_module))
    assert (label, confidence) == (expected[0], pytest.approx(expected[1], abs=0.01))
