"""Settling all that a config leaves open. The run saves the result, and never chooses again."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from cnncli.config import defaults
from cnncli.config.schema import DEFAULT_SIZE, Config
from cnncli.data.dataset import Dataset
from cnncli.layers.pretrained import Pretrained
from cnncli.nn import backbones
from cnncli.nn.device import choose_precision
from cnncli.nn.losses import Loss, loss_for
from cnncli.nn.network import Network
from cnncli.runtime.card import Card
from cnncli.runtime.pixels import Preprocessing
from cnncli.training.distributed import ProcessGroup

_FINETUNE_STEP = 0.004  # how far one step moves a backbone's weight, as a share of a typical weight


class Inputs(Enum):
    """What the gradient steps start from. Without augmentation, frozen layers need run only once for each image."""

    PIXELS = auto()
    FEATURES = auto()  # of a frozen backbone: only the head trains
    ACTIVATIONS = auto()  # from inside a backbone, where partial fine-tuning begins


@dataclass(frozen=True)
class RunPlan:
    """A run's settings, with every default and `auto` settled."""

    config: Config  # as the run saves it; of its `train` section, read only what has no field here
    card: Card
    loss: Loss
    inputs: Inputs
    finetune: str
    epochs: int
    batch_size: int
    lr: float
    momentum: float
    weight_decay: float
    precision: str


def with_size(config: Config) -> Config:
    """The config with `data.size` set: by default to the backbone's own."""
    default = backbones.own_size(config.backbone) if config.backbone else DEFAULT_SIZE
    return config.changed(data={"size": config.data.size or default})


def preprocessing_for(config: Config, earlier: Preprocessing | None = None) -> Preprocessing:
    data = with_size(config).data
    resample = backbones.settings_of(config.backbone).interpolation if config.backbone else "bilinear"
    return data.preprocessing(data.size or DEFAULT_SIZE, resample, earlier)


def plan_run(config: Config, network: Network, dataset: Dataset, group: ProcessGroup) -> RunPlan:
    train, rows = config.train, dataset.rows["train"]
    finetune, epochs = defaults.finetune(config), defaults.epochs(config, len(rows))
    step_settings = {
        "batch_size": defaults.batch_size(config),
        "lr": train.lr or _learning_rate(network, train.optimizer, finetune),
        "momentum": defaults.MOMENTUM if train.momentum is None else train.momentum,
        "weight_decay": defaults.WEIGHT_DECAYS[train.optimizer] if train.weight_decay is None else train.weight_decay,
        "precision": choose_precision(train.precision, group.device) if epochs else "fp32",
    }
    # A run without gradient steps leaves their settings open, for an extension to choose.
    saved = {"finetune": finetune if config.backbone else None, "epochs": epochs, **(step_settings if epochs else {})}
    loss = loss_for(dataset.task, train.label_smoothing, focal=train.loss == "focal")
    return RunPlan(
        config=config.changed(train=saved),
        card=_card(config, dataset),
        loss=loss.balanced(dataset.targets[rows]) if train.balance == "weights" else loss,
        inputs=_inputs(config, finetune, group),
        finetune=finetune,
        epochs=epochs,
        **step_settings,  # type: ignore[arg-type]
    )


def with_backbone(plan: RunPlan, backbone: Pretrained, dataset: Dataset) -> RunPlan:
    """The `plan` for this `dataset`, once the head's fit has settled the `backbone`'s options."""
    config = plan.config.model_copy(update={"model": [backbone, *plan.config.model[1:]]})
    return replace(plan, config=config, card=_card(config, dataset))


def _card(config: Config, dataset: Dataset) -> Card:
    layers = [layer.written() for layer in config.model]
    if config.backbone:  # by its full name, and without the path of a weights file that the model no longer needs
        stored = config.backbone.model_copy(update={"name": backbones.timm_name(config.backbone.name), "weights": None})
        layers[0] = stored.written()
    multi_label = dataset.task.name == "multi"
    return Card(dataset.classes, multi_label, layers, dataset.images.preprocessing, config.augment.flip)


def _inputs(config: Config, finetune: str, group: ProcessGroup) -> Inputs:
    if config.augment.is_on or finetune == "full":
        return Inputs.PIXELS
    if finetune == "frozen":
        return Inputs.FEATURES
    if config.backbone and config.backbone.is_pooled:  # its features come from both sides of any cut
        return Inputs.PIXELS
    # A GPU computes the activations about as fast as it could read them back.
    return Inputs.ACTIVATIONS if group.size == 1 and group.device.type == "cpu" else Inputs.PIXELS


def _learning_rate(network: Network, optimizer: str, finetune: str) -> float:
    if not network.has_backbone:
        return defaults.LEARNING_RATES[optimizer]
    if finetune == "frozen" or optimizer == "sgd":
        return 1e-3
    # Adam moves each weight by about the learning rate, and backbones differ tenfold in the size of their weights.
    sizes = sorted(float(w.detach().square().mean().sqrt()) for w in network.backbone.parameters() if w.ndim > 1)
    return float(f"{_FINETUNE_STEP * sizes[len(sizes) // 2]:.1e}")
