import pytest
import torch
from helpers import cnn, written
from torch import nn

import cnncli
from cnncli import UserError
from cnncli.config.loading import load_config, to_yaml


def conv(filters, kernel=3, **options):
    return {"conv": {"filters": filters, "kernel": kernel, "padding": "same", **options}}


def stack(*layers):
    return {"data": {"size": 10}, "model": [*layers, "global_pool"]}


def test_branches_are_joined_in_order_and_an_empty_one_is_the_input():
    inner = {"branches": [[conv(1, 1)], []]}
    model, maps = cnncli.build(stack({"branches": [[], [conv(2)], [inner]]}), 2), torch.randn(2, 3, 10, 10)
    joined = model.branches1
    parts = maps, joined.branch2.conv1(maps).relu(), joined.branch3.branches2.branch1.conv2(maps).relu(), maps
    torch.testing.assert_close(joined(maps), torch.cat(parts, 1))


def test_a_dense_block_grows_by_its_rate_each_time():
    block = {"repeat": {"times": 3, "layers": [{"branches": [[], ["batchnorm", "activation", conv(4)]]}]}}
    assert [row.shape[0] for row in cnncli.summary(stack(block), 2)[:3]] == [7, 11, 15]


def test_an_activation_after_branches_replaces_the_last_relu_of_each():
    model = cnncli.build(stack({"branches": [[conv(2), conv(2)], [conv(2)]]}, {"activation": "elu"}), 2)
    kinds = [[type(module) for module in branch] for branch in model.branches1.values()]
    assert kinds == [[nn.Conv2d, nn.ReLU, nn.Conv2d], [nn.Conv2d]]


def test_receptive_fields_are_the_pixels_that_have_a_gradient():
    smooth = {"activation": "tanh"}
    wide = (
        [conv(2, [1, 5], **smooth)],
        [conv(2, 3, **smooth), {"pool": {"type": "avg", "stride": 1, "padding": "same"}}],
    )
    layers = conv(2, stride=2, **smooth), {"branches": [[], *wide]}, conv(2, **smooth)
    settings = stack(*layers) | {"data": {"size": 40}}
    images = torch.rand(1, 3, 40, 40, requires_grad=True)
    cnncli.build(settings, 2)[:-2](images)[0, :, 10, 10].sum().backward()
    seen, rows = images.grad[0].abs().sum(0) > 0, cnncli.summary(settings, 2)
    assert rows[2].receptive_field == (seen.any(1).sum(), seen.any(0).sum())
    assert [[row.receptive_field for row in path] for path in rows[1].paths] == [[], [(3, 11)], [(7, 7), (9, 9)]]


def test_a_residual_around_strided_branches_projects_by_their_stride():
    halving = {"branches": [[conv(2, stride=2)], [{"pool": {"size": 3, "stride": 2, "padding": 1}}]]}
    assert cnncli.build(stack({"residual": [halving]}), 2).residual1.shortcut.projection.stride == (2, 2)


@pytest.mark.parametrize(
    ("branches", "line", "words"),
    [
        (["[conv: 4]", "[]"], 3, "4x8x8, 3x10x10"),
        (["[flatten]", "[]"], 3, "Flatten all or none"),
        (["[]", "[conv: {filtres: 4}]"], 5, "'filters'"),
        (["[]", "- branches:\n            - []\n            - [dense: 4]"], 7, "needs a vector"),
        (["[]", "conv: 4"], 5, "a branch is a list"),
        (["[pool: {size: 2, padding: 2}]"], 4, "half the window"),
        (["[]", "[output]"], 5, "last layer"),
    ],
)
def test_a_mistake_in_a_branch_gets_its_line(branches, line, words):
    text = "data: {size: 10}\nmodel:\n  - branches:\n" + "".join(f"      - {branch}\n" for branch in branches)
    with pytest.raises(UserError, match=f"config.yaml:{line}:.*{words}"):
        load_config(written(text + "  - flatten\n"))


@pytest.mark.parametrize("key", ["branches.1.0.residual.0", "branches.paths.1.0.residual.layers.0"])
def test_set_reaches_into_branches_as_typed_and_as_saved(key):
    typed = stack({"branches": [[], [{"residual": [conv(2)]}]]})
    for source in (written(typed), written(to_yaml(load_config(typed)), "saved.yaml")):
        assert cnncli.summary(source, 2, overrides=[f"model.0.{key}.conv.filters=5"])[0].shape == (8, 10, 10)


def test_summary_lists_the_layers_in_branches_and_counts_them_once():
    lines = cnn("summary", written(stack({"branches": [[], [conv(2)]]})), "--classes", 2).stdout.splitlines()
    assert [line.split()[-4:] for line in lines if "conv1" in line] == [["2x10x10", "56", "3x3", "5,400"]]
    assert lines[-1].split()[:2] == ["total", "68"]
