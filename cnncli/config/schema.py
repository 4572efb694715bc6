"""Every setting, declared once: its type, range, default and description."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from cnncli.config.data import Data
from cnncli.config.values import Duration, Share, Strength, Text, int_or_float
from cnncli.layers import kinds, stack
from cnncli.layers.base import AnyLayer, Shape, is_torch_module
from cnncli.layers.options import ConfigError, Options, expecting, pair

SECTIONS = ("data", "augment", "model", "train", "sweep")
DEFAULT_SIZE = 64


class Augment(Options):
    """Random changes to the training images. What is not named is off, and each image gets its own draw."""

    flip: Literal["none", "horizontal", "vertical", "both"] = "none"
    """Mirror half of the images. Each image takes its flips in turn, from one epoch to the next."""
    rotate: float = Field(default=0, ge=0, le=180)
    """Degrees, either way."""
    shear: float = Field(default=0, ge=0, le=60)
    """Degrees, either way, along the width."""
    zoom: Share = 0
    """0.2 scales by 0.8 to 1.2."""
    stretch: Share = 0
    """0.1 changes the ratio of width to height by 0.9 to 1.1, and keeps the area."""
    shift: Strength = 0
    """The share of each side, either way. Without rotate, shear, zoom or stretch it moves by whole pixels."""
    fill: Literal["edge", "reflect", "black"] = "edge"
    """What appears where the picture has moved away."""
    brightness: Strength = 0
    """0.2 multiplies the values by 0.8 to 1.2."""
    contrast: Strength = 0
    """0.2 multiplies the distance from the mean grey by 0.8 to 1.2."""
    saturation: Strength = 0
    """0.2 multiplies the distance from grey by 0.8 to 1.2."""
    hue: float = Field(default=0, ge=0, le=0.5)
    """The share of the colour circle, either way."""
    blur: float = Field(default=0, ge=0, le=0.1)
    """The largest deviation of a Gaussian blur, as a share of the shorter side."""
    erase: Strength = 0
    """The chance that a rectangle of 2% to 25% of the image is greyed out."""
    mixup: float = Field(default=0, ge=0, le=10)
    """Blend pairs of images and their labels; the alpha of the Beta distribution, such as 0.2."""
    cutmix: float = Field(default=0, ge=0, le=10)
    """Paste a part of another image and mix the labels by area; alpha again, such as 1."""

    @property
    def warps(self) -> bool:
        return self.resamples or self.shift > 0

    @property
    def resamples(self) -> bool:
        return any((self.rotate, self.shear, self.zoom, self.stretch))

    @property
    def is_on(self) -> bool:
        return self != Augment()

    @model_validator(mode="after")
    def _fill_needs_a_warp(self) -> Self:
        if self.fill != "edge" and not self.warps:
            raise ConfigError("has no effect without rotate, shear, zoom, stretch or shift.", "fill")
        return self


class Train(Options):
    """How the weights are fitted."""

    epochs: Annotated[int, Field(ge=0, le=100_000)] | None = None
    """Passes over the data. By default 10, or more on small data; 3 for fine-tuning; 0 for a frozen backbone."""
    time: Duration | None = None
    """A budget for the whole run, such as 90s, 2m or 1h. The schedule shortens to fit it."""
    batch_size: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    """Images in one step, over all devices. By default 64, or 32 with a backbone."""
    accumulate: int = Field(default=1, ge=1, le=4096)
    """Take each step in this many smaller passes, to save memory."""
    optimizer: Literal["adamw", "adam", "sgd", "rmsprop", "muon"] = "adamw"
    """muon takes the hidden weight matrices and leaves the rest to adamw."""
    lr: Annotated[float, Field(gt=0)] | None = None
    """The peak learning rate. By default 0.002 (sgd 0.05, rmsprop 0.001, muon 0.01), and less for fine-tuning."""
    momentum: Share | None = None
    """0.9 by default: Nesterov's for sgd and muon; first beta of adam and adamw; rmsprop's decay."""
    weight_decay: Annotated[float, Field(ge=0, le=100)] | None = None
    """On weight matrices only. By default 0.01; 0.0005 for sgd; 0 for adam and rmsprop."""
    fixed_norm: bool = False
    """With muon, hold each hidden layer's weights at one size, in place of decaying them. It suits short runs."""
    init: Literal["random", "identity", "he"] = "random"
    """identity starts each conv outside a container by passing its input on; he suits deep stacks with no norms."""
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    """How the rate falls to zero after the warm-up."""
    warmup: Share = 0.1
    """The share of the run over which the rate rises."""
    loss: Literal["cross_entropy", "focal"] = "cross_entropy"
    """focal scales each image's loss by (1 - p)², so that those already right count less."""
    label_smoothing: Share = 0
    """The share of each target that is spread over all classes."""
    clip: Annotated[float, Field(gt=0)] | None = None
    """The largest norm of the gradient."""
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Score and keep a moving average of the weights, with this decay for each step, such as 0.99."""
    patience: Annotated[int, Field(ge=1)] | None = None
    """Stop after this many epochs without a better one."""
    best_by: Literal["balanced", "accuracy", "loss"] = "balanced"
    """What picks the best epoch. balanced is balanced accuracy, or mAP for multi-label data."""
    balance: Literal["none", "weights", "sample"] = "none"
    """Make rare classes count equally, by weighting the loss or by drawing them more often."""
    finetune: Literal["frozen", "partial", "full"] | None = None
    """How much of a backbone trains after the head is fitted. By default partial: its last quarter."""
    start_from: Text | None = None
    """An earlier run whose weights, split and class order this one starts from. `--from` sets it."""
    teacher: Text | None = None
    """A run whose answers this one learns from, and whose classes and split it keeps. `--teacher` sets it."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """auto takes 16 bits only where the hardware is faster with them."""
    compile: Literal["auto", "always", "never"] = "auto"
    """Use torch.compile. auto does so on one CUDA device, when over five minutes of steps are left to repay it."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Decides the split, the first weights, the order of images and the augmentation."""

    @property
    def step_settings(self) -> list[str]:
        """The settings given that only gradient steps use, and the fit of a frozen backbone's head does not."""
        always_used = {
            "epochs",
            "time",
            "label_smoothing",
            "balance",
            "finetune",
            "start_from",
            "compile",
            "seed",
            "precision",
        }
        return list(self.model_dump(exclude_defaults=True, exclude=always_used))


