"""A planned stack as a table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from cnncli.layers import kinds
from cnncli.layers.base import Shape
from cnncli.layers.stack import LayerPlan, walk


@dataclass(frozen=True)
class LayerRow:
    name: str
    shape: Shape
    parameters: int
    multiply_adds: int
    receptive_field: tuple[int, int] | None  # the input pixels that one value sees; None for all of them


@dataclass(frozen=True)
class Field:
    """Along one axis, in input pixels: what a value sees, how far apart values lie, and the first one's centre."""

    extent: int = 1
    jump: int = 1
    centre: float = 0.5


def summarize(steps: Sequence[LayerPlan]) -> list[LayerRow]:
    return [
        LayerRow(
            step.name, step.out_shape, step.parameters, step.multiply_adds, seen and (seen[0].extent, seen[1].extent)
        )
        for step, seen in zip(steps, fields(steps), strict=True)
    ]


def fields(steps: Sequence[LayerPlan]) -> Iterator[tuple[Field, Field] | None]:
    """Each step's receptive field, down and across. None once a value sees the whole image."""
    seen: tuple[Field, Field] | None = Field(), Field()
    for step in steps:
        if len(step.out_shape) == 1 or isinstance(step.layer, kinds.Pretrained):
            seen = None
        for inner in walk([step]):
            if seen and inner.name != "projection":
                seen = _grown(seen[0], inner, 0), _grown(seen[1], inner, 1)
        yield seen


def _grown(field: Field, step: LayerPlan, axis: int) -> Field:
    extent, stride = (part[axis] for part in step.layer.window(step.in_shape))
    before = step.layer.total_padding()[axis] // 2 if isinstance(step.layer, kinds.Convolution) else 0
    centre = field.centre + ((extent - 1) / 2 - before) * field.jump
    return Field(field.extent + (extent - 1) * field.jump, field.jump * stride, centre)


def activation_values(steps: Sequence[LayerPlan]) -> int:
    """About how many numbers a backward pass keeps for one image."""
    if isinstance(steps[0].layer, kinds.Pretrained):
        return 50 * prod(steps[0].in_shape)
    return prod(steps[0].in_shape) + 2 * sum(prod(step.out_shape) for step in walk(steps))
