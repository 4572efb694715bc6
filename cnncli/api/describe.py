"""What a config stands for, without training it: its layers, its network, its images."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cnncli.api.settings import Settings, settings_for
from cnncli.config import loading
from cnncli.config.loading import ConfigSource, Overrides
from cnncli.layers import stack
from cnncli.layers.options import ConfigError
from cnncli.layers.summary import LayerRow, summarize
from cnncli.runtime.errors import UserError

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import nn

Classes = int | Sequence[str] | None


def summary(config: ConfigSource, classes: Classes = None, *, overrides: Overrides = ()) -> list[LayerRow]:
    """Each layer's output shape and cost. No weights are allocated; with `classes`, no data is read."""
    return summarize(_plan(settings_for(config, overrides), classes))


def build(config: ConfigSource, classes: Classes = None, *, overrides: Overrides = ()) -> "nn.Sequential":
    """The config's network as a plain module, with a backbone's pretrained weights if it has one.

    It takes float images shaped (batch, channels, height, width) in 0..1, and returns logits.
    `classes` is their number or their names; by default the config's data says. The rest of the weights are
    torch's random ones: it is training that fits the normalisation and `whiten`, and applies `train.init`.
    """
    steps = _plan(settings := settings_for(config, overrides), classes)
    from cnncli.nn.builder import assemble

    with loading.locating(settings.document):
        return assemble(steps, pretrained=True)


def preview(source: ConfigSource, count: int = 32, *, overrides: Overrides = ()) -> "Image":
    """A picture of training images as the network will see them, for a config, a run or data."""
    settings = settings_for(source, overrides)
    from cnncli.data.dataset import prepare
    from cnncli.data.sources import scan

    with loading.locating(settings.document):
        config, manifest = settings.config, scan(settings.config.data)
        from cnncli.training.defaults import preprocessing_for
        from cnncli.training.preview import augmented_sheet

        return augmented_sheet(
            prepare(manifest, config.data, preprocessing_for(config), config.train.seed), config, count
        )


def _plan(settings: Settings, classes: Classes) -> list[stack.LayerPlan]:
    config, multi_label = settings.config, settings.config.data.task == "multi"
    with loading.locating(settings.document):
        if classes is None:
            from cnncli.data.dataset import training_classes
            from cnncli.data.sources import scan

            try:
                manifest = scan(config.data)
            except ConfigError as error:
                raise ConfigError(f"{error} --classes N stands in for the data.", *error.location) from None
            classes, multi_label = training_classes(manifest), manifest.multi_label
        count = classes if isinstance(classes, int) else len(classes)
        if count < (1 if multi_label else 2):
            raise UserError("A classifier needs at least two classes.")
        if not config.backbone:
            return stack.plan(config.model, config.input_shape, count, multi_label)
        from cnncli.nn.builder import plan
        from cnncli.training.defaults import with_size

        return plan(config.model, with_size(config).input_shape, count, multi_label)
