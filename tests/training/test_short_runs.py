"""The options that make a short run accurate, and the paths that only a GPU takes by default."""

import numpy as np
import pytest
import torch
from helpers import config, folders, last_weights, same_weights
from safetensors.torch import load_file
from torch import nn

import cnncli
from cnncli import UserError
from cnncli.config.loading import load_config
from cnncli.layers.modules import Whitening
from cnncli.nn import device
from cnncli.nn.network import Network
from cnncli.training import batches
from cnncli.training.schedule import Clock

pytestmark = pytest.mark.usefixtures("quick")

WHITENED = [{"whiten": {"kernel": 2, "activation": "gelu"}}, {"conv": 30}, "pool", "batchnorm", "flatten"]


@pytest.mark.parametrize("options", [{}, {"dilation": 2, "stride": 2}, {"kernel_size": (1, 3)}])
def test_whitening_makes_smooth_images_uncorrelated_and_keeps_both_signs(options):
    noise = torch.randn(400, 3, 20, 20, generator=torch.Generator().manual_seed(0))
    images = nn.functional.avg_pool2d(noise + noise[:, :1], 3, 1) * 3
    size = options.pop("kernel_size", (2, 2))
    half = 3 * size[0] * size[1]
    whitening = Whitening(3, 2 * half, size, **options)
    whitening.fit(images)
    maps = whitening(images).transpose(0, 1).flatten(1)
    np.testing.assert_allclose(np.cov(maps[:half]), np.eye(half), atol=0.05)
    torch.testing.assert_close(maps[half:], -maps[:half])


def test_whitening_is_fitted_once_stored_and_exported(pets):
    short, long = (cnncli.train(config(pets, WHITENED, epochs=n, optimizer="muon")) for n in (1, 3))
    filters = [load_file(run.model_file)["whiten1.weight"] for run in (short, long)]
    assert torch.equal(*filters) and torch.equal(filters[0][12:], -filters[0][:12])
    assert long.onnx_file.exists() and long.result["test"]["accuracy"] == 1
    assert cnncli.summary(long.config_file)[0].parameters == 0


def test_identity_start_passes_the_input_on(pets):
    run = cnncli.train(config(pets, WHITENED, epochs=1, lr=1e-9, init="identity"))
    maps = torch.randn(1, 24, 5, 5)
    out = torch.conv2d(maps, torch.from_numpy(last_weights(run)["model.conv1.weight"]), padding=1)
    torch.testing.assert_close(out[:, :24], maps)
    assert out[:, 24:].std() > 0.1


def test_a_fixed_norm_holds_filters_at_unit_length(pets):
    run = cnncli.train(config(pets, WHITENED, optimizer="muon", fixed_norm=True))
    assert (last_weights(run)["model.conv1.weight"] ** 2).sum() / 30 == pytest.approx(1, abs=0.01)
    assert run.result["test"]["accuracy"] == 1


@pytest.mark.parametrize(
    ("model", "train", "message"),
    [
        (["pool", "whiten", "flatten"], {}, "must be the first layer"),
        ([{"repeat": {"times": 2, "layers": ["whiten"]}}, "flatten"], {}, "must be the first layer"),
        (["flatten"], {"init": "identity"}, "no effect"),
        (
            [{"repeat": {"times": 2, "layers": [{"residual": ["batchnorm"]}]}}, "flatten"],
            {"init": "identity"},
            "no effect",
        ),
        (["conv", "flatten"], {"fixed_norm": True}, "needs `optimizer: muon`"),
        (["flatten"], {"fixed_norm": True, "optimizer": "muon"}, "hidden layers"),
    ],
)
def test_options_that_cannot_apply_are_refused(model, train, message):
    with pytest.raises(UserError, match=message):
        cnncli.summary(config("none", model, **train), 2)


def test_options_of_a_stack_apply_to_the_one_that_is_chosen(pets):
    chosen = cnncli.init(pets, scratch=True, overrides={"train.init": "identity", "train.fixed_norm": True})
    assert load_config(chosen).train.fixed_norm


def test_the_clock_counts_the_steps_that_wait_for_a_gpu_but_not_one_long_pause():
    clock = Clock(0, 100)
    clock.steps.extend([0.01] * 9 + [60] + ([0.01] * 9 + [0.91]) * 3)
    assert clock.usual_step == pytest.approx(0.1)


@pytest.mark.parametrize(("flip", "views"), [("horizontal", 2), ("vertical", 2), ("both", 4)])
def test_each_image_shows_every_flip_before_any_comes_again(flip, views):
    seen = []

    def note(module, inputs):
        if isinstance(module, Network) and module.training:
            seen.extend(inputs[0])

    with nn.modules.module.register_module_forward_pre_hook(note):
        cnncli.train(config(folders("d"), augment={"flip": flip}, data={"val": 0}, epochs=views))
    assert len({image.numpy().tobytes() for image in seen}) == len(seen) == 24 * views


def test_images_kept_on_the_device_train_as_those_read_from_disk(pets, run, monkeypatch):
    monkeypatch.setattr(batches, "DEVICES_WITH_OWN_MEMORY", ("cpu",))
    monkeypatch.setattr(batches, "map_ahead", None)  # so that reading from disk would fail
    assert same_weights(run, cnncli.train(run.config_file))


def test_images_that_would_crowd_the_device_stay_on_disk(monkeypatch):
    monkeypatch.setattr(device, "free_memory", lambda _: 1000)
    assert device.resident_copy(np.zeros((300, 1), np.uint8), torch.device("cpu")) is None


@pytest.mark.parametrize("works", [True, False])
def test_compiling_keeps_the_result_whether_or_not_it_works(run, monkeypatch, capsys, works):
    graphs, compile_with = [], torch.compile

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward if works else 1 / 0

    monkeypatch.setattr(torch, "compile", lambda network, **options: compile_with(network, backend=backend, **options))
    assert same_weights(run, cnncli.train(run.config_file, overrides={"train.compile": "always"}))
    assert graphs and ("Compiling failed" in capsys.readouterr().err) != works
