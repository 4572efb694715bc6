import shutil
from contextlib import nullcontext
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import timm
import torch
import yaml
from helpers import (
    BACKBONE,
    Crash,
    at_step,
    cnn,
    cnn_json,
    crash,
    folders,
    last_weights,
    picture,
    probabilities,
    same_weights,
    written,
)
from safetensors.numpy import load_file
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression

import cnncli
from cnncli import UserError
from cnncli.config.loading import load_config
from cnncli.config.schema import Settings
from cnncli.nn import backbones, features
from cnncli.nn.export import export
from cnncli.nn.fusing import FusedBatchNorms
from cnncli.nn.losses import loss_for
from cnncli.nn.network import Network, plan_layers
from cnncli.runtime.card import Card
from cnncli.runtime.pixels import Preprocessing
from cnncli.runtime.task import SingleLabel
from cnncli.training import auto
from cnncli.training.head import Examples, fit_discriminant, fit_linear

pytestmark = pytest.mark.usefixtures("quick")


@pytest.fixture
def transfer(pets, backbone_weights):
    def values(*layers, augment=None, data=None, **train):
        data = {"path": str(pets), "size": 32, **(data or {})}
        return {"data": data, "augment": augment, "model": [{"pretrained": BACKBONE}, *layers], "train": train}

    return values


@pytest.fixture
def featured(monkeypatch):
    """How many images went through a frozen backbone, for each time that the cache lacked some."""
    counts = []

    class Counting(features.Progress):
        def __exit__(self, *_):
            if self.label == "Features" and self.done:
                counts.append(self.done)

    monkeypatch.setattr(features, "Progress", Counting)
    return counts


def changed_blocks(run, original):
    before, after = load_file(original), last_weights(run)
    return {
        name
        for name in before
        if not np.array_equal(before[name], after.get(f"model.backbone.net.{name}", before[name]))
    }


def test_no_config_prints_a_plan_trains_and_predicts_offline(backbone_weights, monkeypatch):
    result = cnn("train", folders("photos", count=40, size=(64, 48)), "--set", "data.size=64")
    assert "Plan: mobilenet" in result.stderr
    run = cnncli.Run(Path("runs/photos"))
    assert load_config(run.config_file).train.finetune == "frozen"
    assert (run.result["out_of_fold"]["images"], run.result["val"]["accuracy"]) == (80, 1)
    monkeypatch.setattr(backbones, "weights_file", None)
    paths = ["photos/cat/0.png", "photos/dog/0.png"]
    through_onnx = probabilities(cnncli.load(run).predict(paths))
    np.testing.assert_allclose(
        probabilities(cnncli.load(shutil.copy(run.model_file, "m")).predict(paths)), through_onnx, atol=1e-3
    )
    assert through_onnx.argmax(1).tolist() == [0, 1]
    assert cnncli.explain(paths[0], model=run).grid.values.shape == (2, 2)


