"""Choosing the small network that learns from a teacher, and its schedule."""

from typing import Any

import numpy as np

from cnncli.config.schema import Settings
from cnncli.support.text import counted, duration
from cnncli.training import auto
from cnncli.training.auto import Choice, Survey

# Under the Apache 2.0 licence, and made of convolutions and ReLUs alone, which 8 bits suit.
STUDENT = "mobilenetv4_conv_small.e2400_r224_in1k"

_SIZES = (224, 192, 160, 128)
_SMALLEST_SIZE = 96  # the network halves an image five times
_COST = 1.1  # of training on one image of 224 px: seconds, times the machine's GFLOP/s
_PATIENCE, _FIXED_SECONDS = 240.0, 20.0
_FEWEST_EPOCHS, _ENOUGH_EPOCHS, _MOST_EPOCHS, _MOST_TIMED_EPOCHS = 3, 12, 20, 100
_LEARNING_RATE = 3e-4


def choose_student(found: Survey, unlabelled: int, given: Settings, device: str, backbone: str | None) -> Choice:
    """A config's sections for a student.

    Args:
        found: What the labelled images are like.
        unlabelled: How many others there are to train on.
        given: What the user has set already.
        device: As the user named it.
        backbone: The one that they named, if any.
    """
    train, images, has_gpu = given.train, found.training + unlabelled, auto.uses_gpu(device)
    # Without a budget the choice goes by a nominal speed, so that the same command makes the same model.
    speed = auto.measured_gflops() if train.time and not has_gpu else auto.nominal_gflops(has_gpu)

    def epoch_seconds(side: float) -> float:
        return _COST * (side / 224) ** 2 * images / speed

    seconds = train.time - _FIXED_SECONDS if train.time else _PATIENCE
    useful = [size for size in _SIZES if size <= 2 * max(found.height, found.width)] or [_SMALLEST_SIZE]
    size = next((size for size in useful if _ENOUGH_EPOCHS * epoch_seconds(size) <= seconds), useful[-1])
    epochs = int(np.clip(seconds / epoch_seconds(size), _FEWEST_EPOCHS, _MOST_EPOCHS))
    steps: dict[str, Any] = {"finetune": "full", "epochs": _MOST_TIMED_EPOCHS if train.time else epochs}
    if found.is_imbalanced:
        steps["balance"] = "weights"
    # No flips: only the user knows whether a mirrored image keeps its class.
    values: dict[str, Any] = {"augment": {"zoom": 0.25, "shift": 0.1, "fill": "reflect"}, "train": steps}
    if backbone:
        plan = f"{backbone} learns from the teacher"
        return Choice(values | {"model": [{"pretrained": backbone}]}, f"Found {found}.\nPlan: {plan}.")
    # On a CPU its thin convolutions are slower in bf16.
    steps |= {"lr": _LEARNING_RATE} | ({} if has_gpu else {"precision": "fp32"})
    # Pooling its maps leaves out its last layer, which holds half of its weights.
    values |= {"data": {"size": size}, "model": [{"pretrained": STUDENT}, "global_pool"]}
    epochs, size = train.epochs or epochs, given.data.size or size  # type: ignore[assignment]
    estimate = duration(train.time or _FIXED_SECONDS + epochs * epoch_seconds(float(np.mean(size))))
    plan = f"MobileNetV4-small at {size} px learns from the teacher" + (
        "" if train.time else f" for {counted(epochs, 'epoch')}"
    )
    return Choice(values, f"Found {found}.\nPlan: {plan}; about {estimate}.")
