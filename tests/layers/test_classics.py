"""The classic configs against torchvision's networks."""

import pytest
import torch
from helpers import ROOT
from torch import nn
from torchvision import models

import cnncli
from cnncli.config.loading import load_config
from cnncli.layers import build, stack
from cnncli.runtime.task import SingleLabel


def config(name):
    return ROOT / f"configs/{name}.yaml"


def parameters(name, classes=1000):
    return sum(row.parameters for row in cnncli.summary(config(name), classes))


def weightless(create, **options):
    with torch.device("meta"):
        return create(**options)


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_lenet_has_the_textbooks_parameters():
    assert parameters("lenet5", 10) == 61_706


@pytest.mark.parametrize(("name", "create"), [("alexnet", models.alexnet), ("vgg16", models.vgg16)])
def test_parameters_are_torchvisions(name, create):
    assert parameters(name) == count(weightless(create))


def test_googlenet_is_torchvisions_but_for_its_5x5_filters_and_batch_norms():
    theirs = weightless(models.googlenet, aux_logits=False, init_weights=False)
    # torchvision has 3x3 filters where the paper has 5x5, and a scale and a shift where the paper has a bias.
    narrowed = [module.conv for name, module in theirs.named_modules() if name.endswith("branch3.1")]
    missing = sum((5 * 5 - 3 * 3) * conv.in_channels * conv.out_channels for conv in narrowed)
    scales = sum(module.num_features for module in theirs.modules() if isinstance(module, nn.BatchNorm2d))
    assert parameters("googlenet") == count(theirs) + missing - scales
    block_3a = next(row for row in cnncli.summary(config("googlenet"), 1000) if row.name == "branches1")
    assert (block_3a.parameters, block_3a.shape) == (163_696, (256, 28, 28))


@pytest.mark.parametrize(("name", "create"), [("resnet18", models.resnet18), ("mobilenetv2", models.mobilenet_v2)])
def test_with_torchvisions_weights_it_gives_torchvisions_outputs(name, create):
    torch.manual_seed(0)
    theirs, ours, images = create(), cnncli.build(config(name), 1000), torch.rand(4, 3, 64, 64)
    for norm in (module for module in theirs.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.momentum = 1.0  # real statistics keep the signal alive to the end, so that a wrong layer would show
        nn.init.uniform_(norm.weight, 0.5, 3), nn.init.normal_(norm.bias)
    layers = ours[1:].eval()  # all but the normalisation of the pixels
    with torch.no_grad():
        theirs(images)
        layers.load_state_dict(dict(zip(layers.state_dict(), theirs.state_dict().values(), strict=True)))
        expected = theirs.eval()(images)
        torch.testing.assert_close(layers(images), expected, atol=1e-3, rtol=1e-3)
    assert count(ours) == count(theirs) == parameters(name)
    assert expected.std(0).mean() > 0.05


def test_he_weights_carry_the_signal_through_googlenet():
    torch.manual_seed(0)
    plans = stack.plan(load_config(config("googlenet")).model, (3, 64, 64), SingleLabel(["a", "b"]))
    network, images = build.sequential(plans).eval(), torch.randn(4, 3, 64, 64)
    faded = network(images).std(0).mean()
    build.he_init(plans, network)
    assert faded < 1e-4 and network(images).std(0).mean() > 1e-2
