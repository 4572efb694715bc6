"""From planned layers to torch modules."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from torch import nn

from cnncli.layers import kinds
from cnncli.layers.base import LayerPlan

_MONOTONIC = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.Sigmoid, nn.Tanh)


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
    """The modules of `plans` as one."""
    return nn.Sequential(OrderedDict(named_modules(plans)))


def he_init(plans: Sequence[LayerPlan], network: nn.Module) -> None:
    """Redraw the hidden convs and dense layers of a `network` built from `plans`, as He and others (2015) do.

    Under torch's own weights, each ReLU layer passes on a sixth of the signal's variance; under these, all of it.
    """
    for plan in plans:
        for name, path in plan.paths.items():
            he_init(path, network.get_submodule(f"{plan.name}.{name}"))
        if isinstance(plan.layer, kinds.Conv | kinds.Depthwise | kinds.Dense) and plan.name != "output":
            module: Any = network.get_submodule(plan.name)
            nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
            if module.bias is not None:
                nn.init.zeros_(module.bias)
