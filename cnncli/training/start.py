"""The weights that a run starts from: random, pretrained, or an earlier run's."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor, nn

from cnncli.config import defaults
from cnncli.config.schema import Config
from cnncli.data.dataset import Dataset
from cnncli.layers.build import he_init
from cnncli.layers.modules import Whitening
from cnncli.layers.options import ConfigError
from cnncli.layers.stack import LayerPlan, walk
from cnncli.layers.summary import activation_values
from cnncli.nn.device import as_images, free_memory
from cnncli.nn.losses import loss_for
from cnncli.nn.network import Network
from cnncli.nn.store import load_weights
from cnncli.runs.model import Model
from cnncli.runtime.errors import UserError
from cnncli.support.text import byte_size
from cnncli.training.distributed import ProcessGroup

_BYTES_PER_WEIGHT = 24  # itself, its gradient, two moments, and copies while saving


def check_memory(config: Config, layers: Sequence[LayerPlan], group: ProcessGroup) -> None:
    """Refuse, before anything is allocated, a model or a batch that cannot work on this machine."""
    train, free = config.train, free_memory(group.device)
    weights = sum(layer.parameters for layer in layers)
    frozen = layers[0].parameters if config.backbone and train.finetune != "full" else 0
    if (need := _BYTES_PER_WEIGHT * (weights - frozen // 2)) > free:
        largest = max(layers, key=lambda layer: layer.parameters)
        raise ConfigError(
            f"its {weights:,} parameters need about {byte_size(need)} of memory to train, and "
            f"{byte_size(free)} is free. Most are in {largest.name}: pool more before it, or make it narrower.",
            "model",
        )
    own_batch = defaults.batch_size(config) // group.size
    # On a GPU, a step that is too large is caught and split. On a CPU, the system would kill the process.
    if group.device.type == "cpu" and (need := 4 * activation_values(layers) * own_batch // train.accumulate) > free:
        raise UserError(
            f"One step needs about {byte_size(need)} of memory, and {byte_size(free)} is free. "
            "Raise train.accumulate, or lower train.batch_size or data.size."
        )
    needs_pairs = any(np.prod(layer.out_shape[1:]) == 1 and layer.has_norm for layer in walk(layers))
    if own_batch < (2 if needs_pairs else 1):
        reason = "two images, for batch norm" if needs_pairs else "an image"
        raise ConfigError(f"is too small: each process needs {reason}.", "train", "batch_size")


def initial_network(config: Config, layers: Sequence[LayerPlan], dataset: Dataset, parent: Model | None) -> Network:
    torch.manual_seed(config.train.seed)
    network = Network(layers, pretrained=not parent)
    if parent:
        _inherit(network, parent, dataset.classes)
        return network
    if not network.has_backbone:
        # Enough images for stable statistics, within about five million values.
        count = max(8, min(1000, 5_000_000 // int(np.prod(layers[0].in_shape))))
        rows = np.random.default_rng(0).permutation(dataset.rows["train"])[:count]
        _fit_to_images(network, as_images(dataset.images.take(rows)))
    if config.train.init == "he":
        he_init(layers, network)
    if config.train.init == "identity":
        # Each convolution's first filters start as copies of its input, so a deep stack begins as a shallow one.
        for module in network.children():  # not inside a residual, which passes its input on anyway
            if type(module) is nn.Conv2d and module.groups == 1:
                nn.init.dirac_(module.weight[: module.in_channels])
    return network


@torch.no_grad()
def _fit_to_images(network: Network, images: Tensor) -> None:
    """Set the normalisation, and the filters of a `whiten` layer, from some training images."""
    std, mean = torch.std_mean(images, (0, 2, 3), correction=0)
    network.normalize.load_state_dict({"mean": mean.view(-1, 1, 1), "std": std.clamp(min=0.02).view(-1, 1, 1)})
    for whitening in (module for module in network.children() if isinstance(module, Whitening)):
        before = takewhile(lambda module: not isinstance(module, Whitening), network.children())
        whitening.fit(nn.Sequential(*before)(images))


@torch.no_grad()
def _inherit(network: Network, parent: Model, classes: list[str]) -> None:
    """Every weight of the parent. In the output layer, classes match by name, and new ones start at zero."""
    weights, _ = load_weights(parent.file)
    try:
        network.embedder.load_state_dict(
            {key: value for key, value in weights.items() if not key.startswith("output.")}
        )
    except RuntimeError:
        raise UserError(
            f"The layers or the image size differ from those of {parent.folder}, so its weights do not fit."
        ) from None
    for name, new in network.output.named_parameters():
        old = weights[f"output.{name}"]
        by_class = loss_for(parent.card.task).class_logits(old.view(len(old), -1).T).T
        known = dict(zip(parent.classes, by_class, strict=True))
        rows = torch.stack([known.get(label, torch.zeros_like(by_class[0])) for label in classes])
        # A single logistic unit is the difference of its two classes' logits.
        new.copy_((rows if len(new) == len(rows) else rows[1:] - rows[:1]).view(new.shape))