Number = Annotated[int | float, BeforeValidator(int_or_float)]


class Range(Options):
    min: Number
    max: Number
    log: bool = False

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.min >= self.max or (self.log and self.min <= 0):
            raise ConfigError("an empty range")
        return self


Choices = Annotated[list[Any], Field(min_length=1)]


class Sweep(Options):
    """What `cnn sweep` searches."""

    trials: Annotated[int, Field(ge=1, le=100_000)] | None = None
    """How many trials in all. By default 20, unless there is a time budget."""
    time: Duration | None = None
    """No trial starts after this long."""
    search: dict[
        str, Annotated[Choices | Range, expecting("a list of choices, or {min: 1e-4, max: 1e-2, log: true}")]
    ] = Field(default_factory=dict)
    """Keys as `--set` takes them, each with a list of choices or a range (of whole numbers, if both ends are)."""


class Settings(Options):
    """All of a config but its model, which is what can be known before one is chosen for the data."""

    data: Data = Data()
    augment: Augment = Augment()
    train: Train = Train()
    sweep: Sweep | None = None

    @classmethod
    def advice(cls, unknown_key: str) -> str:
        for name, section in (("data", Data), ("augment", Augment), ("train", Train)):
            if unknown_key in section.model_fields:
                return f"Indent it under `{name}:`."
        return super().advice(unknown_key)


class Config(Settings):
    model: list[AnyLayer]

    @property
    def backbone(self) -> kinds.Pretrained | None:
        return stack.backbone_of(self.model)

    @property
    def input_shape(self) -> Shape:
        return 3 if self.data.color == "rgb" else 1, *pair(self.data.size or DEFAULT_SIZE)

    def changed(self, **sections: dict[str, Any]) -> "Config":
        """A copy with some settings replaced, as in `changed(train={"epochs": 3})`."""
        copies = {name: getattr(self, name).model_copy(update=values) for name, values in sections.items()}
        return self.model_copy(update=copies)

    @field_validator("model", mode="before")
    @classmethod
    def _takes_one_module(cls, written: object) -> object:
        return [written] if is_torch_module(written) else written

    @field_validator("model")
    @classmethod
    def _needs_a_layer(cls, layers: list[AnyLayer]) -> list[AnyLayer]:
        if not layers:
            raise ConfigError("the stack needs at least one layer.")
        return layers

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        plans = stack.check(self.model, self.input_shape)
        for key in ("saturation", "hue"):
            if getattr(self.augment, key) and self.data.color == "gray":
                raise ConfigError("has no effect on grey images. Remove it, or set data.color to rgb.", "augment", key)
        train = self.train
        if self.data.unlabelled and not train.teacher:
            raise ConfigError("has no effect without a teacher. Name one in --teacher.", "data", "unlabelled")
        if train.finetune and not self.backbone:
            raise ConfigError("needs a `pretrained` first layer.", "train", "finetune")
        has_hidden_weights = any(
            isinstance(plan.layer, kinds.Weighted) and plan.parameters for plan in stack.walk(plans)
        )
        if train.fixed_norm and (train.optimizer != "muon" or self.backbone or not has_hidden_weights):
            raise ConfigError("needs `optimizer: muon`, and hidden layers without a backbone.", "train", "fixed_norm")
        if train.init == "identity" and not any(isinstance(s.layer, kinds.Conv) and s.layer.groups == 1 for s in plans):
            raise ConfigError("has no effect without an ungrouped `conv` outside any residual.", "train", "init")
        if train.epochs == 0 and not (self.backbone and train.finetune in (None, "frozen")):
            raise ConfigError("must be at least 1, unless a backbone stays frozen.", "train", "epochs")
        if train.epochs == 0 and (unused := ["augment"] if self.augment.is_on else train.step_settings):
            raise ConfigError(f"must be at least 1, or `{unused[0]}` would have no effect.", "train", "epochs")
        if self.data.val == 0 and (train.patience or train.best_by != "balanced"):
            key = "patience" if train.patience else "best_by"
            raise ConfigError("needs validation images, and data.val is 0.", "train", key)
        if train.batch_size and train.accumulate > train.batch_size:
            raise ConfigError(f"cannot split a batch of {train.batch_size} that often.", "train", "accumulate")
        return self
