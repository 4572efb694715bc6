"""Nothing is lost."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import (
    CNN,
    ROOT,
    Crash,
    at_step,
    cnn,
    config,
    crash,
    folders,
    picture,
    process,
    same_weights,
    save,
    scalars,
    written,
)
from safetensors.numpy import load_file

import cnncli
from cnncli import UserError
from cnncli.runs.folder import Run

pytestmark = pytest.mark.usefixtures("quick")

LAYERS = [{"conv": {"filters": 4, "batchnorm": True}}, {"conv": 4}, "flatten", {"dropout": 0.3}]


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw", "rmsprop", "muon"])
def test_a_run_that_was_interrupted_and_crashed_ends_bit_for_bit_the_same(pets, optimizer):
    values = config(pets, LAYERS, {"rotate": 20, "flip": "both", "cutmix": 1}, optimizer=optimizer, ema=0.9)
    unbroken = cnncli.train(values)
    with at_step(4, lambda _: signal.raise_signal(signal.SIGINT)):
        assert "cnn train --resume broken" in cnn("train", written(values), "--out", "broken", status=130).stderr
    with at_step(27 - 4, crash), pytest.raises(Crash):
        cnncli.train(resume="broken")
    assert "after step 22" in cnn("train", "config.yaml", "--resume", "broken").stderr
    assert same_weights(unbroken, "broken")
    assert [line["val_loss"] for line in Run(Path("broken")).history] == [line["val_loss"] for line in unbroken.history]
    assert scalars("broken/tensorboard/val", "loss") == scalars(unbroken.path / "tensorboard/val", "loss")


def test_long_epochs_save_on_a_timer(pets, monkeypatch):
    monkeypatch.setattr("cnncli.training.trainer.SAVE_EVERY_SECONDS", -1)
    with at_step(5, crash), pytest.raises(Crash):
        cnncli.train(config(pets), out="run")
    assert "after step 4" in cnn("train", "--resume", "run").stderr


def test_real_kills_at_random_moments():
    result = process(sys.executable, ROOT / "scripts/kill_resume.py", "--kills", 3)
    assert b"3 of 3" in result.stdout, result.stderr


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGTERM to send")
def test_sigterm_saves_and_names_the_resume_command(pets):
    with subprocess.Popen(
        [*CNN, "train", written(config(pets, epochs=9999)), "--out", "a run"], stderr=subprocess.PIPE
    ) as child:
        while not Path("a run/checkpoint.safetensors").exists() and child.poll() is None:
            time.sleep(0.05)
        with pytest.raises(UserError, match="another process"):
            cnncli.train(resume="a run")
        child.terminate()
        assert b"cnn train --resume 'a run'" in child.communicate()[1]
    assert child.returncode == 130


def test_training_goes_on_when_nobody_reads_its_notices(pets):
    with subprocess.Popen([*CNN, "train", written(config(pets)), "--out", "run"], stderr=subprocess.PIPE) as child:
        child.stderr.close()
    assert Run(Path("run")).is_finished


def test_an_extended_run_gets_a_new_decay_phase(run):
    shutil.copytree(run, "run")
    assert "finished already" in cnn("train", "--resume", "run").stderr
    extended = cnncli.train(resume="run", overrides=["train.epochs=8"])
    rates = [line["lr"] for line in extended.history]
    assert extended.history[:4] == run.history
    assert rates[4:] == pytest.approx(rates[:4])
    assert "above that" in cnn("train", "--resume", "run", "--set", "train.epochs=2", status=2).stderr
    assert extended.is_finished


def test_resuming_on_other_data_or_layers_is_refused_but_moved_data_is_fine():
    run = cnncli.train(config(folders("d"), epochs=1))
    more = {"train.epochs": 2}
    with pytest.raises(UserError, match=r"layers.*filters: 6 -> 7"):
        cnncli.train(resume=run, overrides=more | {"model.0.conv.filters": 7})
    save(picture(0, 99), "d/cat/extra.png")
    with pytest.raises(UserError, match=r"data has changed.*extra\.png"):
        cnncli.train(resume=run, overrides=more)
    assert run.is_finished
    os.remove("d/cat/extra.png")
    os.rename("d", "moved")
    assert len(cnncli.train(resume=run, overrides=more | {"data.path": "moved"}).history) == 2


def test_a_full_disk_stops_clearly_with_the_last_model_intact(pets, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    fsync = os.fsync
    with at_step(15, lambda _: monkeypatch.setattr(os, "fsync", full)):
        message = cnn("train", written(config(pets)), "--out", "run", status=1).stderr
    assert "disk is full" in message
    assert "--resume run" in message
    monkeypatch.setattr(os, "fsync", fsync)
    assert cnncli.load("run").predict(picture(1, 0))[0].label == "dog"
    assert not list(Path("run").glob("*partial"))
    assert same_weights(cnncli.train(resume="run"), cnncli.train(config(pets)))


@pytest.mark.parametrize("step", [15, 22])
def test_a_non_finite_loss_stops_clearly_with_the_last_model_intact(pets, step):
    with at_step(step, lambda optimizer: optimizer.param_groups[0]["params"][0].data.fill_(float("nan"))):
        assert "not finite" in cnn("train", written(config(pets)), "--out", "run", status=1).stderr
    assert cnncli.load("run").predict(picture(1, 0))[0].label == "dog"
    assert len(Run(Path("run")).history) == 1


def test_a_resumed_fp16_run_takes_up_its_loss_scale(pets):
    def scaler(run):
        return {name: float(value) for name, value in load_file(run.checkpoint_file).items() if "scaler." in name}

    values = config(
        pets, ["flatten"], precision="fp16", epochs=1, batch_size=1
    )  # single images overflow the first scale
    unbroken = cnncli.train(values)
    with at_step(40, lambda _: signal.raise_signal(signal.SIGINT)), pytest.raises(cnncli.Interrupted):
        cnncli.train(values, out="broken")
    assert scaler(Run(Path("broken")))["scaler.scale"] < 2**16  # it has overflowed, so a new scaler would differ
    assert scaler(cnncli.train(resume="broken")) == scaler(unbroken)
    assert same_weights(unbroken, "broken")
