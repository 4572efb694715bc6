"""Settling what a config leaves open. The run saves the result, and never chooses again."""

from math import ceil

from torch import nn

from cnncli.config.schema import DEFAULT_SIZE, Config
from cnncli.layers import kinds
from cnncli.layers.options import pair
from cnncli.nn import backbones
from cnncli.runtime.pixels import Preprocessing

_LEAST_STEPS = 300
_RATES = {"adamw": 2e-3, "adam": 2e-3, "sgd": 0.05, "muon": 0.01}
_WEIGHT_DECAYS = {"adamw": 0.01, "adam": 0.0, "sgd": 5e-4, "muon": 0.01}
_FINETUNE_STEP = 0.004  # as a share of a typical weight


def with_size(config: Config) -> Config:
    default = backbones.own_size(config.backbone) if config.backbone else DEFAULT_SIZE
    return config.changed(data={"size": config.data.size or default})


def preprocessing_for(config: Config) -> Preprocessing:
    data = with_size(config).data
    resample = backbones.settings_of(config.backbone).interpolation if config.backbone else "bilinear"
    return Preprocessing(*pair(data.size or DEFAULT_SIZE), data.color, data.resize, data.background, resample)


def batch_size_for(config: Config) -> int:
    return config.train.batch_size or max(config.train.accumulate, 32 if config.backbone else 64)


def with_schedule(config: Config, model: nn.Sequential, images: int, precision: str) -> Config:
    train = config.train
    finetune = train.finetune or (None if not config.backbone else "frozen" if train.epochs == 0 else "partial")
    batch_size = batch_size_for(config)
    epochs = _epochs(config, finetune, ceil(images / batch_size)) if train.epochs is None else train.epochs
    settled: dict[str, object] = {"finetune": finetune, "epochs": epochs}
    if epochs:
        settled |= {
            "batch_size": batch_size,
            "lr": train.lr or _rate(model, train.optimizer, finetune),
            "momentum": 0.9 if train.momentum is None else train.momentum,
            "weight_decay": _WEIGHT_DECAYS[train.optimizer] if train.weight_decay is None else train.weight_decay,
            "precision": precision,
        }
    return config.changed(train=settled)


def _epochs(config: Config, finetune: str | None, steps: int) -> int:
    train = config.train
    if finetune == "frozen" and not config.augment.is_on:
        is_plain = all(isinstance(x, kinds.GlobalPool | kinds.Flatten | kinds.Output) for x in config.model[1:])
        return 0 if is_plain and not train.step_settings else 10
    if train.time:  # only a ceiling, past which more time would be wasted
        return 15 if finetune else 200
    return 3 if finetune else min(100, max(10, ceil(_LEAST_STEPS / steps)))


def _rate(model: nn.Sequential, optimizer: str, finetune: str | None) -> float:
    if finetune is None:
        return _RATES[optimizer]
    if finetune == "frozen" or optimizer == "sgd":
        return 1e-3
    # Adam moves each weight by about the rate, and backbones differ tenfold in how large their weights are.
    sizes = sorted(float(w.detach().square().mean().sqrt()) for w in model[1].parameters() if w.ndim > 1)
    return float(f"{_FINETUNE_STEP * sizes[len(sizes) // 2]:.1e}")
