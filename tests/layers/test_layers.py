from typing import get_args
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode
from torchvision.ops import SqueezeExcitation

import cnncli
from cnncli import UserError
from cnncli.config.loading import load_config
from cnncli.layers.base import ActivationName
from cnncli.nn.attribution import textbook_order
from cnncli.nn.export import export
from cnncli.nn.losses import loss_for
from cnncli.nn.network import Network, plan_layers
from cnncli.runtime.card import Card
from cnncli.runtime.pixels import Preprocessing
from cnncli.runtime.task import SingleLabel


def stack(*layers, size=10, color="gray"):
    return {"data": {"size": size, "color": color}, "model": list(layers)}


def network(settings):
    config = load_config(settings)
    return Network(plan_layers(config.model, config.input_shape, SingleLabel(list("abc")))).eval()


def test_textbook_figures():
    conv = cnncli.summary(stack({"conv": 30}, "flatten"), 2)[0]
    assert (conv.shape, conv.parameters) == ((30, 8, 8), 300)
    assert cnncli.summary(stack("flatten", {"dense": 30}), 2)[1].parameters == 3030
    rows = cnncli.summary(stack({"conv": 32}, {"pool": "max"}, {"conv": 8}, "flatten", size=28), 10)
    assert [row.shape for row in rows[:2]] == [(32, 26, 26), (32, 13, 13)]
    assert [row.receptive_field for row in rows] == [(3, 3), (4, 4), (8, 8), None, None]


def test_the_built_network_computes_what_the_config_says():
    layers = {"conv": 4}, {"pool": "max"}, {"conv": {"filters": 3, "activation": "gelu"}}, {"pool": "sum"}, "flatten"
    model, images = cnncli.build(stack(*layers, size=14), 2), torch.rand(5, 1, 14, 14)
    values = functional.max_pool2d(model.conv1((images - 0.5) / 0.25).relu(), 2)
    values = functional.avg_pool2d(functional.gelu(model.conv2(values)), 2, divisor_override=1)
    assert type(model) is nn.Sequential
    torch.testing.assert_close(model(images), model.output(values.flatten(1)))


@pytest.mark.parametrize("between", [[], ["batchnorm"], ["pool"], ["batchnorm", "pool"]])
def test_an_activation_layer_replaces_the_default_relu(between):
    model = cnncli.build(stack({"conv": 4}, *between, {"activation": "tanh"}, "flatten"), 2)
    assert [type(m) for m in model if isinstance(m, nn.ReLU | nn.Tanh)] == [nn.Tanh]


def test_a_convolutions_own_norm_comes_before_its_activation():
    model = cnncli.build(stack({"conv": {"batchnorm": True}}, "flatten"), 2)
    assert [type(module) for module in model[1:4]] == [nn.Conv2d, nn.BatchNorm2d, nn.ReLU]


def test_residual_adds_its_input_and_repeat_has_weights_of_its_own():
    body = [{"conv": {"filters": 1, "padding": "same"}}]
    model = cnncli.build(stack({"repeat": {"times": 2, "layers": [{"residual": body}]}}, "flatten"), 2)
    maps = torch.randn(2, 1, 10, 10)
    torch.testing.assert_close(model.residual1(maps), maps + model.residual1.body.conv1(maps).relu())
    assert not torch.equal(model.residual1.body.conv1.weight, model.residual2.body.conv2.weight)


def test_a_resnet_block_has_its_last_activation_after_the_sum():
    same = {"conv": {"filters": 1, "padding": "same"}}
    block = {"residual": [same, "batchnorm", "activation", same, "batchnorm"]}
    model = cnncli.build(stack(block, "activation", "global_pool", "flatten"), 2)
    assert [type(m) for m in model.residual1.body] == [nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.Conv2d, nn.BatchNorm2d]


def test_one_logistic_unit_has_binary_cross_entropy():
    model, labels = cnncli.build(stack("flatten", {"output": "sigmoid"}), 2), np.array([0, 1, 1])
    logits, loss = model(torch.rand(3, 1, 10, 10)), loss_for(SingleLabel(["no", "yes"]))
    assert logits.shape == (3, 1)
    expected = functional.binary_cross_entropy_with_logits(logits[:, 0], torch.tensor(labels).float())
    torch.testing.assert_close(loss(logits, loss.soft_targets(labels)), expected)
    torch.testing.assert_close(loss.probabilities(logits)[:, 1], logits[:, 0].sigmoid())


