"""A planned stack as a table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from cnncli.layers import kinds
from cnncli.layers.base import LayerPlan, Shape, Window
from cnncli.layers.stack import walk

Field = tuple[Window, Window] | None  # a receptive field, down and across; None if a value may see the whole image

_ONE_PIXEL = Window(), Window()


@dataclass(frozen=True)
class LayerRow:
    name: str
    shape: Shape
    parameters: int  # with those of its paths
    multiply_adds: int
    receptive_field: tuple[int, int] | None  # the input pixels that one value sees; None if it may see all of them
    kind: str  # the layer's key in a config
    caption: str
    in_shape: Shape
    paths: list[list["LayerRow"]]  # a container's layers; an empty path is its input


def summarize(plans: Sequence[LayerPlan], seen: Field = _ONE_PIXEL) -> list[LayerRow]:
    """One row for each of `plans`, whose input has the receptive field `seen`."""
    rows = []
    for plan, after in zip(plans, fields(plans, seen), strict=True):
        paths = [summarize(path, seen) for path in plan.paths.values()]
        extents = after and (after[0].extent, after[1].extent)
        figures = plan.out_shape, plan.parameters, plan.multiply_adds, extents
        rows.append(LayerRow(plan.name, *figures, plan.layer.key, plan.layer.describe(), plan.in_shape, paths))
        seen = after
    return rows


def fields(plans: Sequence[LayerPlan], seen: Field = _ONE_PIXEL) -> Iterator[Field]:
    """The receptive field after each of `plans`, whose input has the receptive field `seen`."""
    for plan in plans:
        is_local = all(p.layer.is_local and not isinstance(p.layer, kinds.Pretrained) for p in walk([plan]))
        if not (seen and is_local and len(plan.out_shape) == 3):
            seen = None
        else:
            seen = seen[0].then(plan.window(0)), seen[1].then(plan.window(1))
        yield seen


def activation_values(plans: Sequence[LayerPlan]) -> int:
    """About how many numbers a backward pass through `plans` keeps for one image."""
    if isinstance(plans[0].layer, kinds.Pretrained):
        return 50 * prod(plans[0].in_shape)
    return prod(plans[0].in_shape) + 2 * sum(prod(plan.out_shape) for plan in walk(plans))
