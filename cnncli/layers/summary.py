"""A planned stack as a table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from cnncli.layers import kinds
from cnncli.layers.base import LayerPlan, Shape, Window
from cnncli.layers.stack import walk


@dataclass(frozen=True)
class LayerRow:
    name: str
    shape: Shape
    parameters: int
    multiply_adds: int
    receptive_field: tuple[int, int] | None  # the input pixels that one value sees; None for all of them


def summarize(plans: Sequence[LayerPlan]) -> list[LayerRow]:
    """One row for each of `plans`."""
    return [
        LayerRow(p.name, p.out_shape, p.parameters, p.multiply_adds, seen and (seen[0].extent, seen[1].extent))
        for p, seen in zip(plans, fields(plans), strict=True)
    ]


def fields(plans: Sequence[LayerPlan]) -> Iterator[tuple[Window, Window] | None]:
    """The receptive field after each of `plans`, down and across. None once a value sees the whole image."""
    seen: tuple[Window, Window] | None = Window(), Window()
    for plan in plans:
        is_local = len(plan.out_shape) == 3 and not isinstance(plan.layer, kinds.Pretrained)
        yield (seen := (seen[0].then(plan.window(0)), seen[1].then(plan.window(1))) if seen and is_local else None)


def activation_values(plans: Sequence[LayerPlan]) -> int:
    """About how many numbers a backward pass through `plans` keeps for one image."""
    if isinstance(plans[0].layer, kinds.Pretrained):
        return 50 * prod(plans[0].in_shape)
    return prod(plans[0].in_shape) + 2 * sum(prod(plan.out_shape) for plan in walk(plans))
