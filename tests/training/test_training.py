import csv
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    after_each_update,
    cnn,
    cnn_json,
    config,
    folders,
    last_weights,
    learning_rates,
    picture,
    same_weights,
    save,
    scalars,
    written,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.optim import lr_scheduler

import cnncli
from cnncli import UserError
from cnncli.nn import device
from cnncli.training.muon import Muon

pytestmark = pytest.mark.usefixtures("quick")


def assert_close_weights(one, other):
    for name, value in last_weights(one).items():
        np.testing.assert_allclose(value, last_weights(other)[name], atol=2e-5)


def test_the_digits_config_reaches_98_percent_on_held_out_images():
    assert cnncli.train(ROOT / "configs/digits.yaml").result["test"]["accuracy"] >= 0.98


def test_a_runs_folder(run):
    assert {"epoch", "train_loss", "val_loss", "val_accuracy", "seconds"} <= run.history[0].keys()
    with run.split_file.open() as file:
        rows = list(csv.DictReader(file))
    assert [sum(row["split"] == name for row in rows) for name in ("train", "val", "test")] == [81, 9, 18]
    assert same_weights(run, cnncli.train(run.config_file))
    for split in ("train", "val"):  # one tag in two folders makes one chart
        for measure in ("loss", "accuracy"):
            expected = [(line["epoch"], line[f"{split}_{measure}"]) for line in run.history]
            np.testing.assert_allclose(scalars(run.path / "tensorboard" / split, measure), expected, rtol=1e-6)
    train, val = (EventAccumulator(str(run.path / "tensorboard" / split)).Reload().Tags() for split in ("train", "val"))
    assert {"learning_rate", "images_per_second"} <= set(train["scalars"])
    assert (train["images"], val["images"], train["tensors"]) == (
        ["training_images"],
        ["confusion/test"],
        ["config/text_summary"],
    )


def test_a_run_never_takes_an_existing_folder(pets):
    first, second = (cnncli.train(config(pets, epochs=1)) for _ in range(2))
    assert first != second
    with pytest.raises(UserError, match="exists already"):
        cnncli.train(config(pets), out=first)


def test_the_test_split_chooses_nothing(pets):
    shutil.copytree(pets, "swapped")
    for old, new in (("cat", "x"), ("dog", "cat"), ("x", "dog")):
        Path("swapped/test", old).rename(Path("swapped/test", new))
    right, swapped = (cnncli.train(config(path)) for path in (pets, "swapped"))
    assert cnncli.load(right).predict(picture(0, 0)) == cnncli.load(swapped).predict(picture(0, 0))
    assert (right.result["test"]["accuracy"], swapped.result["test"]["accuracy"]) == pytest.approx((1, 1 / 3))


def test_the_loop_equals_a_plain_pytorch_loop():
    settings = {"optimizer": "sgd", "schedule": "constant", "warmup": 0, "weight_decay": 0, "batch_size": 99}
    values = config(folders("d"), data={"val": 0, "size": 16}, clip=0.5, label_smoothing=0.1, **settings)
    trained = cnncli.load(cnncli.train(values)).network
    torch.manual_seed(0)
    model = cnncli.build(values)
    images = (
        torch.tensor(np.array([picture(kind, seed) for kind in range(2) for seed in range(12)])).permute(0, 3, 1, 2)
        / 255
    )
    model.normalize.std[:, 0, 0], model.normalize.mean[:, 0, 0] = torch.std_mean(images, (0, 2, 3), correction=0)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, nesterov=True)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), torch.arange(24) // 12, label_smoothing=0.1).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    torch.testing.assert_close(trained.state_dict(), model.state_dict())


