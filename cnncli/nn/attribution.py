"""Looking inside a network: the maps after each module, and Grad-CAM."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from cnncli.layers import kinds
from cnncli.layers.stack import LayerPlan
from cnncli.layers.summary import fields
from cnncli.nn.backbones import Backbone
from cnncli.nn.losses import Loss
from cnncli.nn.network import Network


@dataclass(frozen=True)
class Heat:
    values: np.ndarray  # Grad-CAM on a layer's grid, from 0 to 1
    layer: str
    rows: np.ndarray  # where in the input the middle of each of the grid's rows lies, in pixels
    columns: np.ndarray


def textbook_order(network: Network) -> Iterator[tuple[LayerPlan, str, nn.Module]]:
    """The modules after the normalisation as the config orders them, whatever the builder swapped for speed."""
    for plan in network.layers:
        for name, module in network.named_children():
            if name == plan.name or name.startswith(f"{plan.name}_"):
                yield plan, name, module


def grad_cam(network: Network, image: Tensor, loss: Loss, index: int) -> Heat | None:
    """For one image (1, channels, height, width), on the last convolution that leaves a map. None if there is none."""
    places = [number for number, plan in enumerate(network.layers) if _leaves_maps(plan)]
    caught: list[Tensor] = []
    target = network.layers[places[-1]] if places else None
    backbone = network.backbone if target is None and network.has_backbone else None
    if target is None and backbone is None:
        return None
    values = network.normalize(image.requires_grad_())
    for plan, _, module in textbook_order(network):
        values = _through_backbone(module, values, caught) if module is backbone else module(values)
        if plan is target:
            caught = [values]
    is_logistic = values.shape[1] < len(loss.task.classes)  # one logit: for the second class, against the first
    score = values[0, 0] * (2 * index - 1) if is_logistic else values[0, index]
    (gradient,) = torch.autograd.grad(score, caught[0])
    maps, gradient = (backbone.as_maps(x) if backbone else x for x in (caught[0].detach(), gradient))
    heat = (maps * gradient.mean((2, 3), keepdim=True)).sum(1)[0].relu().numpy()
    seen = list(fields(network.layers))[places[-1]] if places else None
    centres = [
        seen[axis].centre + seen[axis].jump * np.arange(cells) if seen else (np.arange(cells) + 0.5) * side / cells
        for axis, (cells, side) in enumerate(zip(heat.shape, image.shape[2:], strict=True))
    ]
    return Heat(heat / max(heat.max(), 1e-12), target.name if target else "backbone", *centres)


def _leaves_maps(plan: LayerPlan) -> bool:
    is_map = len(plan.out_shape) == 3 and plan.out_shape[1] * plan.out_shape[2] > 1
    return is_map and isinstance(plan.layer, kinds.Convolution | kinds.Residual | kinds.Activation)


def _through_backbone(backbone: nn.Module, images: Tensor, caught: list[Tensor]) -> Tensor:
    assert isinstance(backbone, Backbone)
    last_block = getattr(backbone.net, "blocks", [None])[-1]
    if getattr(backbone.net, "num_prefix_tokens", 0) and hasattr(last_block, "norm1"):
        # A class token has read the patches for the last time by here, so later ones have no gradient.
        with last_block.norm1.register_forward_hook(lambda _module, _inputs, output: caught.append(output)):  # type: ignore[union-attr]
            return backbone(images)
    caught.append(backbone.features(images))
    return backbone.head(caught[0])
