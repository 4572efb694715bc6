"""The weights that a run starts from: random, pretrained, or an earlier run's."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from cnncli.config.schema import Config
from cnncli.data.dataset import Dataset
from cnncli.layers.modules import Whitening
from cnncli.layers.options import ConfigError
from cnncli.layers.stack import LayerPlan, walk
from cnncli.layers.summary import activation_values
from cnncli.nn.builder import assemble
from cnncli.nn.device import as_images, free_memory
from cnncli.nn.objective import Objective
from cnncli.nn.store import load_model
from cnncli.runs.folder import Run
from cnncli.runtime.errors import UserError
from cnncli.support.text import byte_size
from cnncli.training.defaults import batch_size_for
from cnncli.training.distributed import ProcessGroup

_BYTES_PER_WEIGHT = 24  # itself, its gradient, two moments, and copies while saving


def check_fit(config: Config, steps: Sequence[LayerPlan], team: ProcessGroup) -> None:
    """Refuse, before anything is allocated, a model or a batch that cannot work on this machine."""
    train, free = config.train, free_memory(team.device)
    weights = sum(step.parameters for step in steps)
    frozen = steps[0].parameters if config.backbone and train.finetune != "full" else 0
    if (need := _BYTES_PER_WEIGHT * (weights - frozen // 2)) > free:
        largest = max(steps, key=lambda step: step.parameters)
        raise ConfigError(
            f"its {weights:,} parameters need about {byte_size(need)} of memory to train, and "
            f"{byte_size(free)} is free. Most are in {largest.name}: pool more before it, or make it narrower.",
            "model",
        )
    own_batch = batch_size_for(config) // team.size
    # On a GPU, a step that is too large is caught and split. On a CPU, the system would kill the process.
    if team.device.type == "cpu" and (need := 4 * activation_values(steps) * own_batch // train.accumulate) > free:
        raise UserError(
            f"One step needs about {byte_size(need)} of memory, and {byte_size(free)} is free. "
            "Raise train.accumulate, or lower train.batch_size or data.size."
        )
    norms_vectors = any(np.prod(step.out_shape[1:]) == 1 and step.has_norm for step in walk(steps))
    if own_batch < (2 if norms_vectors else 1):
        reason = "two images, for batch norm" if norms_vectors else "an image"
        raise ConfigError(f"is too small: each process needs {reason}.", "train", "batch_size")


def first_model(config: Config, steps: Sequence[LayerPlan], dataset: Dataset) -> nn.Sequential:
    torch.manual_seed(config.train.seed)
    model = assemble(steps, pretrained=not config.train.start_from)
    if config.train.start_from:
        _inherit(model, Run(Path(config.train.start_from)), dataset)
    elif not config.backbone:
        count = max(8, min(1000, 5_000_000 // int(np.prod(steps[0].in_shape))))
        rows = np.random.default_rng(0).permutation(dataset.rows["train"])[:count]
        _fit_to_images(model, as_images(dataset.images.take(rows)))
    if config.train.init == "identity" and not config.train.start_from:
        _pass_inputs_on(model)
    return model


@torch.no_grad()
def _fit_to_images(model: nn.Sequential, images: Tensor) -> None:
    std, mean = torch.std_mean(images, (0, 2, 3), correction=0)
    model[0].load_state_dict({"mean": mean.view(-1, 1, 1), "std": std.clamp(min=0.02).view(-1, 1, 1)})
    for place, module in enumerate(model):
        if isinstance(module, Whitening):
            module.fit(model[:place](images))


def _pass_inputs_on(model: nn.Sequential) -> None:
    """Start each convolution's first filters as copies of its input, so that a deep stack begins as a shallow one."""
    for module in model:  # a residual's layers need none of this, and a backbone's have their weights
        if type(module) is nn.Conv2d and module.groups == 1:
            nn.init.dirac_(module.weight[: module.in_channels])


@torch.no_grad()
def _inherit(model: nn.Sequential, earlier: Run, dataset: Dataset) -> None:
    """Every weight of the earlier model. In the output, classes match by name, and new ones start at zero."""
    old, card = load_model(earlier.model_file)
    try:
        model[:-1].load_state_dict(old[:-1].state_dict())
    except RuntimeError:
        raise UserError(
            f"The layers or the image size differ from those of {earlier}, so its weights do not fit."
        ) from None
    objective = Objective(len(card.classes), card.multi_label)
    for name, new in model[-1].named_parameters():
        by_class = objective.scores(old[-1].get_parameter(name).view(len(old[-1].get_parameter(name)), -1).T).T
        known = dict(zip(card.classes, by_class, strict=True))
        rows = torch.stack([known.get(label, torch.zeros_like(by_class[0])) for label in dataset.classes])
        new.copy_((rows if len(new) == len(rows) else rows[1:] - rows[:1]).view(new.shape))
