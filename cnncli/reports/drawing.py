"""A network as textbooks draw it: a block for each layer's output, with its size. The result is SVG."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import pairwise
from math import log2, sqrt

from cnncli.layers.base import Shape
from cnncli.layers.summary import LayerRow

_PAGE_WIDTH, _MARGIN, _GAP = 1100, 16, 18
_LINE, _LETTER = 13, 6.2  # the height of a line of text, and about the width of a letter
_TALLEST_MAP = 76

_COLOURS = {
    "#8fb8de": ("conv", "whiten"),
    "#a9dbe0": ("depthwise",),
    "#f2a08f": ("pool", "global_pool"),
    "#9fd0a0": ("dense", "output"),
    "#f3d27a": ("residual", "branches"),
    "#c3aede": ("pretrained", "module", "squeeze_excite"),
}
_COLOUR_OF = {kind: colour for colour, kinds in _COLOURS.items() for kind in kinds}
_GREY = "#d5d8dc"
_ELEMENTWISE = ("activation", "batchnorm", "layernorm", "dropout")  # they change no shape, so a tag says enough


@dataclass(frozen=True)
class _Figure:
    """A piece of the drawing. Data flows through it along y = 0, from x = 0 to its width."""

    svg: str
    width: float
    above: float = 0
    below: float = 0

    def at(self, x: float, y: float) -> str:
        return f'<g transform="translate({x:.1f} {y:.1f})">{self.svg}</g>'


def network_svg(layers: Sequence[LayerRow]) -> str:
    """A drawing of the `layers` of a summary, from left to right, in as many rows as they need."""
    image = layers[0].in_shape
    scale = _TALLEST_MAP / sqrt(max(image[1:]))
    figures = [_block("input", image, _GREY, scale), *(_layer(layer, scale) for layer in layers)]
    rows = [_in_series(row) for row in _wrapped(figures)]
    parts, top = [], float(_MARGIN)
    for number, row in enumerate(rows):
        before = _arrow(-_GAP, 0) if number else ""
        after = f'<path d="M{row.width:.1f} 0h{_GAP}" stroke-dasharray="2 3"/>' if number < len(rows) - 1 else ""
        parts.append(_Figure(before + row.svg + after, row.width).at(_MARGIN + _GAP, top + row.above))
        top += row.above + row.below + 2 * _MARGIN
    note = f"{sum(layer.parameters for layer in layers):,} parameters. Sizes are channels × height × width."
    width, height = (
        round(max(_text_width(note), *(row.width for row in rows)) + 2 * (_MARGIN + _GAP)),
        round(top + _MARGIN),
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'font-family="Helvetica, Arial, sans-serif" font-size="11" text-anchor="middle">\n'
        '<rect width="100%" height="100%" fill="white"/>\n<g fill="none" stroke="#555" stroke-linejoin="round">\n'
        + "\n".join([*parts, _text(note, width / 2, top)])
        + "\n</g></svg>\n"
    )


def _wrapped(figures: Sequence[_Figure]) -> Iterator[list[_Figure]]:
    row: list[_Figure] = []
    for figure in figures:
        if row and sum(other.width + _GAP for other in row) + figure.width > _PAGE_WIDTH:
            yield row
            row = []
        row.append(figure)
    yield row


def _layer(layer: LayerRow, scale: float) -> _Figure:
    caption = "output" if layer.name == "output" else layer.caption
    if layer.kind in _ELEMENTWISE:
        figure = _tag(caption)
    else:
        figure = _block(caption, layer.shape, _COLOUR_OF.get(layer.kind, _GREY), scale)
    title = f"<title>{escape(layer.name)}: {layer.parameters:,} parameters</title>"
    figure = _Figure(title + figure.svg, figure.width, figure.above, figure.below)
    if not layer.paths:
        return figure
    paths = [_in_series([_layer(inner, scale) for inner in path]) for path in layer.paths]
    return _in_series([_in_parallel(paths), figure])


def _in_series(figures: Sequence[_Figure]) -> _Figure:
    parts: list[str] = []
    x = 0.0
    for figure in figures:
        if parts:
            parts.append(_arrow(x, x := x + _GAP))
        parts.append(figure.at(x, 0))
        x += figure.width
    above, below = (max([6, *sides]) for sides in ([f.above for f in figures], [f.below for f in figures]))
    return _Figure("".join(parts), x, above, below)


def _in_parallel(paths: Sequence[_Figure]) -> _Figure:
    """One under another, between a fork and a join."""
    levels = [0.0]
    for upper, lower in pairwise(paths):
        levels.append(levels[-1] + upper.below + _GAP / 2 + lower.above)
    levels = [level - levels[-1] / 2 for level in levels]
    width = max(path.width for path in paths) + 1.5 * _GAP
    parts = [f'<path d="M0 {levels[0]:.1f}V{levels[-1]:.1f}M{width:.1f} {levels[0]:.1f}V{levels[-1]:.1f}"/>']
    for path, level in zip(paths, levels, strict=True):
        lead_in = _arrow(0, _GAP) if path.svg else f'<path d="M0 0h{_GAP}"/>'
        lead_out = f'<path d="M{_GAP + path.width:.1f} 0H{width:.1f}"/>'
        parts.append(_Figure(lead_in + path.at(_GAP, 0) + lead_out, width).at(0, level))
    return _Figure("".join(parts), width, paths[0].above - levels[0], paths[-1].below + levels[-1])


def _block(caption: str, shape: Shape, colour: str, scale: float) -> _Figure:
    """Maps as a slab, or a vector as a bar. Sizes grow slowly, so that 7×7×512 shows beside 224×224×3."""
    if len(shape) == 3:
        thickness = min(44, 2 + log2(shape[0]) ** 2 / 3)
        height, depth = min(_TALLEST_MAP, scale * sqrt(shape[1])), 0.35 * min(_TALLEST_MAP, scale * sqrt(shape[2]))
    else:
        thickness, height, depth = 9, min(_TALLEST_MAP, 8 + 4 * log2(shape[0])), 0
    lines, size = caption.split(", "), "×".join(map(str, shape))
    width, half = max(thickness + depth, *map(_text_width, [*lines, size])), (height + depth) / 2
    left, top = (width - thickness - depth) / 2, depth - half  # of the front face
    front = f"M{left:.1f} {top:.1f}h{thickness:.1f}v{height:.1f}h{-thickness:.1f}z"
    lid = f"M{left:.1f} {top:.1f}l{depth:.1f} {-depth:.1f}h{thickness:.1f}l{-depth:.1f} {depth:.1f}z"
    side = f"M{left + thickness:.1f} {top:.1f}l{depth:.1f} {-depth:.1f}v{height:.1f}l{-depth:.1f} {depth:.1f}z"
    parts = [
        f'<path d="M0 0H{left:.1f}M{width - left:.1f} 0H{width:.1f}"/>',
        f'<path d="{front}" fill="{colour}"/><path d="{lid}{side}" fill="{colour}" fill-opacity=".55"/>',
        *(_text(line, width / 2, -half - 6 - _LINE * number) for number, line in enumerate(reversed(lines))),
        _text(size, width / 2, half + _LINE + 1, ' font-weight="bold"'),
    ]
    return _Figure("".join(parts), width, half + 4 + _LINE * len(lines), half + _LINE + 4)


def _tag(caption: str) -> _Figure:
    half = _text_width(caption) / 2 + 6
    outline = f'<rect y="{-half:.1f}" width="18" height="{2 * half:.1f}" rx="9" fill="#f4f5f6"/>'
    return _Figure(outline + _text(caption, 0, 12.5, ' transform="rotate(-90)"'), 18, half, half)


def _arrow(start: float, end: float) -> str:
    return f'<path d="M{start:.1f} 0H{end - 1:.1f}m-5 -3l5 3l-5 3"/>'


def _text(words: str, x: float, y: float, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" fill="#222" stroke="none"{attributes}>{escape(words)}</text>'


def _text_width(words: str) -> float:
    return _LETTER * len(words)