def test_the_backbone_gets_the_preprocessing_of_its_weights(transfer, backbone_weights):
    model, images = cnncli.build(transfer(), 3).eval(), torch.rand(2, 3, 32, 32)
    offline = {"pretrained": True, "pretrained_cfg_overlay": {"file": str(backbone_weights)}}
    reference = timm.create_model(backbones.timm_name(BACKBONE), num_classes=0, **offline).eval()
    mean, std = (torch.tensor(reference.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    torch.testing.assert_close(model[:2](images), reference((images - mean) / std))
    torch.testing.assert_close(model[:2](images[:, :1]), model[:2](images[:, :1].expand(-1, 3, -1, -1)))


def test_features_are_computed_once(transfer, featured):
    first = cnncli.train(transfer(finetune="frozen"))
    featured.clear()
    assert same_weights(first, cnncli.train(transfer(finetune="frozen")))
    assert len(cnncli.train(transfer({"dense": 8}, finetune="frozen", epochs=2)).history) == 3
    assert not any(featured)


def test_frozen_partial_and_full_train_what_they_say(transfer, backbone_weights, monkeypatch):
    from cnncli.training import batches as feed

    augmented, augment = [], feed.augment
    monkeypatch.setattr(feed, "augment", lambda *arguments: augmented.append(1) or augment(*arguments))
    frozen = cnncli.train(transfer(finetune="frozen", epochs=1, augment={"flip": "both"}))
    assert augmented
    partial, full = (
        changed_blocks(cnncli.train(transfer(finetune=how, epochs=1)), backbone_weights) for how in ("partial", "full")
    )
    assert set() == changed_blocks(frozen, backbone_weights) < partial < full
    assert "conv_stem.weight" in full - partial


def test_fine_tuning_on_cached_activations_equals_running_the_whole_backbone(transfer, monkeypatch):
    from cnncli.training import transfer as stage

    cuts, find_cut, values = [], stage.find_cut, transfer(epochs=1, optimizer="sgd")
    monkeypatch.setattr(stage, "find_cut", lambda *arguments: cuts.append(find_cut(*arguments)) or cuts[-1])
    cached = last_weights(cnncli.train(values))
    assert cuts[0].module.startswith("backbone.net.blocks.")
    monkeypatch.setattr(stage, "find_cut", lambda *_: None)
    for name, weight in last_weights(cnncli.train(values)).items():
        np.testing.assert_allclose(cached[name], weight, atol=1e-3)


def test_fine_tuning_that_does_harm_is_not_kept(transfer):
    run = cnncli.train(
        transfer("global_pool", data={"color": "gray", "size": [32, 48]}, finetune="full", epochs=1, lr=0.02)
    )
    assert run.result["best_epoch"] == 0
    assert cnncli.evaluate(model=run, split="val").scores.accuracy == run.history[0]["val_accuracy"]


def test_fine_tuning_resumes_bit_for_bit(transfer, featured):
    unbroken = cnncli.train(transfer(epochs=2))
    with at_step(5, crash), pytest.raises(Crash):
        cnncli.train(transfer(epochs=2), out="broken")
    featured.clear()
    assert same_weights(unbroken, cnncli.train(resume="broken"))
    assert not any(featured)  # the cached activations still hold


def test_a_tuned_backbone_gives_no_out_of_fold_score_to_the_runs_grown_from_it(transfer, pets):
    for finetune, has_score in (("frozen", True), ("partial", False)):
        earlier = cnncli.train(transfer(finetune=finetune, epochs=1))
        grown = cnncli.train(transfer(finetune="frozen"), start_from=earlier)
        assert ("out_of_fold" in grown.result) == has_score


def test_the_head_is_scikit_learns_logistic_regression():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, 300)
    values = rng.normal(size=(300, 8)) + np.eye(3, 8)[labels]
    values = (values - values.mean(0)) / (values - values.mean(0)).std()
    inputs = torch.tensor(5 * values + 2).float()
    fit = fit_linear(Examples(inputs, labels), loss_for(SingleLabel(list("abc"))), 3, None)
    expected = LogisticRegression(C=0.1).fit(values, labels).predict_proba(values)
    np.testing.assert_allclose((inputs @ fit.weight.T + fit.bias).softmax(1), expected, atol=0.01)


def test_the_head_for_many_classes_answers_as_scikit_learns_discriminant_analysis_does():
    rng = np.random.default_rng(0)
    labels = np.arange(3000) % 6
    values = (rng.normal(size=(3000, 8)) + 2 * np.eye(6, 8)[labels]) @ rng.normal(
        size=(8, 8)
    ) + 3  # means of equal length
    train, val = (
        Examples(torch.tensor(values[rows]).float(), labels[rows]) for rows in np.split(np.arange(3000), [2500])
    )
    fit = fit_discriminant(train, loss_for(SingleLabel(list("abcdef"))), val)
    expected = LinearDiscriminantAnalysis().fit(train.features, train.targets).predict_proba(val.features)
    assert np.abs((val.features @ fit.weight.T + fit.bias).softmax(1).numpy() - expected).mean() < 0.02


def test_out_of_fold_scores_do_not_flatter_a_head_that_only_memorises():
    torch.manual_seed(0)
    examples = Examples(torch.randn(200, 500), np.arange(200) // 100)
    fit = fit_linear(examples, loss_for(SingleLabel(["a", "b"])), 2, np.arange(200) % 5)
    assert (fit.held_out_logits.argmax(1).numpy() == examples.targets).mean() < 0.62
    assert ((examples.features @ fit.weight.T + fit.bias).argmax(1).numpy() == examples.targets).mean() > 0.9


def test_weights_from_a_file_and_no_network(transfer, backbone_weights, monkeypatch):
    def offline(*_):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(UserError, match=r"(?s)not on this machine.*weights: FILE.*--scratch"):
        cnncli.train(transfer())
    local = {"model.0.pretrained.weights": str(shutil.copy(backbone_weights, "w.safetensors"))}
    assert np.array_equal(
        cnncli.build(transfer(), 2, overrides=local).backbone.net.conv_stem.weight.detach(),
        load_file(backbone_weights)["conv_stem.weight"],
    )
    with pytest.raises(UserError, match="does not hold weights for resnet18"):
        cnncli.build(transfer(), 2, overrides=local | {"model.0.pretrained.name": "resnet18"})


@pytest.mark.parametrize(
    ("name", "width"),
    [("VGG-16", 4096), ("vgg19", 4096), ("ResNet", 2048), ("resnet-18", 512), ("Inception", 2048), ("Xception", 2048),
     ("MobileNet", 1280), ("EfficientNet", 1280), ("ConvNeXt", 768), ("dinov2", 384)],
)  # fmt: skip
def test_everyday_names(name, width):
    assert cnncli.summary({"model": [{"pretrained": name}]}, 2)[0].shape == (width,)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("vgg16", (512, 7, 7)), ("dinov2", (384, 16, 16)), ("swin_tiny_patch4_window7_224", (768, 7, 7))],
)
def test_a_layer_that_takes_maps_gets_them_channels_first(name, shape):
    assert cnncli.summary({"model": [{"pretrained": name}, "flatten"]}, 2)[0].shape == shape


