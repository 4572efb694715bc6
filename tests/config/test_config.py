import sys
from pathlib import Path

import jsonschema
import pytest
import yaml
from helpers import ROOT, cnn, process, written
from hypothesis import given, settings
from hypothesis import strategies as st

from cnncli import UserError
from cnncli.config.loading import load_config, to_yaml
from cnncli.config.reference import json_schema
from cnncli.config.schema import Augment, Data, Train
from cnncli.layers.base import LAYERS

FLAT = "model:\n  - flatten\n"


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        (FLAT + "train:\n  epocs: 3\n", 4, "Did you mean 'epochs'"),
        (FLAT + "epochs: 3\n", 3, "under `train:`"),
        (FLAT + "train:\n  lr: 1\n  lr: 2\n", 5, "repeated from line 4"),
        (FLAT + "train:\n  lr: -1\n", 4, "greater than 0"),
        (FLAT + "train:\n  lr: .nan\n", 4, "number"),
        (FLAT + "train:\n  optimizer: adamm\n", 4, "Did you mean 'adam'"),
        (FLAT + "train:\n  time: soon\n", 4, "90s"),
        (FLAT + "data:\n  val: 10\n", 4, "share below 1"),
        (FLAT + "train:\n\tlr: 1\n", 4, "not tabs"),
        ("model:\n  - conv: 8\n  - conv: {filtres: 8}\n  - flatten\n", 3, "'filters'"),
        ("model:\n  - conv: 0\n  - flatten\n", 2, "greater than or equal to 1"),
        ("model:\n  - conv:\n    filters: 8\n  - flatten\n", 3, "Indent it further"),
        ("data: {size: 4}\nmodel:\n  - conv: 8\n  - pool\n  - pool\n  - flatten\n", 5, "shrinks to nothing"),
        ("model:\n  - pool: 2\n  - flatten\n", 2, "pool: {size: 2}"),
        (FLAT + "  - conv: 8\n", 3, "before flatten"),
        ("model:\n  - conv: 8\n  - dense: 8\n", 3, "Add `flatten`"),
        (FLAT + "  - activation: softmax\n  - dense: 5\n", 3, "output: softmax"),
        (FLAT + "  - dense: {units: 5, activation: softmax}\n", 3, "output: softmax"),
        (FLAT + "  - output\n  - dense: 5\n", 3, "last layer"),
        ("model:\n  - residual:\n    - batchnorm\n    - dense: 4\n  - flatten\n", 4, "needs a vector"),
        ("model:\n  - residual:\n    - conv: 4\n  - flatten\n", 2, "padding: same"),
        (FLAT + 'data:\n  path: "C:\\Users"\n', 4, "single quotes"),
        (FLAT + "data:\n  [a]: 1\n", 4, "plain word"),
        (FLAT + "data:\n  <<: 1\n", 4, "only mappings"),
        ("- flatten\n", 1, "expected the sections"),
        (FLAT + "data:\n  val: 0.5\n  test: 0.5\n", 5, "nothing to train on"),
        (FLAT + "train:\n  epochs: 0\n", 4, "at least 1"),
        (FLAT + "train:\n  batch_size: 4\n  accumulate: 8\n", 5, "cannot split"),
        (FLAT + "  - relu\n", 3, "activation: relu"),
        ("model:\n  - conv: 8\n  - pretrained: resnet\n", 3, "first layer"),
        ("model:\n  - residual: [flatten]\n", 2, "cannot flatten"),
        # Settings that could only be ignored:
        ("model:\n  - conv: {padding_mode: reflect}\n  - flatten\n", 2, "no effect"),
        (FLAT + "data: {color: gray}\naugment:\n  hue: 0.1\n", 5, "no effect"),
        (FLAT + "augment:\n  fill: black\n", 4, "no effect"),
        (FLAT + "train:\n  finetune: full\n", 4, "pretrained"),
        (FLAT + "data: {val: 0}\ntrain:\n  patience: 2\n", 5, "validation"),
        ("model:\n  - pretrained: resnet\ntrain:\n  lr: 1\n  epochs: 0\n", 5, "`lr` would have no effect"),
    ],
)
def test_a_mistake_gets_its_line_and_cause(text, line, words):
    message = cnn("train", written(text), status=2).stderr
    assert f"config.yaml:{line}:" in message
    assert words in message


