"""From planned steps to a plain `nn.Sequential`."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import nn

from cnncli.layers import kinds, stack
from cnncli.layers.base import Layer, Shape
from cnncli.layers.modules import Normalize, Residual
from cnncli.layers.stack import LayerPlan
from cnncli.nn import backbones

_RISING = (nn.ReLU, nn.LeakyReLU, nn.Sigmoid, nn.Tanh)


def plan(layers: Sequence[Layer], in_shape: Shape, classes: int, multi_label: bool) -> list[LayerPlan]:
    return stack.plan(layers, in_shape, classes, multi_label, backbones.measure)


def assemble(steps: Sequence[LayerPlan], pretrained: bool = False) -> nn.Sequential:
    """A network from images (batch, channels, height, width) in 0..1 to logits.

    Its modules are named after the steps, and those names are part of the stored format.
    """
    first = steps[0]
    if not isinstance(first.layer, kinds.Pretrained):
        return nn.Sequential(OrderedDict([("normalize", Normalize(first.in_shape[0])), *_modules(steps)]))
    normalize, settings = Normalize(3), backbones.settings_of(first.layer)  # grey broadcasts to three channels
    normalize.mean[:, 0, 0], normalize.std[:, 0, 0] = torch.tensor(settings.mean), torch.tensor(settings.std)
    if pretrained:
        backbone = backbones.load_pretrained(first)
    else:
        backbone = backbones.Backbone(first.layer.name, first.in_shape, maps=len(first.out_shape) == 3)
    return nn.Sequential(OrderedDict([("normalize", normalize), ("backbone", backbone), *_modules(steps[1:])]))


def _modules(steps: Sequence[LayerPlan]) -> list[tuple[str, nn.Module]]:
    named: list[tuple[str, nn.Module]] = []
    for step in steps:
        if step.body:
            body, shortcut = (nn.Sequential(OrderedDict(_modules(part))) for part in (step.body, step.shortcut))
            named.append((step.name, Residual(body, shortcut)))
            continue
        for suffix, module in step.layer.modules(step.in_shape).items():
            # A rising function gives the same result after max pooling, on a fraction of the values.
            goes_first = isinstance(module, nn.MaxPool2d) and named and isinstance(named[-1][1], _RISING)
            named.insert(-1 if goes_first else len(named), (step.name + suffix, module))
    return named