def test_a_misspelt_name_and_a_size_that_does_not_suit():
    assert (
        "Did you mean 'resnet18"
        in cnn("summary", written({"model": [{"pretrained": "resent18"}]}), "--classes", 2, status=2).stderr
    )
    with pytest.raises(UserError, match="multiple of 14"):
        cnncli.summary({"data": {"size": 64}, "model": [{"pretrained": "dinov2"}]}, 2)


def test_choices_follow_the_data_and_the_budget(monkeypatch):
    monkeypatch.setattr(auto, "CORES", 2)
    monkeypatch.setattr(auto, "measured_gflops", lambda: 140)
    monkeypatch.setattr(auto, "_has_bf16", lambda: True)

    def chosen(counts, side=500, grey=False, gpu=False, **train):
        found = auto.Survey(sum(counts), sum(counts), np.array(counts), False, side, side, grey, 1)
        return load_config(auto.choose(found, Settings(train=train), "cuda" if gpu else "cpu").values)

    assert chosen([100, 100]).backbone.name == "dinov2"
    assert chosen([2000, 2000], time=45).backbone.name == "mobilenet"
    assert [chosen([2000, 2000], **how).train.finetune for how in ({}, {"time": 3600}, {"gpu": True})] == [
        "frozen",
        "partial",
        "partial",
    ]
    assert [chosen([300, 300], time=time).backbone.name for time in (120, 600)] == ["dinov2", "dinov2-base"]
    assert [chosen([2000, 2000], time=time).backbone.is_pooled for time in (35, 120)] == [False, True]
    assert chosen([100, 100], side=32).data.size <= 128
    digits = chosen([180] * 10, side=8, grey=True)
    assert (digits.backbone, digits.data.size, digits.data.color) == (None, 8, "gray")
    assert [chosen(counts).train.balance for counts in ([190, 10], [100, 100])] == ["weights", "none"]
    # Without bf16 the frozen pass takes longer, and an hour leaves less than an epoch after it.
    monkeypatch.setattr(auto, "_has_bf16", lambda: False)
    assert [chosen([2000, 2000], time=time).train.finetune for time in (3600, 4200)] == ["frozen", "partial"]


@pytest.mark.parametrize("change", [{"model.0.pretrained": "mobilenet"}, {"model": [{"pretrained": "mobilenet"}]}])
def test_naming_the_backbone_changes_nothing_else_in_the_choice(change):
    folders("d", count=(40, 6), size=(64, 48))
    chosen, named = (load_config(cnncli.init("d", f"{n}.yaml", overrides=keys)) for n, keys in enumerate(({}, change)))
    assert (chosen.backbone.name, named.backbone.name) == ("dinov2", "mobilenet")
    assert (named.data, named.train) == (chosen.data, chosen.train)
    assert (named.data.val, named.train.balance, named.train.finetune) == (0.2, "weights", "frozen")


