from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import cnn, cnn_json, config, folders, picture, probabilities
from onnx import numpy_helper
from torch import nn

import cnncli
from cnncli.layers.base import parse_layer
from cnncli.nn.export import export
from cnncli.nn.network import Network, plan_layers
from cnncli.nn.onnx_edits import store
from cnncli.nn.quantize import attempts, quantize
from cnncli.runtime.card import Card
from cnncli.runtime.engine import OnnxEngine
from cnncli.runtime.preprocessing import Preprocessing

pytestmark = pytest.mark.usefixtures("quick")

PIXELS = np.random.default_rng(0).integers(0, 256, (900, 8, 8, 3), np.uint8)
TRAINING, NEW = PIXELS[:500], PIXELS[500:]


@pytest.fixture(scope="module")
def content():
    """A network whose first channel's range dwarfs the others', as in MobileNets."""
    torch.manual_seed(0)
    layers = [{"conv": 16}, {"conv": 32}, {"conv": 32}, "flatten", {"dense": 48}]
    card = Card(list("abc"), False, layers, Preprocessing(8, 8))
    network = Network(plan_layers([parse_layer(layer) for layer in layers], (3, 8, 8), card.task)).eval()
    with torch.no_grad():
        network.conv1.weight[0] = network.conv1.weight[0].abs() * 15
        network.conv2.weight[:, 0] /= 15
        network.output.weight *= 100
    return export(network, card, PIXELS[:4], {})[0]


def error(changed, original):
    one, other = (OnnxEngine(side)(NEW)["probabilities"] for side in (changed, original))
    return np.abs(one - other).mean()


def test_each_attempt_is_as_small_and_more_faithful(content):
    files = [quantize(content, attempt) for attempt in attempts(content, TRAINING)]
    errors = [error(file, content) for file in files]
    assert errors == sorted(errors, reverse=True) and errors[-1] < errors[0] / 4
    assert all(len(file) < len(content) / 2 for file in files)


def test_the_output_layer_makes_up_for_a_change_in_the_embeddings(content):
    model = onnx.load_from_string(content)
    (bias,) = (tensor for tensor in model.graph.initializer if "dense1.bias" in tensor.name)
    bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias) * 0.75, bias.name))
    *_, attempt = attempts(content, TRAINING)
    changed = model.SerializeToString()
    mended = quantize(changed, attempt)
    assert error(mended, content) < error(changed, content) / 2


def test_fewer_layers_compute_in_int8_when_familiar_images_would_go_unanswered(run, monkeypatch):
    def estranged_when_whole(content, attempt):
        model = onnx.load_from_string(quantize(content, attempt))
        if attempt.share == 1:
            store(model, "familiarity.cut", np.array(-1, np.float32))
        return model.SerializeToString()

    monkeypatch.setattr("cnncli.nn.quantize.quantize", estranged_when_whole)
    assert cnncli.export(run, int8=True, out="small.onnx").layers_in_int8 == 0.75
    answers = cnncli.load("small.onnx").predict([picture(1, 700), np.eye(16, dtype=np.uint8) * 255])
    assert [answer.unfamiliar for answer in answers] == [False, True]


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Sequential(nn.Linear(12, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 64))
        self.last = nn.Linear(3 * 64, 3)

    def forward(self, images):
        return self.last(self.tokens(images).mean(2).flatten(1))


def test_a_users_module_exports_and_its_int8_answers_do_not_depend_on_the_batch(pets):
    torch.manual_seed(0)
    run, images = cnncli.train(config(pets, Mixer())), [picture(kind, 700) for kind in range(3)]
    expected = probabilities(cnncli.load(run).predict(images))
    cnn("export", "--bundle", "bundle")
    assert np.array_equal(probabilities(cnncli.load("bundle/model.onnx").predict(images)), expected)
    path = cnncli.export(int8=True).path
    assert [node.op_type for node in onnx.load(path).graph.node].count("MatMulInteger") == 2
    together, alone = (probabilities(cnncli.load(path).predict(images, batch_size=size)) for size in (3, 1))
    assert np.allclose(together, alone, atol=1e-6) and np.allclose(together, expected, atol=0.02)
    assert all(numpy_helper.to_array(t).size < 200 for t in onnx.load(path).graph.initializer if t.data_type == 1)


@pytest.mark.parametrize("form", [[], ["--int8"]])
def test_an_export_answers_by_its_rules_until_its_caller_gives_others(run, form):
    cnn("export", "--model", run, "--out", "strict.onnx", "--min-confidence", 1, "--always-answer", *form)
    model, stranger = cnncli.load("strict.onnx"), np.eye(16, dtype=np.uint8) * 255
    assert model.predict(picture(1, 0))[0].label is None
    assert cnn_json("evaluate", folders("new", count=2), "--model", "strict.onnx")["accuracy"] == 0
    assert model.predict(picture(1, 0), min_confidence=0)[0].label == "dog"
    assert model.predict(stranger, min_confidence=0)[0].label
    assert model.predict(stranger, always_answer=False)[0].unfamiliar
    path = cnn_json("export", "--model", run, "--out", "foxes.onnx", "--threshold", "fox=0.000001", *form)["path"]
    assert cnncli.load(path).predict(picture(0, 0))[0].label == "fox"


def test_rules_are_checked_and_stay_out_of_the_runs_own_file(run):
    before = run.onnx_file.read_bytes()
    assert "holds no rules" in cnn("export", "--model", run, "--min-confidence", 0.9, status=2).stderr
    assert "emu" in cnn("export", "--model", run, "--out", "a.onnx", "--threshold", "emu=0.5", status=2).stderr
    assert run.onnx_file.read_bytes() == before and not Path("a.onnx").exists()
