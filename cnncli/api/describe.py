"""What a config stands for, without training it: its layers, its network, its images."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from cnncli.config import loading
from cnncli.config.loading import ConfigSource, Overrides
from cnncli.config.schema import Config, Settings
from cnncli.layers import stack
from cnncli.layers.kinds.basic import MAX_WIDTH
from cnncli.layers.summary import Summary, summarize
from cnncli.runs.folder import Run
from cnncli.runs.model import find_model
from cnncli.runtime.errors import UserError
from cnncli.runtime.task import make_task
from cnncli.training.resolve import Setup, chosen_for, data_only, resolve

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import nn

Classes = int | Sequence[str] | None


def summary(config: ConfigSource, classes: Classes = None, *, overrides: Overrides = ()) -> Summary:
    """Each layer's output shape and cost. No weights are allocated.

    Args:
        config: A config, a run or data, as in `train`.
        classes: Their number or their names, so that no data is read.
        overrides: Settings to replace, as in `train`.
    """
    return summarize(_plan(resolve(config, loading.parse_overrides(overrides)), classes))


def build(config: ConfigSource, classes: Classes = None, *, overrides: Overrides = ()) -> "nn.Sequential":
    """A network as a plain module, from floats (batch, channels, height, width) in 0..1 to logits.

    For a run or a model file it is the trained one, as `load(run).module()` gives it. For a config it is untrained:
    a backbone has its pretrained weights, and the rest are torch's random ones, as it is training that fits the
    normalisation and `whiten`, and applies `train.init`.

    Args:
        config: A config as in `train`, a run, or a model file.
        classes: Their number or their names; by default the config's data says.
        overrides: Settings to replace, as in `train`.
    """
    if isinstance(config, str | os.PathLike) and (_is_run(config) or Path(config).suffix in (".safetensors", ".onnx")):
        if classes or overrides:
            raise UserError(f"{config} is trained, and cannot take other classes or settings. Name a config instead.")
        return find_model(config, "cpu").module()
    layers = _plan(setup := resolve(config, loading.parse_overrides(overrides)), classes)
    from cnncli.nn.network import Network

    with setup.locating():
        return Network(layers, pretrained=True).sequential()


def preview(source: ConfigSource, count: int = 32, *, overrides: Overrides = ()) -> "Image":
    """A picture of training images as the network will see them.

    Args:
        source: A config, a run or data.
        count: How many images.
        overrides: Settings to replace, as in `train`.
    """
    changes = loading.parse_overrides(overrides)
    is_data = not loading.is_config(source) and not _is_run(source)
    given = data_only(source, changes) if is_data else None
    if given and not given.manifest.labelled:
        return _unlabelled_sheet(given, count)
    setup = chosen_for(given, changes, "auto")[0] if given else resolve(source, changes)
    config, manifest = setup.config, setup.manifest
    from cnncli.data.dataset import prepare
    from cnncli.training.plan import preprocessing_for
    from cnncli.training.preview import augmented_sheet

    with setup.locating():
        data = config.data.model_copy(update={"related": False})  # which would only move a few between the splits
        dataset = prepare(manifest, data, preprocessing_for(config), config.train.seed)
    return augmented_sheet(dataset, config, count)


def _unlabelled_sheet(given: Setup[Settings], count: int) -> "Image":
    """Images without labels have no model yet, so they are shown as they are read."""
    from cnncli.data.fitting import glance
    from cnncli.reports.contact_sheets import Strip, contact_sheet

    samples = given.manifest.samples
    images = glance(samples[:: max(1, len(samples) // count)][:count], given.config.data, 120)
    tiles = [image.pixels for image in images if image.pixels is not None]
    return contact_sheet([Strip(f"{len(tiles)} of {len(samples):,} images without labels", tiles)])


def _is_run(source: ConfigSource) -> bool:
    return isinstance(source, str | os.PathLike) and Run(Path(source)).exists


def _plan(setup: Setup[Config], classes: Classes) -> list[stack.LayerPlan]:
    config = setup.config
    if isinstance(classes, int) and classes > MAX_WIDTH:  # before a name is made for each
        raise UserError(f"{classes:,} classes are past the limit of {MAX_WIDTH:,}.")
    if classes is None:
        from cnncli.data.dataset import training_task

        try:
            task = training_task(setup.manifest)
        except UserError as error:
            raise UserError(f"{error}\n--classes N stands in for the data.") from None
    else:
        task = make_task(
            [*map(str, range(classes) if isinstance(classes, int) else classes)], config.data.task == "multi"
        )
    if len(task.classes) < task.fewest_classes:
        raise UserError("A classifier needs at least two classes.")
    with setup.locating():
        if not config.backbone:
            return stack.plan(config.model, config.input_shape, task)
        from cnncli.nn.network import plan_layers
        from cnncli.training.plan import with_size

        return plan_layers(config.model, with_size(config).input_shape, task)
