"""Generated images and small configs."""

import itertools
import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import yaml
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_post_hook
from typer.testing import CliRunner

import cnncli
from cnncli.cli import app

ROOT = Path(__file__).resolve().parents[1]
CNN = [sys.executable, "-m", "cnncli"]
STACK = [{"conv": 6}, "pool", "flatten"]
BACKBONE = "mobilenet"


def picture(kind, seed, size=(16, 16)):
    """Noise, in which `kind` (0 to 2) says which colour channel is bright."""
    pixels = np.random.default_rng([kind, seed]).integers(0, 120, (size[1], size[0], 3), np.uint8)
    pixels[..., kind % 3] += 120
    return Image.fromarray(pixels)


def save(image, path, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


def folders(root, classes=("cat", "dog"), count=12, first=0, size=(16, 16)):
    for kind, name in enumerate(classes):
        for seed in range(first, first + (count[kind] if isinstance(count, tuple) else count)):
            save(picture(kind, seed, size), Path(root, name, f"{seed}.png"))
    return Path(root)


def config(path, model=STACK, augment=None, data=None, **train):
    return {
        "data": {"path": str(path), "size": 12, **(data or {})},
        "augment": augment or {},
        "model": model,
        "train": {"epochs": 3, "batch_size": 8, "lr": 0.01, "precision": "fp32", **train},
    }


def written(values, name="config.yaml"):
    Path(name).write_text(values if isinstance(values, str) else yaml.safe_dump(values), encoding="utf-8")
    return name


def cnn(*words, status=0):
    """Run the command in this process."""
    result = CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def cnn_json(*words, status=0):
    return json.loads(cnn(*words, "--format", "json", status=status).stdout)


def process(*command, **options):
    return subprocess.run([str(word) for word in command], capture_output=True, timeout=300, **options)


def probabilities(answers):
    return np.array([list(answer.probabilities.values()) for answer in answers])


def last_weights(run):
    from safetensors.numpy import load_file

    return {
        k: v for k, v in load_file(Path(run, "checkpoint.safetensors")).items() if k.startswith(("model", "average"))
    }


def same_weights(one, other):
    one, other = last_weights(one), last_weights(other)
    return one.keys() == other.keys() and all(np.array_equal(one[name], other[name]) for name in one)


def scalars(folder, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [(event.step, event.value) for event in EventAccumulator(str(folder)).Reload().Scalars(tag)]


class Crash(BaseException):
    pass


@contextmanager
def after_each_update(act):
    """Call `act(optimizer, number)` after each update of the weights, counted from 1."""
    numbers = itertools.count(1)

    def hook(optimizer, *_):
        if isinstance(optimizer, torch.optim.SGD | torch.optim.Adam | torch.optim.RMSprop):
            act(optimizer, next(numbers))

    with register_optimizer_step_post_hook(hook):
        yield


def at_step(wanted, act):
    return after_each_update(lambda optimizer, number: number == wanted and act(optimizer))


def crash(_):
    raise Crash


def learning_rates(*source, **options):
    """Those of each step of a run."""
    rates = []
    with after_each_update(lambda optimizer, _: rates.append(optimizer.param_groups[0]["lr"])):
        cnncli.train(*source, **options)
    return rates


def tree():
    """Every file and folder here, with each file's content."""
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*") if path.name != ".lock"}
