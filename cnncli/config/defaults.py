"""The defaults that depend on the rest of a config or on the data. Those that do not stand in the schema."""

from math import ceil

from cnncli.config.schema import Config, Settings
from cnncli.layers import kinds

PHOTO_SIZE = 224  # for a backbone whose own size is unknown or very large
FINETUNE_EPOCHS = 3
MOST_CLASSES_TO_SEARCH = 500  # past it, a backbone's head is fitted in closed form, on its plain embedding
MOMENTUM = 0.9
LEARNING_RATES = {"adamw": 2e-3, "adam": 2e-3, "sgd": 0.05, "rmsprop": 1e-3, "muon": 0.01}
WEIGHT_DECAYS = {"adamw": 0.01, "adam": 0.0, "sgd": 5e-4, "rmsprop": 0.0, "muon": 0.01}

_FEWEST_STEPS = 300


def batch_size(config: Config) -> int:
    return config.train.batch_size or max(config.train.accumulate, 32 if config.backbone else 64)


def finetune(config: Config) -> str:
    """How much of the network trains. A stack of layers has no backbone, and so trains in full."""
    if not config.backbone:
        return "full"
    return config.train.finetune or ("frozen" if config.train.epochs == 0 else "partial")


def finetune_epochs(settings: Settings) -> int:
    """Under a time budget this is only a ceiling, past which more time would be wasted."""
    return settings.train.epochs or (15 if settings.train.time else FINETUNE_EPOCHS)


def epochs(config: Config, images: int) -> int:
    train = config.train
    if train.epochs is not None:
        return train.epochs
    if finetune(config) == "frozen" and not config.augment.is_on:
        is_linear = all(isinstance(x, kinds.GlobalPool | kinds.Flatten | kinds.Output) for x in config.model[1:])
        return 0 if is_linear and not train.step_settings else 10
    if config.backbone:
        return finetune_epochs(config)
    return 200 if train.time else min(100, max(10, ceil(_FEWEST_STEPS / ceil(images / batch_size(config)))))