@pytest.mark.parametrize("ending", [[{"dense": 3}], [{"dense": 3}, {"activation": "sigmoid"}], [{"dense": 1}]])
def test_a_dense_layer_in_place_of_the_output_is_refused(ending):
    with pytest.raises(UserError, match="output: "):
        cnncli.summary(stack("flatten", *ending), 3)


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize(("kind", "reduce"), [("max", np.nanmax), ("avg", np.nanmean), ("sum", np.nansum)])
def test_padding_takes_no_part_in_a_pool(kind, reduce, size):
    pool = {"pool": {"type": kind, "size": size, "stride": 2, "padding": "same"}}
    values = -np.random.default_rng(0).random((9, 9), np.float32)  # negative, so that zeros would win a maximum
    windows = sliding_window_view(np.pad(values, ((size - 1) // 2, size // 2), constant_values=np.nan), (size, size))
    found = cnncli.build(stack(pool, "flatten", size=9), 2).pool1(torch.tensor(values)[None, None])
    np.testing.assert_allclose(found[0, 0], reduce(windows[::2, ::2], axis=(2, 3)), atol=1e-5)


def test_squeeze_excite_is_torchvisions_and_sees_the_whole_image():
    settings, maps = stack({"conv": 8}, {"squeeze_excite": 4}, "flatten"), torch.randn(2, 8, 5, 5)
    ours, theirs = cnncli.build(settings, 2).squeeze_excite1, SqueezeExcitation(8, 2)
    theirs.load_state_dict(dict(zip(theirs.state_dict(), ours.state_dict().values(), strict=True)))
    torch.testing.assert_close(ours(maps), theirs(maps))
    assert cnncli.summary(settings, 2)[1].receptive_field is None


def test_layernorm_standardises_the_channels_at_each_position():
    normed = cnncli.build(stack({"conv": 8}, "layernorm", "flatten"), 2).layernorm1(3 * torch.randn(2, 8, 5, 5) + 1)
    torch.testing.assert_close(
        torch.std_mean(normed, 1, correction=0), (torch.ones(2, 5, 5), torch.zeros(2, 5, 5)), atol=1e-4, rtol=0
    )
    with pytest.raises(UserError, match="single channel"):
        cnncli.summary(stack("layernorm", "flatten"), 2)


def test_a_huge_number_of_classes_is_refused():
    with pytest.raises(UserError, match="past the limit"):
        cnncli.summary(stack("flatten"), 1_000_001)


def test_a_summary_is_a_table_in_a_notebook():
    page = ElementTree.fromstring(cnncli.summary(stack({"conv": 30}, "flatten"), 2)._repr_html_())
    assert [[cell.text for cell in row][:3] for row in page][:2] == [
        ["layer", "output", "parameters"],
        ["conv1", "30x8x8", "300"],
    ]


def test_summary_allocates_no_weights():
    assert cnncli.summary(stack("flatten", {"dense": 1_000_000}, size=4096), 2)[1].parameters > 10**13


sizes = st.integers(1, 4) | st.lists(st.integers(1, 3), min_size=2, max_size=2)
activations = st.sampled_from(get_args(ActivationName))
shared = {"kernel": sizes, "stride": st.integers(1, 2), "dilation": st.integers(1, 2), "batchnorm": st.booleans()}
modes = st.sampled_from(["zeros", "reflect", "replicate", "circular"])
padded = {"padding": st.just("same") | st.integers(1, 2), "padding_mode": modes}
conv = {"filters": st.sampled_from([2, 4, 6]), "groups": st.sampled_from([1, 1, 1, 2]), "activation": activations}
plain_layers = st.one_of(
    st.fixed_dictionaries({"conv": st.fixed_dictionaries(padded, optional=shared | conv)}),
    st.fixed_dictionaries({"conv": st.fixed_dictionaries({}, optional=shared | conv)}),
    st.fixed_dictionaries({"depthwise": st.fixed_dictionaries(padded, optional=shared | {"multiplier": st.just(2)})}),
    st.fixed_dictionaries(
        {
            "pool": st.fixed_dictionaries(
                {"type": st.sampled_from(["max", "avg", "sum"])},
                optional={"size": sizes, "stride": sizes, "padding": st.sampled_from(["same", 1])},
            )
        }
    ),
    st.fixed_dictionaries({"activation": activations}),
    st.sampled_from(["batchnorm", "layernorm", {"squeeze_excite": 2}, {"dropout": 0.1}]),
)
# Layers that keep the size, so that branches of them can be joined.
same = {"padding": st.just("same")}
unstrided = st.one_of(
    st.fixed_dictionaries(
        {"conv": st.fixed_dictionaries(same, optional={"kernel": sizes, "filters": conv["filters"]})}
    ),
    st.fixed_dictionaries({"pool": st.fixed_dictionaries(same | {"stride": st.just(1), "size": sizes})}),
)


def branches_of(layers):
    return st.fixed_dictionaries({"branches": st.lists(st.lists(layers, max_size=2), min_size=1, max_size=3)})


layers = st.recursive(
    plain_layers | branches_of(unstrided | branches_of(unstrided)),
    lambda inner: (
        branches_of(inner)
        | st.lists(inner, min_size=1, max_size=2).flatmap(
            lambda body: st.sampled_from([{"residual": body}, {"repeat": {"times": 2, "layers": body}}])
        )
    ),
    max_leaves=3,
)
endings = st.sampled_from(
    [
        ["flatten"],
        [{"global_pool": "max"}, {"residual": [{"dense": 5}]}, "batchnorm"],
        [{"branches": [["global_pool"], ["flatten", {"dense": 4}]]}, "layernorm"],
    ]
)


@settings(max_examples=150)
@given(st.lists(layers, max_size=4), endings, st.integers(9, 24), st.integers(9, 24), st.sampled_from(["rgb", "gray"]))
def test_any_valid_stack_has_the_shapes_and_costs_inferred(body, ending, height, width, color):
    try:
        config = load_config(stack(*body, *ending, size=[height, width], color=color))
    except UserError:
        assume(False)
    model = network(config)
    plans, values = model.layers, torch.rand(1, *config.input_shape)
    with FlopCounterMode(display=False) as counter:
        logits = model(values)
    assert counter.get_total_flops() == 2 * sum(plan.multiply_adds for plan in plans)
    assert sum(p.numel() for p in model.parameters()) == sum(plan.parameters for plan in plans)
    values, shapes = model.normalize(values), {}
    for plan, _, module in textbook_order(model):
        values = module(values)
        shapes[plan.name] = values.shape[1:]
    assert all(plan.out_shape == shapes.get(plan.name, plan.in_shape) for plan in plans)
    torch.testing.assert_close(values, logits)


def test_every_layer_type_exports():
    pads = [
        {"conv": {"filters": 4, "kernel": kernel, "padding": "same", "padding_mode": mode, "activation": activation}}
        for mode, activation in zip(
            ("zeros", "reflect", "replicate", "circular"), ("gelu", "silu", "tanh", "leaky_relu"), strict=True
        )
        for kernel in (2, 3)
    ]
    pools = [{"pool": {"type": kind, "stride": 1}} for kind in ("max", "avg", "sum")]
    block = {"residual": [{"depthwise": {"padding": "same", "stride": 2, "multiplier": 2, "batchnorm": True}}]}
    padded = [
        [{"pool": {"type": kind, "size": size, "stride": 1, "padding": "same"}}]
        for kind in ("max", "avg", "sum")
        for size in (2, 3)
    ]
    gated = [[{"activation": name}, "squeeze_excite", "layernorm"] for name in ("elu", "relu6", "hardswish")]
    middle = [
        *pads,
        *pools,
        {"branches": [[], *padded, *gated]},
        block,
        {"repeat": {"times": 2, "layers": ["batchnorm", {"activation": "sigmoid"}]}},
    ]
    pixels = np.random.default_rng(0).integers(0, 256, (3, 12, 15, 3), np.uint8)
    for ending in ("flatten", *({"global_pool": kind} for kind in ("max", "avg", "sum"))):
        model = network(stack(*middle, ending, {"dense": 7}, "dropout", size=[12, 15], color="rgb"))
        card = Card(list("abc"), False, [], Preprocessing(12, 15), temperature=0.5)
        assert export(model, card, pixels, {})[1] < 1e-5