def test_init_writes_a_commented_config_that_trains_and_suits_its_schema():
    folders("my photos")
    file = Path(
        cnn_json("init", "my photos", "--scratch", "--out", "configs/c.yaml", "--set", "train.epochs=8")["config"]
    )
    assert file.read_text().startswith("# yaml-language-server: $schema=cnn.schema.json")
    jsonschema.validate(yaml.safe_load(file.read_text()), yaml.safe_load(file.with_name("cnn.schema.json").read_text()))
    assert cnncli.load(cnncli.train(file)).predict(picture(1, 77))[0].label == "dog"
    assert "exists already" in cnn("init", "my photos", "--out", file, status=2).stderr


@pytest.mark.parametrize("name", backbones.EVERYDAY_NAMES)
def test_every_named_backbone_exports(name):
    config = load_config({"data": {"size": 84}, "model": [{"pretrained": name}]})
    model = Network(plan_layers(config.model, config.input_shape, SingleLabel(list("abc"))))
    pixels = np.random.default_rng(0).integers(0, 256, (2, 84, 84, 3), np.uint8)
    assert export(model, Card(list("abc"), False, [], Preprocessing(84, 84)), pixels, {})[1] < 1e-3


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv3_large_100", "tf_efficientnet_b0", "densenet121"])
def test_folded_norms_give_the_same_outputs_and_gradients(name):
    torch.manual_seed(0)
    net, images = timm.create_model(name, num_classes=0).double(), torch.randn(4, 3, 64, 64).double()
    for norm in (module for module in net.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            tensor.data.uniform_(0.5, 1)
    folded, results = FusedBatchNorms(net, images[:1]), []
    for context in (nullcontext(), folded):
        with context:
            output = net(images)
        results.append((output, torch.autograd.grad(output.square().sum(), list(net.parameters()))))
    assert "NativeBatchNormBackward" not in str(first_norms_step(net, images, folded))
    torch.testing.assert_close(*results)


def first_norms_step(net, images, context):
    norm, caught = next(module for module in net.modules() if isinstance(module, torch.nn.BatchNorm2d)), []
    with context, norm.register_forward_hook(lambda _, inputs, output: caught.append(output.grad_fn)):
        net(images)
    return caught[0], caught[0].next_functions


def test_norms_are_not_folded_where_something_else_reads_the_maps_before_them():
    class Forked(torch.nn.Sequential):
        def forward(self, images):
            return self[1](maps := self[0](images)) + maps

    net, images = Forked(torch.nn.Conv2d(3, 4, 1, bias=False), torch.nn.BatchNorm2d(4)), torch.randn(1, 3, 8, 8)
    net[1].bias.data += 1
    with FusedBatchNorms(net, images):
        found = net(images)
    torch.testing.assert_close(found, net(images))


def test_a_budget_too_short_for_every_image_fits_the_head_on_some_of_each_class(transfer, monkeypatch):
    monkeypatch.setattr(features.Extractor, "seconds_per_image", lambda *_: 1000)
    result = cnn("train", written(transfer(data={"size": 40}, augment={"flip": "both"})), "--time", "1m")
    assert "fitting the head on 30 of 81 training images" in result.stderr
    assert "no room for training steps" in result.stderr
    assert cnncli.Run(Path("runs/config")).result["test"]["accuracy"] > 0.9


def test_only_new_images_go_through_the_backbone_and_the_head_is_as_without_the_cache(
    transfer, featured, monkeypatch, tmp_path
):
    settings = transfer(data={"path": str(folders("photos", count=20, first=700))}, finetune="frozen")
    cnncli.train(settings)
    folders("photos", count=3, first=800)
    featured.clear()
    grown = last_weights(cnncli.train(settings))
    monkeypatch.setenv("CNN_CACHE_DIR", str(tmp_path / "cold"))
    fresh = last_weights(cnncli.train(settings))
    assert featured == [6, 46]
    np.testing.assert_allclose(grown["model.output.weight"], fresh["model.output.weight"], atol=1e-3)
