import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cnncli.cli.options import (
    UNREADABLE_INPUTS,
    AsListFormat,
    Device,
    ListFormat,
    MinConfidence,
    Model,
    Threshold,
    Tta,
)
from cnncli.cli.printing import say, say_csv, say_json
from cnncli.support.progress import Progress, log
from cnncli.support.text import printable

if TYPE_CHECKING:
    from cnncli.runtime.card import Card
    from cnncli.runtime.prediction import Prediction


def predict(
    images: Annotated[list[str], typer.Argument(metavar="IMAGE...", help="Files, folders or globs.")],
    model: Model = None,
    top: Annotated[int | None, typer.Option(min=1, metavar="K", help="Give the K likeliest classes.")] = None,
    min_confidence: MinConfidence = 0.0,
    threshold: Threshold = None,
    tta: Tta = False,
    copy_to: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Sort copies into a folder for each class.")
    ] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, metavar="N", help="Images in one pass.")] = None,
    device: Device = "auto",
    form: AsListFormat = ListFormat.text,
) -> None:
    """Name what images show."""
    from cnncli.api.predict import copy_sorted, gather_images
    from cnncli.runs.model import find_model

    predictor = find_model(model, device)
    paths, count = gather_images(predictor, images, skip=copy_to)
    card, failures = predictor.card, 0
    thresholds = card.task.parse_thresholds(threshold or ())
    answers = predictor.stream(
        paths, min_confidence=min_confidence, thresholds=thresholds, tta=tta, batch_size=batch_size
    )
    if form is ListFormat.csv:
        say_csv([_csv_header(card, top)])
    # On a terminal the results themselves show the progress, and a bar would tear through them.
    with Progress("Predicting", count, is_wanted=count != 1 and not sys.stdout.isatty()) as progress:
        for answer in answers:
            if form is ListFormat.json:
                say_json(answer.to_json(top))
            elif form is ListFormat.csv:
                say_csv([_csv_row(answer, card, top)])
            else:
                say(_line(answer, top))
            if copy_to:
                copy_sorted(answer, copy_to)
            failures += answer.error is not None
            progress.advance()
    if failures:
        log.warning(f"{failures:,} of {progress.done:,} could not be read.")
        raise typer.Exit(UNREADABLE_INPUTS)


def _line(answer: "Prediction", top: int | None) -> str:
    def shares(names: Any) -> str:
        return ", ".join(f"{name} {answer.probabilities[name]:.1%}" for name in names)

    if answer.error is not None:
        words = f"unreadable ({answer.error})"
    elif answer.labels is not None:
        words = shares(answer.labels) or "no label"
        words += (
            f" ({shares(rest)})" if top and (rest := [n for n in answer.top(top) if n not in answer.labels]) else ""
        )
    elif answer.label is None:
        words = f"unsure ({shares(answer.top(top or 1))})"
    else:
        words = shares(list(dict.fromkeys([answer.label, *answer.top(top or 1)]))[: top or 1])
    return printable(f"{answer.path}: {words}")


def _csv_header(card: "Card", top: int | None) -> list[str]:
    ranks = range(1, min(top, len(card.classes)) + 1) if top else ()
    shares = [f"{kind}_{rank}" for rank in ranks for kind in ("class", "p")] or [f"p_{name}" for name in card.classes]
    return ["path", *(["labels"] if card.multi_label else ["label", "confidence"]), *shares, "error"]


def _csv_row(answer: "Prediction", card: "Card", top: int | None) -> list[Any]:
    if answer.error is not None:
        return [answer.path, *[""] * (len(_csv_header(card, top)) - 2), answer.error]
    said = [answer.label, answer.confidence] if answer.labels is None else [";".join(answer.labels)]
    shares = [cell for pair in answer.top(top).items() for cell in pair] if top else answer.probabilities.values()
    return [round(cell, 6) if isinstance(cell, float) else cell for cell in (answer.path, *said, *shares, "")]
