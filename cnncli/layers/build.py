"""From planned layers to torch modules."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import nn

from cnncli.layers.base import LayerPlan

_MONOTONIC = (nn.ReLU, nn.LeakyReLU, nn.Sigmoid, nn.Tanh)


def named_modules(plans: Sequence[LayerPlan]) -> list[tuple[str, nn.Module]]:
    """The modules of `plans` in the order that they run, each with the name under which its tensors are stored."""
    named: list[tuple[str, nn.Module]] = []
    for plan in plans:
        for suffix, module in plan.layer.build(plan).items():
            # A monotonic activation gives the same result after max pooling, where it has far fewer values to work on.
            goes_first = isinstance(module, nn.MaxPool2d) and named and isinstance(named[-1][1], _MONOTONIC)
            named.insert(-1 if goes_first else len(named), (plan.name + suffix, module))
    return named


def sequential(plans: Sequence[LayerPlan]) -> nn.Sequential:
    return nn.Sequential(OrderedDict(named_modules(plans)))
