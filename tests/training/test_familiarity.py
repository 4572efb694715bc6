"""Knowing when a picture is none of these."""

import json
import shutil
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import BACKBONE, ROOT, cnn, cnn_json, config, picture, process, save
from PIL import Image
from safetensors.numpy import load_file

import cnncli
from cnncli.training.familiarity import fit_familiarity

pytestmark = pytest.mark.usefixtures("quick")


def stranger(seed):
    """Black and white blocks, where the training images are coloured noise."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 2, (8, 8), np.uint8).repeat(2, 0).repeat(2, 1) * 255)


@pytest.mark.parametrize("has_backbone", [False, True])
def test_strangers_get_no_label_and_new_images_of_the_same_kind_do(pets, run, has_backbone, request):
    if has_backbone:
        request.getfixturevalue("backbone_weights")
        run = cnncli.train(
            {"data": {"path": pets, "size": 64}, "model": [{"pretrained": BACKBONE}], "train": {"epochs": 0}}
        )
    own, strangers = [picture(seed % 3, seed) for seed in range(1000, 1200)], [stranger(seed) for seed in range(8)]
    for model in map(cnncli.load, (run, shutil.copy(run.model_file, "alone.safetensors"))):
        assert np.mean([answer.unfamiliar for answer in model.predict(own)]) <= 0.02
        for answer, forced in zip(model.predict(strangers), model.predict(strangers, always_answer=True), strict=True):
            assert (answer.unfamiliar, answer.label, answer.probabilities) == (True, None, forced.probabilities)
            assert forced.label in model.classes


def test_the_command_the_graph_a_bundle_and_evaluate_all_say_so(run):
    paths = [save(stranger(seed), f"d/cat/{seed}.png").resolve() for seed in range(8)]
    assert cnn_json("predict", paths[0], "--model", run).items() >= {"unfamiliar": True, "label": None}.items()
    assert "unfamiliar" in cnn("predict", paths[0], "--model", run).stdout
    assert cnn_json("predict", paths[0], "--model", run, "--always-answer")["label"]
    pixels = np.stack(
        [np.asarray(image.convert("RGB").resize((12, 12), Image.BILINEAR)) for image in (stranger(0), picture(0, 999))]
    )
    assert onnxruntime.InferenceSession(run.onnx_file).run(["unfamiliar"], {"images": pixels})[0].tolist() == [
        True,
        False,
    ]
    cnncli.export(run, bundle="bundle")
    for flags, expected in (((), True), (["--always-answer"], False)):
        answer = json.loads(process(sys.executable, "-m", "predictor", paths[0], *flags, cwd="bundle").stdout)
        assert (answer["unfamiliar"], answer["label"] is None) == (expected, expected)
    assert cnn_json("evaluate", "d", "--model", run)["unfamiliar"] == 8
    assert "shifted" in cnn("evaluate", "d", "--model", run).stdout


def test_an_unfamiliar_image_has_no_labels_under_multi_label(pets):
    model = cnncli.load(cnncli.train(config(pets, data={"task": "multi"})))
    (answer,) = model.predict(stranger(0), thresholds=0.0)
    assert (answer.unfamiliar, answer.labels) == (True, [])


def test_a_model_of_format_1_answers_as_before():
    assert all(
        answer.label for answer in cnncli.load(ROOT / "tests/fixtures/format-1").predict(map(stranger, range(8)))
    )


def test_what_is_stored_does_not_grow_with_the_data(run):
    assert {name for name in load_file(run.model_file) if name.startswith("famil")} == {
        "familiarity.basis",
        "familiarity.cut",
    }
    many = torch.nn.functional.normalize(torch.randn(3000, 600))
    assert fit_familiarity(many, np.arange(3000), many[:9], np.arange(9)).basis.shape == (600, 64)


def test_the_cut_is_fitted_across_groups_so_that_new_groups_are_familiar():
    """Shots of one thing lie close together. Held out one by one they would all look familiar, and the cut be tight."""
    generator = torch.Generator().manual_seed(0)

    def shots(things):
        centres = 1 + 0.5 * torch.randn(things, 1, 384, generator=generator)
        return torch.nn.functional.normalize(
            (centres + 0.05 * torch.randn(things, 6, 384, generator=generator)).flatten(0, 1)
        )

    own, new, groups = shots(50), shots(200), np.arange(300) // 6
    by_group, by_image = (fit_familiarity(own, ids, own[:9], ids[:9]) for ids in (groups, np.arange(300)))
    assert by_group(new).float().mean() <= 0.02 < 0.9 < by_image(new).float().mean()
