"""Charts, as the bytes of a PNG or SVG file."""

import io
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from cnncli.scoring.metrics import Bin
from cnncli.scoring.ranking import Roc
from cnncli.support.text import printable

_STYLE = {
    "text.parse_math": False,  # names stay text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.marker": "o",
    "lines.markersize": 3.5,
}
_MOST_NAMED_CLASSES = 40

styled = rc_context(_STYLE)  # type: ignore[arg-type]


@styled
def curve(history: Sequence[Mapping], measure: str) -> bytes:
    figure = _small_figure()
    axes = figure.add_subplot(xlabel="epoch", title=measure.capitalize())
    for split in ("train", "val"):
        lines = [line for line in history if line[f"{split}_{measure}"] is not None]
        axes.plot([line["epoch"] for line in lines], [line[f"{split}_{measure}"] for line in lines], label=split)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if measure == "accuracy":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend()
    return _saved(figure, "svg")


@styled
def calibration(bins: Sequence[Bin]) -> bytes:
    figure = _small_figure()
    axes = figure.add_subplot(
        xlabel="stated confidence", ylabel="share that was right", xlim=(-0.05, 1.05), ylim=(-0.05, 1.05)
    )
    axes.plot([0, 1], [0, 1], color="0.7", linestyle="--", marker="")
    total = sum(b.count for b in bins)
    axes.scatter([b.confidence for b in bins], [b.accuracy for b in bins], [12 + 250 * b.count / total for b in bins])
    return _saved(figure, "svg")


@styled
def roc(curves: Mapping[str, Roc]) -> bytes:
    figure = _small_figure()
    axes = figure.add_subplot(xlabel="1 - specificity", ylabel="sensitivity", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    axes.plot([0, 1], [0, 1], color="0.7", linestyle="--", marker="")
    lines = [axes.plot(*curve, marker="")[0] for curve in curves.values()]
    axes.legend(lines, [printable(name)[:20] for name in curves], loc="lower right", fontsize="small")
    return _saved(figure, "svg")


@styled
def confusion(counts: Sequence[Sequence[int]], classes: Sequence[str]) -> bytes:
    matrix = np.array(counts)
    shares = matrix / matrix.sum(axis=1, keepdims=True).clip(1)
    side = min(9, 3.5 + len(classes) / 5)
    figure = Figure((side, side), layout="tight")
    axes = figure.add_subplot(xlabel="predicted", ylabel="true")
    # The square root keeps rare confusions visible beside the diagonal.
    axes.imshow(np.sqrt(shares), cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    if len(classes) <= _MOST_NAMED_CLASSES:
        names = [printable(name)[:20] for name in classes]
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), names)
    for row, column in zip(*np.nonzero(matrix), strict=True) if len(classes) <= 15 else ():
        colour = "white" if shares[row, column] > 0.35 else "black"
        axes.text(column, row, matrix[row, column], ha="center", va="center", color=colour, size=8)
    return _saved(figure, "png")


@styled
def robustness(curves: Mapping[str, Mapping[float, float]], measure: str) -> bytes:
    """A panel for each change: the score at each amount."""
    figure = Figure((9, 5), layout="tight")
    panels = figure.subplots(2, 3, sharey=True).ravel()
    for axes, (change, points) in zip(panels, curves.items(), strict=False):
        axes.plot(list(points), list(points.values()))
        axes.set(xlabel=change, ylim=(0, 1.02))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(axis="y", color="0.9")
    figure.supylabel(measure, size="medium")
    return _saved(figure, "png")


def _small_figure() -> Figure:
    figure = Figure((4.4, 3.2))
    figure.subplots_adjust(left=0.17, right=0.97, bottom=0.15, top=0.91)  # a layout engine would draw it twice
    return figure


def _saved(figure: Figure, kind: str) -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # such as a glyph that the font lacks
        figure.savefig(file, format=kind, dpi=100, metadata={"Date": None} if kind == "svg" else None)
    return file.getvalue()
