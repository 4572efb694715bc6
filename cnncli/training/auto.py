"""Choosing a config that suits the data and the machine."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from cnncli.config import defaults
from cnncli.config.schema import Data, Settings, Train
from cnncli.data.dataset import training_task
from cnncli.data.fitting import glance
from cnncli.data.manifest import Manifest, encode
from cnncli.layers.options import pair
from cnncli.runtime.parallel import CORES
from cnncli.support import machine
from cnncli.support.text import counted, duration


class BackbonePreset(NamedTuple):
    backbone: str
    size: int
    cost: float  # seconds for one image, times the machine's GFLOP/s in a matrix product


_LARGE = "dinov2-base"

# From fastest to most accurate, as docs/benchmarks.md measures them. All are under the Apache 2.0 licence.
PRESETS = (
    BackbonePreset("mobilenet", 128, 0.28),
    BackbonePreset("mobilenet", 224, 0.6),
    BackbonePreset("dinov2", 112, 3.3),
    BackbonePreset("dinov2", 168, 7.3),
    BackbonePreset("dinov2", 224, 12.8),
)
# Only a time budget chooses among these: finer steps to fill it, and a backbone that makes a model of 350 MB.
BUDGET_PRESETS = (
    *PRESETS[:2],
    *(BackbonePreset("dinov2", size, 12.8 * (size / 224) ** 2) for size in (112, 140, 168, 196, 224)),
    *(BackbonePreset(_LARGE, size, 46 * (size / 224) ** 2) for size in (112, 140, 168, 196, 224, 336)),
)

_PATIENCE = 240.0  # seconds that a run may take when no budget is given
_FIXED_SECONDS = 16.0  # imports, loading weights, fitting the head, export and report, on a usual core
_USUAL_GFLOPS_PER_CORE, _GPU_GFLOPS = 70.0, 5000.0
_MOST_ENLARGED = 3.5  # times an image's side; more pixels than that add time and no accuracy
_MOST_TO_POOL = 10_000  # images: pooled features take 55 KB for each
_POOLED_PASS = 1.2  # with the pooling and the changed copies, over a plain pass
_BLEND_COST = 0.6  # of choosing and fitting the head, for each image, in the presets' unit
_BF16_SPEED = 1.7  # of a pooled transformer's pass, where the processor computes in bf16
_LEAST_TO_FINE_TUNE = 1000  # images: with fewer, validation could not tell whether it helped


@dataclass(frozen=True)
class Survey:
    images: int
    training: int
    counts: np.ndarray  # training images for each class
    multi_label: bool
    height: int
    width: int
    is_grey: bool
    seconds_to_decode: float

    @property
    def is_imbalanced(self) -> bool:
        return not self.multi_label and self.counts.max() > 3 * self.counts.min()

    def __str__(self) -> str:
        kind = counted(len(self.counts), "label" if self.multi_label else "class")
        each = " to ".join(f"{count:,}" for count in sorted({self.counts.min(), self.counts.max()}))
        return (
            f"{self.images:,} {'grey' if self.is_grey else 'colour'} images of about {self.height}x{self.width}, "
            f"{kind} with {each} each"
        )


@dataclass(frozen=True)
class Choice:
    values: dict[str, Any]  # a config's sections, without data.path
    plan: str


def survey(manifest: Manifest, data: Data) -> Survey:
    task, samples = training_task(manifest), manifest.labelled
    training = [sample for sample in samples if sample.split == "train"]
    some = [samples[row] for row in np.random.default_rng(0).permutation(len(samples))[:64]]
    started = time.perf_counter()
    looks = glance(some, data, 64)
    seconds = (time.perf_counter() - started) / len(some) * len(samples)
    return Survey(
        images=len(samples),
        training=len(training),
        counts=task.counts(encode(training, task)),
        multi_label=manifest.multi_label,
        width=round(median(image.size[0] for image in looks)),
        height=round(median(image.size[1] for image in looks)),
        is_grey=all(np.ptp(np.asarray(image.pixels), axis=2).max() <= 2 for image in looks),
        seconds_to_decode=seconds,
    )


def choose(found: Survey, given: Settings, device: str, scratch: bool = False, backbone: str | None = None) -> Choice:
    """`given` holds what the user has set already, and `backbone` is the one that they named."""
    data, train, has_gpu = given.data, given.train, uses_gpu(device)
    on_cpu = measured_gflops()
    measured = _GPU_GFLOPS if has_gpu else on_cpu
    # Python's own speed differs less between processors than their arithmetic does.
    fixed = _FIXED_SECONDS * min(1, _USUAL_GFLOPS_PER_CORE * CORES / on_cpu) ** 0.5 + found.seconds_to_decode
    # Without a budget the choice goes by a nominal speed, so that the same command makes the same model.
    speed = measured if train.time else nominal_gflops(has_gpu)
    seconds = train.time - fixed if train.time else _PATIENCE
    side = max(found.height, found.width)
    # Backbones know photographs. Very small images, and many small grey ones, are better learned from scratch.
    is_tiny = side < 24 or (side <= 48 and found.is_grey and np.median(found.counts) >= 300)
    if scratch or (is_tiny and not train.finetune and not backbone):
        values, what, work = _stack(found, data, train, seconds * speed)
    else:
        values, what, work = _backbone(found, given, seconds * speed, backbone, has_gpu)
    if found.training < 500 and data.val is None and not found.images > found.training:
        values["data"]["val"] = 0.2
    if found.is_imbalanced:
        values["train"]["balance"] = "weights"
    estimate = min(fixed + work / measured, train.time or np.inf)
    return Choice(values, f"Found {found}.\nPlan: {what}; about {duration(estimate)}.")


def uses_gpu(device: str) -> bool:
    if device != "auto" or not machine.nvidia_gpu():
        return device.startswith("cuda")
    import torch

    return torch.cuda.is_available()


def nominal_gflops(has_gpu: bool) -> float:
    return _GPU_GFLOPS if has_gpu else _USUAL_GFLOPS_PER_CORE * min(CORES, 6)


def best_preset(
    images: int, side: int, affordable: float, size: Any = None, presets: Sequence[BackbonePreset] = PRESETS
) -> BackbonePreset:
    """The most accurate of the `presets` whose one pass over so many `images` costs no more than `affordable`.

    `side` is the images' usual longer side. With a `size`, only the backbone is left to choose.
    """
    if size:
        height, width = pair(size)
        fitting = (p for p in presets if p.size == 224 and not ("dinov2" in p.backbone and (height % 14 or width % 14)))
        presets = [BackbonePreset(p.backbone, size, p.cost * height * width / p.size**2) for p in fitting]
    else:
        largest = min(max(128, _MOST_ENLARGED * side), max(defaults.PHOTO_SIZE, side / 2))
        presets = [preset for preset in presets if preset.size <= largest]
        usual = max(preset.size for preset in presets if preset.backbone == "dinov2")
        presets = [preset for preset in presets if preset.backbone != _LARGE or preset.size >= usual]
    return next((preset for preset in reversed(presets) if preset.cost * images <= affordable), presets[0])


def backbone_layer(name: str, images: int, classes: int) -> dict[str, Any]:
    """The first layer for so many `images` and `classes`, with the backbone of this `name`."""
    choices = {"blocks": "auto", "pooling": "auto"} if _may_pool(images, classes) else {}
    return {"pretrained": {"name": name, **choices}}


def _may_pool(images: int, classes: int) -> bool:
    return images <= _MOST_TO_POOL and classes <= defaults.MOST_CLASSES_TO_SEARCH


def _frozen_pass(
    found: Survey, given: Settings, affordable: float, epochs_cost: float, may_enlarge: bool, has_gpu: bool
) -> tuple[BackbonePreset, bool]:
    """The best preset that leaves room for epochs of so many passes, and whether its features are pooled."""
    train, side, may_pool = given.train, max(found.height, found.width), _may_pool(found.images, len(found.counts))

    def best(presets: Sequence[BackbonePreset], passes: float, room: float) -> BackbonePreset:
        return best_preset(found.images, side, 0.9 * room / (passes + epochs_cost), given.data.size, presets)

    if not train.time:  # the patience is for a plain pass, so that pooling never costs the default a smaller backbone
        return best(PRESETS, 1, affordable), may_pool
    presets = [preset for preset in BUDGET_PRESETS if may_enlarge or preset.backbone != _LARGE]
    speed = _BF16_SPEED if not has_gpu and train.precision != "fp32" and _has_bf16() else 1
    in_bf16 = [p._replace(cost=p.cost / speed) if "dinov2" in p.backbone else p for p in presets]
    room = affordable - _BLEND_COST * found.images
    pooled, plain = best(in_bf16, _POOLED_PASS, room), best(presets, 1, affordable)
    # Where time is so short that pooling would leave only the smallest preset, a plain pass of a better one wins.
    fits = pooled.cost * found.images * _POOLED_PASS <= room and (pooled != presets[0] or plain == pooled)
    return (pooled, True) if may_pool and fits else (plain, False)


def _backbone(
    found: Survey, given: Settings, affordable: float, named: str | None, has_gpu: bool
) -> tuple[dict[str, Any], str, float]:
    train, is_augmented = given.train, given.augment.is_on
    # An epoch beside one frozen pass. Without augmentation or pooling, it starts from cached activations.
    runs_whole = is_augmented or _may_pool(found.images, len(found.counts))
    epoch_cost = (3.0 if train.finetune == "full" else 1.8 if runs_whole else 1.0) * found.training / found.images
    asked_epochs = (
        (train.epochs or defaults.FINETUNE_EPOCHS) if is_augmented or train.finetune in ("partial", "full") else 0
    )
    preset, is_pooled = _frozen_pass(found, given, affordable, epoch_cost * asked_epochs, not named, has_gpu)
    first_pass = _POOLED_PASS + _BLEND_COST / preset.cost if is_pooled else 1.0
    spare_epochs = (affordable / (preset.cost * found.images) - first_pass) / epoch_cost
    pays = (
        found.training >= _LEAST_TO_FINE_TUNE
        and spare_epochs >= (1 if train.time else defaults.FINETUNE_EPOCHS)
        and train.epochs != 0
    )
    finetune = train.finetune or ("partial" if pays else "frozen")
    epochs = min(defaults.finetune_epochs(given), max(1, spare_epochs) if train.time else np.inf)
    epochs = epochs if is_augmented or finetune != "frozen" else 0
    if named:  # it takes the place of the chosen one, at the same size as far as a transformer's patches allow
        patch = re.search(r"patch(\d+)", "patch14" if "dinov2" in named.lower() else named)
        size = preset.size if given.data.size or not patch else int(patch[1]) * round(preset.size / int(patch[1]))
        preset = preset._replace(backbone=named, size=size)
    layer = backbone_layer(preset.backbone, found.images, len(found.counts))
    values = {
        "data": {"size": preset.size},
        "model": [layer if is_pooled else {"pretrained": preset.backbone}],
        "train": {"finetune": finetune},
    }
    what = f"{preset.backbone} at {preset.size} px, frozen, under a new head"
    what += ", then fine-tuned" if finetune != "frozen" else ", then trained with augmentation" if epochs else ""
    return values, what, preset.cost * found.images * (first_pass + epochs * epoch_cost)


def _has_bf16() -> bool:
    import torch

    from cnncli.nn.device import choose_precision

    return choose_precision("auto", torch.device("cpu")) == "bf16"


def _stack(found: Survey, data: Data, train: Train, affordable: float) -> tuple[dict[str, Any], str, float]:
    shrink = min(1, 64 / (found.height * found.width) ** 0.5)
    size = pair(data.size or (max(1, round(found.height * shrink)), max(1, round(found.width * shrink))))
    (height, width), channels = size, 1 if found.is_grey else 3
    layers: list[Any] = []
    multiply_adds = 0
    for filters in (32, 64, 128, 256):
        for _ in range(1 if height * width > 256 else 2):
            layers.append({"conv": {"filters": filters, "padding": "same", "batchnorm": True}})
            multiply_adds, channels = multiply_adds + 9 * channels * filters * height * width, filters
        if min(height, width) < 6:
            break
        layers.append({"pool": "max"})
        height, width = height // 2, width // 2
    epoch = 10e-9 * multiply_adds * found.training  # six operations for each, at about 60% of the peak
    epochs = train.epochs or int(np.clip(affordable / epoch, 2, np.clip(30_000 // found.training, 10, 60)))
    values = {
        "data": {"size": size[0] if size[0] == size[1] else list(size), "color": "gray" if found.is_grey else "rgb"},
        "augment": {"shift": 0.06},
        "model": [*layers, "flatten", {"dropout": 0.2}],
        "train": {"optimizer": "muon", "label_smoothing": 0.1} | ({} if train.time else {"epochs": epochs}),
    }
    convolutions = counted(sum("conv" in layer for layer in layers), "convolution")
    what = f"{convolutions} from scratch at {size[0]}x{size[1]}" + ("" if train.time else f", {epochs} epochs")
    return values, what, np.inf if train.time and not train.epochs else epoch * epochs


def measured_gflops() -> float:
    matrix, times = np.ones((1024, 1024), np.float32), []
    for _ in range(5):
        started = time.perf_counter()
        matrix @ matrix
        times.append(time.perf_counter() - started)
    # Small layers keep only so many cores busy.
    return min(2 * 1024**3 / min(times) / 1e9, 800.0)
