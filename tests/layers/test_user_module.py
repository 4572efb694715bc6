import sys
from pathlib import Path

import pytest
import torch
from helpers import written
from torch import nn

import cnncli
from cnncli import UserError
from cnncli.config.loading import load_config, to_yaml

NETS = """
from torch import nn

class Widen(nn.Conv2d):
    def __init__(self, width, bias=True, mode="zeros"):
        super().__init__(3, width, 3, padding=1, bias=bias, padding_mode=mode)

def pair():
    return nn.MaxPool2d(2, return_indices=True)
"""


@pytest.fixture(autouse=True)
def nets_beside_the_config():
    Path("project").mkdir()
    Path("project/my_nets.py").write_text(NETS)
    yield
    sys.modules.pop("my_nets", None)


def config_with(*layers):
    return written("data: {size: 8}\nmodel:\n" + "".join(f"  - {layer}\n" for layer in layers), "project/config.yaml")


def stack(*layers):
    return {"data": {"size": 8}, "model": list(layers)}


def test_a_class_is_imported_from_the_configs_folder_only_once_it_is_planned():
    widen = "module: {name: 'my_nets:Widen', args: {width: 5, bias: false, mode: reflect}}"
    file = config_with(f"branches: [[], [{widen}]]", "flatten")
    config = load_config(file)
    assert load_config(written(to_yaml(config))) == config
    assert "my_nets" not in sys.modules
    row = cnncli.summary(file, 2)[0]
    assert (row.shape, row.parameters, row.multiply_adds) == ((8, 8, 8), 135, 135 * 64)
    assert cnncli.build(file, 2).branches1.branch2.module1.padding_mode == "reflect"


def test_a_module_that_scores_the_classes_is_the_whole_network():
    own, images = nn.Sequential(nn.Flatten(), nn.Linear(192, 3)), torch.rand(2, 3, 8, 8)
    model = cnncli.build(stack(own), 3)
    torch.testing.assert_close(model(images), own(model.normalize(images)))
    assert model.module1[1].weight is not own[1].weight
    assert [row.parameters for row in cnncli.summary(stack(own), 2)] == [579, 8]
    assert [row.parameters for row in cnncli.summary(stack(own, "output"), 3)] == [579, 12]


def test_lazy_layers_are_sized_and_planning_draws_no_random_numbers():
    settings, state = stack({"conv": 4}, nn.LazyConv2d(2, 3), "flatten"), torch.get_rng_state()
    assert cnncli.summary(settings, 2)[1].parameters == 74
    assert torch.equal(torch.get_rng_state(), state)
    assert cnncli.build(settings, 2).module1.weight.shape == (2, 4, 3, 3)


def test_the_written_form_of_an_object_is_never_imported():
    saved = written(to_yaml(load_config(stack(nn.Flatten()))))
    with pytest.raises(UserError, match="Give that module again"):
        cnncli.summary(saved, 2)


def test_a_final_softmax_is_refused():
    with pytest.raises(UserError, match="Remove its softmax"):
        cnncli.build(stack(nn.Sequential(nn.Flatten(), nn.Linear(192, 3), nn.Softmax(1))), 3)


@pytest.mark.parametrize(
    ("module", "words"),
    [
        ("my_nets.py:Widen", "expected file:Class"),
        ("no_such_file:Net", "No module named"),
        ("my_nets:Wider", "no attribute 'Wider'"),
        ("my_nets:Widen", "'width'"),
        ("my_nets:pair", "returns a tuple"),
        ("collections:OrderedDict", "not a torch.nn.Module"),
        ("{name: 'torch.nn:Linear', args: {in_features: 5, out_features: 2}}", "cannot take its input of 3x8x8"),
    ],
)
def test_a_mistake_in_a_module_gets_its_line(module, words):
    with pytest.raises(UserError, match=f"config.yaml:3:.*{words}"):
        cnncli.summary(config_with(f"module: {module}", "flatten"), 2)


def test_a_file_is_not_mistaken_for_a_loaded_one_of_its_name():
    Path("project/json.py").write_text(NETS)
    with pytest.raises(UserError, match="already imported another 'json'"):
        cnncli.summary(config_with("module: json:pair", "flatten"), 2)
