"""HTML pages: single files that work offline."""

import base64
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from PIL import Image

from cnncli.layers.summary import LayerRow
from cnncli.reports.contact_sheets import encoded, thumbnail
from cnncli.runtime.card import Card
from cnncli.scoring.evaluation import Evaluation
from cnncli.scoring.metrics import most_confused
from cnncli.scoring.verdict import judge
from cnncli.support.text import printable

_MOST_CLASSES_IN_A_TABLE = 12


def report(
    name: str, evaluation: Evaluation, card: Card, layers: Sequence[LayerRow], history: Sequence[Mapping], config: str
) -> str:
    from cnncli.reports import charts  # Matplotlib is slow to import, and other pages do without

    scores = evaluation.scores
    is_small = len(card.classes) <= _MOST_CLASSES_IN_A_TABLE
    heat_map = None if is_small or not scores.confusion else charts.confusion(scores.confusion, card.classes)
    measures = ("loss", "accuracy") if len(history) > 1 else ()
    return render(
        "report",
        title=name,
        evaluation=evaluation,
        scores=scores,
        verdicts=judge(history, scores, "pretrained" in card.layers[0]) if history else [],
        curves=[_inline(charts.curve(history, measure), "svg+xml") for measure in measures],
        history=history,
        heat_map=heat_map and _inline(heat_map, "png"),
        confused=most_confused(scores.confusion or [], card.classes) if heat_map else [],
        calibration=_inline(charts.calibration(scores.reliability), "svg+xml"),
        card=card,
        layers=layers,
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
    environment.filters |= {"thumbnail": _thumbnail, "short": lambda path: printable("/".join(Path(path).parts[-3:]))}
    return environment.get_template(f"{template}.html.jinja").render(values)


def _thumbnail(path: str, levels: tuple[float, float] | None = None) -> str:
    return _inline(encoded(Image.fromarray(thumbnail(path, 160, levels)), "jpeg"), "jpeg")


def _inline(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _keys(text: str) -> Markup:
    return Markup(re.sub("`(.*?)`", r"<code>\1</code>", str(escape(text))))
