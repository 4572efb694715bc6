"""HTML pages: single files that work offline."""

import base64
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from PIL import Image

from cnncli.layers.summary import LayerRow
from cnncli.reports.contact_sheets import encoded, thumbnail
from cnncli.reports.drawing import network_svg
from cnncli.runtime.card import Card
from cnncli.runtime.pixels import Preprocessing, Source
from cnncli.scoring.evaluation import Evaluation
from cnncli.scoring.metrics import rarer_class, span
from cnncli.scoring.verdict import Verdict
from cnncli.support.text import printable

_MOST_CLASSES_IN_A_TABLE = 12
_MOST_CURVES, _MOST_GROUPS = 6, 200


class Lead(NamedTuple):
    """What stands under the figure at the top of a report."""

    sentences: list[str]
    verdicts: list[Verdict]


def report(
    name: str,
    evaluation: Evaluation,
    lead: Lead,
    card: Card,
    layers: Sequence[LayerRow],
    history: Sequence[Mapping],
    config: str,
) -> str:
    from cnncli.reports import charts  # Matplotlib is slow to import, and other pages do without

    scores = evaluation.scores
    is_small = len(card.classes) <= _MOST_CLASSES_IN_A_TABLE
    heat_map = None if is_small or not scores.confusion else charts.confusion(scores.confusion, card.classes)
    measures = ("loss", "accuracy") if len(history) > 1 else ()
    ranked = sorted((c.auc, name) for name, c in scores.per_class.items() if c.auc is not None)
    shown = (
        [rarer_class(scores)]
        if len(card.classes) == 2 and scores.map is None
        else [name for _, name in ranked[:_MOST_CURVES]]
    )
    curves = {name: curve for name in shown if (curve := evaluation.roc(name))}
    return render(
        "report",
        title=name,
        evaluation=evaluation,
        scores=scores,
        lead=lead,
        roc=_inline(charts.roc(curves), "svg+xml") if curves else None,
        named_groups=sorted(evaluation.per_group.items(), key=lambda item: item[1].accuracy)[:_MOST_GROUPS],
        curves=[_inline(charts.curve(history, measure), "svg+xml") for measure in measures],
        history=history,
        heat_map=heat_map and _inline(heat_map, "png"),
        confused=[] if is_small else (scores.confused or [])[:20],
        calibration=_inline(charts.calibration(scores.reliability), "svg+xml"),
        card=card,
        layers=layers,
        drawing=_inline(network_svg(layers).encode(), "svg+xml") if layers else None,
        config=config,
    )


def render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader(__package__ or "", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": "{:.1%}".format, "count": "{:,}".format, "keys": _keys, "name": printable}
    environment.filters["span"] = span
    environment.filters |= {"thumbnail": _thumbnail, "short": lambda path: printable("/".join(Path(path).parts[-3:]))}
    return environment.get_template(f"{template}.html.jinja").render(values)


def _thumbnail(source: Source, preprocessing: Preprocessing) -> str:
    return _inline(encoded(Image.fromarray(thumbnail(source, 160, preprocessing)), "jpeg"), "jpeg")


def _inline(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _keys(text: str) -> Markup:
    return Markup(re.sub("`(.*?)`", r"<code>\1</code>", str(escape(text))))
