"""A planned stack as a table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from math import prod

from cnncli.layers import kinds
from cnncli.layers.base import LayerPlan, Shape, Window, shape_text
from cnncli.layers.stack import walk
from cnncli.support.text import table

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


class Summary(list[LayerRow]):
    """A network's rows. It prints as a table, and shows as one in a notebook."""

    @property
    def parameters(self) -> int:
        return sum(row.parameters for row in self)

    @property
    def multiply_adds(self) -> int:
        return sum(row.multiply_adds for row in self)

    def __repr__(self) -> str:
        return table(self._cells())

    def _repr_html_(self) -> str:
        header, *lines = self._cells()
        rows = ["".join(f"<th>{cell}</th>" for cell in header)]
        for name, *figures in lines:
            cells = "".join(f"<td>{figure}</td>" for figure in figures)
            rows.append(f'<td style="text-align: left; white-space: pre">{escape(name)}</td>{cells}')
        return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"

    def _cells(self) -> list[list[str]]:
        total = ["total", "", f"{self.parameters:,}", "", f"{self.multiply_adds:,}"]
        return [["layer", "output", "parameters", "receptive field", "multiply-adds"], *_lines(self), total]


def _lines(rows: Sequence[LayerRow], indent: str = "") -> Iterator[list[str]]:
    """A container's line gives its sum. Its paths follow it, each begun by a dash as in a config."""
    for number, row in enumerate(rows):
        name = (f"{indent[:-2]}- " if indent and not number else indent) + row.name
        seen = shape_text(row.receptive_field) if row.receptive_field else "all"
        yield [name, shape_text(row.shape), f"{row.parameters:,}", seen, f"{row.multiply_adds:,}"]
        for path in row.paths:
            yield from _lines(path, indent + "  ") if path else [[f"{indent}- (input)", "", "", "", ""]]


def summarize(plans: Sequence[LayerPlan], seen: Field = _ONE_PIXEL) -> Summary:
    """One row for each of `plans`, whose input has the receptive field `seen`."""
    rows = Summary()
    for plan, after in zip(plans, fields(plans, seen), strict=True):
        paths = [[*summarize(path, seen)] for path in plan.paths.values()]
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