def test_muon_matches_torchs_and_takes_filters():
    torch.manual_seed(0)
    start = torch.randn(8, 3, 3, 3)
    ours, theirs = (
        torch.nn.Parameter(start.clone(memory_format=torch.channels_last)),
        torch.nn.Parameter(start.flatten(1).clone()),
    )
    optimizers = (
        Muon([{"params": [ours], "lr": 0.1, "weight_decay": 0.1}], 0.9, torch.float32),
        torch.optim.Muon([theirs], 0.1, 0.1, 0.9, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(3):
        ours.grad = torch.randn_like(ours)
        theirs.grad = ours.grad.flatten(1).clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours.flatten(1), theirs, atol=5e-3, rtol=0)  # torch's works in bf16


@pytest.mark.parametrize(
    "setting",
    [
        {"weight_decay": 1},
        {"momentum": 0.5},
        {"schedule": "cosine"},
        {"warmup": 0.5},
        {"seed": 1},
        {"precision": "bf16"},
        {"optimizer": "muon"},
        {"optimizer": "rmsprop"},
        {"loss": "focal"},
        {"balance": "sample"},
        {"ema": 0.9},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_each_setting_has_an_effect_and_still_learns(run, setting):
    other = cnncli.train(run.config_file, overrides={f"train.{key}": value for key, value in setting.items()})
    assert not same_weights(run, other)
    assert other.result["test"]["accuracy"] == 1


def test_the_saved_model_is_the_average():
    from safetensors.numpy import load_file

    run = cnncli.train(config(folders("d"), data={"val": 0}, ema=0.9))
    saved, last = load_file(run.model_file)["output.weight"], last_weights(run)
    assert np.array_equal(saved, last["average.output.weight"])
    assert 0 < np.abs(saved - last["model.output.weight"]).max() < 0.02


def test_accumulation_and_running_out_of_memory_keep_the_step(pets, monkeypatch):
    values = config(pets, optimizer="sgd", batch_size=16)
    whole = cnncli.train(values)
    assert_close_weights(whole, cnncli.train(values, overrides=["train.accumulate=3"]))
    forward, most = torch.nn.Conv2d.forward, [4]

    def cramped(self, inputs):
        if torch.is_grad_enabled() and len(inputs) > most[0]:
            raise torch.OutOfMemoryError
        return forward(self, inputs)

    monkeypatch.setattr(torch.nn.Conv2d, "forward", cramped)
    assert_close_weights(whole, cnncli.train(values))
    most[0] = 0
    with pytest.raises(cnncli.CnnError, match=r"out of memory.*data\.size"):
        cnncli.train(values)


@pytest.mark.parametrize("schedule", ["linear", "cosine", "constant"])
def test_the_rate_warms_up_and_decays_as_torchs_schedulers_do(schedule):
    rates = learning_rates(config(folders("d", count=10), data={"val": 0}, batch_size=2, epochs=10, schedule=schedule))
    # Ours are taken at the middle of each step, so torch's run over twice as many and every other one counts.
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.01)
    decays = {
        "linear": lambda: lr_scheduler.LinearLR(optimizer, 1, 0, 180),
        "cosine": lambda: lr_scheduler.CosineAnnealingLR(optimizer, 180),
        "constant": lambda: lr_scheduler.ConstantLR(optimizer, 1),
    }
    phases = [lr_scheduler.LinearLR(optimizer, 1e-12, 1, 20), decays[schedule]()]
    reference, expected = lr_scheduler.SequentialLR(optimizer, phases, [20]), []
    for _ in range(200):
        expected += reference.get_last_lr()
        optimizer.step(), reference.step()
    np.testing.assert_allclose(rates, expected[1::2], rtol=1e-3)


def test_a_time_budget_shortens_the_schedule_which_still_ends(pets, monkeypatch):
    rates = []
    # A clock on which every step takes a second, so that the machine's speed plays no part.
    monkeypatch.setattr(time, "monotonic", lambda: float(len(rates)))
    with after_each_update(lambda optimizer, _: rates.append(optimizer.param_groups[0]["lr"])):
        cnncli.train(config(pets, epochs=None), time="1m")
    assert 45 <= len(rates) <= 60
    assert rates[-1] < max(rates) / 20


def test_early_stopping_keeps_the_best_epoch():
    for number in range(40):  # labels that mean nothing, so that validation gets worse
        save(picture(0, number), f"d/{number % 2}/{number}.png")
    run = cnncli.train(config("d", data={"val": 0.3}, epochs=50, patience=2, best_by="loss"))
    losses = [line["val_loss"] for line in run.history]
    assert len(losses) == run.result["best_epoch"] + 2 == np.argmin(losses) + 3 < 50
    assert cnncli.evaluate(model=run).scores.accuracy == run.history[-3]["val_accuracy"]


def test_the_rare_class_counts_in_the_best_epoch(monkeypatch):
    def scripted(self, inputs):
        """On validation, epoch 1 ignores the rare class and has the better accuracy; epoch 2 finds it, at a price."""
        if self.training or len(inputs) != 20:
            return forward(self, inputs)
        said = np.zeros(20, int)
        said[-3:] = min(1, len(calls))
        calls.append(1)
        return torch.eye(2)[said]

    calls, forward = [], torch.nn.Linear.forward
    monkeypatch.setattr(torch.nn.Linear, "forward", scripted)
    run = cnncli.train(config(folders("d", count=(190, 10)), epochs=2, batch_size=64))
    assert ([line["val_accuracy"] for line in run.history], run.result["best_epoch"]) == ([0.95, 0.9], 2)


@pytest.mark.parametrize(("balance", "expected"), [("none", 0.05), ("weights", 0.5), ("sample", 0.5)])
def test_balance_evens_the_odds_where_images_tell_nothing(balance, expected):
    for number in range(200):
        save(np.full((4, 4, 3), 99, np.uint8), f"d/{int(number >= 190)}/{number}.png")
    run = cnncli.train(config("d", ["global_pool"], data={"val": 0}, balance=balance, epochs=20, batch_size=50, lr=0.2))
    assert cnncli.load(run).predict("d/0/0.png")[0].probabilities["1"] == pytest.approx(expected, abs=0.08)


@pytest.mark.parametrize(("count", "batch_size"), [((5, 4), 8), ((2, 1), 64), ((3, 2), 2)])
def test_a_last_batch_of_one_and_tiny_data_train_under_batch_norm(count, batch_size):
    layers = ["flatten", {"dense": {"units": 4, "batchnorm": True}}]
    assert cnncli.train(config(folders("d", count=count), layers, data={"val": 0}, batch_size=batch_size)).is_finished


def test_multi_label_training_from_a_table():
    rows = ["file,labels"]
    for number in range(80):
        marks = [number & 1, number & 2]
        save(
            np.random.default_rng(number).integers(0, 99, (9, 9, 3), np.uint8)
            + np.uint8([150 * bool(m) for m in (*marks, 0)]),
            f"{number}.png",
        )
        rows.append(
            f"{number}.png,{';'.join(name for name, mark in zip(('red', 'green'), marks, strict=True) if mark)}"
        )
    cnn("train", written(config(written("\n".join(rows), "t.csv"))))
    assert cnn_json("evaluate")["map"] == 1
    assert [cnn_json("predict", f"{number}.png")["labels"] for number in (0, 1, 3)] == [[], ["red"], ["green", "red"]]
    assert cnn_json("predict", "0.png", "--threshold", "0")["labels"] == ["green", "red"]
    assert "mAP" in cnn("evaluate", "t.csv", "--report").stdout


def test_a_model_too_large_for_memory_is_refused_before_it_is_built(pets):
    with pytest.raises(UserError, match=r"memory.*dense1"):
        cnncli.train(config(pets, ["flatten", {"dense": 1_000_000}], data={"size": 1024}))


def test_an_unusable_nvidia_gpu_is_mentioned(monkeypatch, caplog):
    monkeypatch.setattr("cnncli.support.machine.nvidia_gpu", lambda: "RTX 0")
    assert device.choose_device().type != "cuda"
    assert "GPU (RTX 0), but the installed torch" in caplog.text
    with pytest.raises(UserError, match="cannot use it"):
        device.choose_device("cuda")


def test_folds_give_mean_and_spread_and_are_never_the_default_model(pets):
    found = cnn_json("train", written(config(pets)), "--folds", 3)
    assert [fold["images"] for fold in found["folds"]] == [30, 30, 30]
    assert found["accuracy"] == {"mean": 1, "std": 0}
    assert "no finished run" in cnn("evaluate", status=2).stderr


@pytest.mark.parametrize("output", ["softmax", "sigmoid"])
def test_growing_data_keeps_split_class_order_and_weights(output):
    old = cnncli.train(config(folders("old", ("dog", "fox"), 20), ["flatten", {"output": output}]))
    folders("new", ("dog", "fox", "ant") if output == "softmax" else ("dog", "fox"), 30)
    new = cnncli.train("new", start_from=old, overrides={"train.lr": 1e-9})
    before, after = (
        {row["hash"]: row["split"] for row in csv.DictReader(run.split_file.read_text().splitlines())}
        for run in (old, new)
    )
    assert before.items() < after.items()
    assert cnncli.load(new).classes[:2] == ["dog", "fox"]
    np.testing.assert_allclose(
        last_weights(new)["model.output.weight"][:2], last_weights(old)["model.output.weight"], atol=1e-6
    )
    comparison = new.result["comparison"]
    assert comparison["images"] == list(after.values()).count("val")
    assert comparison["old"] == pytest.approx(2 / 3 if output == "softmax" else 1)