def test_mistakes_and_help_need_no_torch():
    program = "import sys; sys.modules['torch'] = None; from cnncli.cli import main; main()"
    wrong = process(sys.executable, "-c", program, "train", written(FLAT + "  - conv: 8\n"))
    assert (wrong.returncode, b"Traceback" in wrong.stderr) == (2, False)
    assert process(sys.executable, "-c", program, "--help").returncode == 0


def test_scalars_mean_what_people_mean():
    config = load_config(
        written(FLAT + "data: {label_column: no, size: 010, val: 1e-1}\ntrain: {lr: 1e-3, time: 1m30s}")
    )
    assert (config.train.lr, config.data.label_column, config.data.size) == (0.001, "no", 10)
    assert (config.data.val, config.train.time) == (0.1, 90)


def test_set_reaches_layers_in_any_form():
    file = written("model:\n  - conv: 8\n  - pool\n  - residual: [batchnorm, dropout]\n  - flatten\n")
    changes = ["model.0.conv.kernel=5", "model.1.pool.size=[2, 3]", "model.2.residual.layers.1.dropout=0.1"]
    model = load_config(file, changes).model
    assert (model[0].filters, model[0].kernel, model[1].size, model[2].layers[1].rate) == (8, 5, (2, 3), 0.1)
    for wrong in ("model.9.conv.filters=1", "model.0.dense.units=1", "train.epochs", "train.epochs=x", "trian.lr=1"):
        with pytest.raises(UserError, match="--set"):
            load_config(file, [wrong])


def test_paths_start_from_the_file_but_in_set_from_the_current_folder(tmp_path):
    Path("inner").mkdir()
    config = load_config(written(FLAT + "data: {path: a}", "inner/c.yaml"), ["data.test=b"])
    assert (Path(config.data.path), Path(config.data.test)) == (tmp_path / "inner/a", tmp_path / "b")


@pytest.mark.parametrize(
    "text",
    [
        "a: &a [1,1,1,1,1,1,1,1,1]\n"
        + "".join(f"{b}: &{b} [{', '.join(['*' + a] * 9)}]\n" for a, b in zip("abcdefghi", "bcdefghij", strict=True)),
        "model: &self [*self]",
        "model: " + "[" * 5000 + "]" * 5000,
        "model: [" + "{repeat: {times: 1000, layers: [" * 4 + "batchnorm" + "]}}" * 4 + "]",
        "#" * 2_000_000,
    ],
    ids=["aliases", "cycle", "nesting", "repeats", "size"],
)
def test_limits_refuse(text):
    with pytest.raises(UserError, match=r"limit|at most"):
        load_config(written(text))


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_configs_load_round_trip_and_suit_the_json_schema(path):
    config = load_config(path)
    assert load_config(written(to_yaml(config))) == config
    jsonschema.validate(yaml.safe_load(to_yaml(config)), json_schema())


@pytest.mark.parametrize(
    "wrong", [{"model": [{"conv": {"filtres": 3}}]}, {"model": ["flatten"], "train": {"epochs": -1}}]
)
def test_the_json_schema_notices_mistakes(wrong):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(wrong, json_schema())


words = st.sampled_from([*LAYERS, *(key for kind in LAYERS.values() for key in kind.model_fields), "same", "softmax"])
scalars = st.none() | st.booleans() | st.integers(-2, 70) | st.floats() | st.text(max_size=4) | words
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words | st.integers(0, 2), inner, max_size=2),
    max_leaves=8,
)
sections = {
    name: st.dictionaries(st.sampled_from(list(kind.model_fields)), values, max_size=2) | values
    for name, kind in (("data", Data), ("augment", Augment), ("train", Train))
}


@settings(max_examples=400)
@given(
    st.fixed_dictionaries({"model": st.just(["flatten"]) | st.lists(values, max_size=3) | values}, optional=sections)
)
def test_any_config_loads_or_gives_a_user_error(tmp_path_factory, config):
    for source in (
        config,
        written(yaml.safe_dump(config, sort_keys=False), tmp_path_factory.getbasetemp() / "any.yaml"),
    ):
        try:
            assert load_config(source).model
        except UserError as error:
            assert str(error)
