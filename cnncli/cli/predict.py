import sys
from functools import partial
from io import BufferedIOBase
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from cnncli.cli.options import (
    UNREADABLE_INPUTS,
    AlwaysAnswer,
    AsListFormat,
    Device,
    Force,
    ListFormat,
    MinConfidence,
    Model,
    Threshold,
    Tta,
)
from cnncli.cli.printing import say, say_csv, say_json
from cnncli.runtime.errors import UserError
from cnncli.support.progress import Progress, log
from cnncli.support.text import printable

if TYPE_CHECKING:
    from cnncli.runtime.card import Card
    from cnncli.runtime.prediction import Prediction


def predict(
    images: Annotated[
        list[str], typer.Argument(metavar="IMAGE...", help="Files, folders or globs; or - for paths on stdin.")
    ],
    model: Model = None,
    top: Annotated[int | None, typer.Option(min=1, metavar="K", help="Give the K likeliest classes.")] = None,
    min_confidence: MinConfidence = None,
    threshold: Threshold = None,
    always_answer: AlwaysAnswer = None,
    tta: Tta = False,
    watch: Annotated[bool, typer.Option("--watch", help="Go on answering files as they arrive in the folder.")] = False,
    copy_to: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Sort copies into a folder for each class.")
    ] = None,
    embeddings: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the embeddings too (.npz).")] = None,
    force: Force = False,
    batch_size: Annotated[int | None, typer.Option(min=1, metavar="N", help="Images in one pass.")] = None,
    device: Device = "auto",
    form: AsListFormat = ListFormat.text,
) -> None:
    """Name what images show."""
    from cnncli.api import streams
    from cnncli.api.predict import EmbeddingsFile, copy_sorted, gather_images
    from cnncli.runs.model import find_model

    if "-" in images and len(images) > 1:
        raise UserError("- reads paths from stdin, and must be the only input.")
    if watch and embeddings:
        raise UserError("--embeddings is written at the end, and --watch never ends.")
    predictor, saved = find_model(model, device), EmbeddingsFile(embeddings, force) if embeddings else None
    card, failures, count = predictor.card, 0, None
    thresholds = card.task.parse_thresholds(threshold or ())
    stream = partial(
        predictor.stream,
        min_confidence=min_confidence,
        thresholds=thresholds,
        always_answer=always_answer,
        tta=tta,
        batch_size=batch_size,
        embed=saved is not None,
    )
    if watch:
        answers = streams.watch(stream, images, skip=copy_to)
    elif images == ["-"]:
        answers = streams.answer_lines(stream, cast(BufferedIOBase, sys.stdin.buffer), is_protected=saved is not None)
    else:
        paths, count = gather_images(predictor, images, skip=copy_to)
        answers = stream(paths)
    if form is ListFormat.csv:
        say_csv([_csv_header(card, top)])
    # On a terminal the results themselves show the progress, and a bar would tear through them.
    has_bar = not (sys.stdout.isatty() or count == 1 or watch or images == ["-"])
    with Progress("Predicting", count, is_wanted=has_bar) as progress:
        for answer in answers:
            if form is ListFormat.json:
                say_json(answer.to_json(top))
            elif form is ListFormat.csv:
                say_csv([_csv_row(answer, card, top)])
            else:
                say(_line(answer, top))
            if copy_to:
                copy_sorted(answer, copy_to)
            if saved:
                saved.add(answer)
            failures += answer.error is not None
            progress.advance()
    if saved:
        saved.write()
    if failures:
        log.warning(f"{failures:,} of {progress.done:,} could not be read.")
        raise typer.Exit(UNREADABLE_INPUTS)


def _line(answer: "Prediction", top: int | None) -> str:
    def shares(names: Any) -> str:
        return ", ".join(f"{name} {answer.probabilities[name]:.1%}" for name in names)

    if answer.error is not None:
        words = f"unreadable ({answer.error})"
    elif answer.unfamiliar:  # its likeliest class would read as an answer, so only --top shows it
        words = f"unfamiliar ({shares(answer.top(top)) if top else 'unlike the images that the model learned from'})"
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
    return ["path", *(["labels"] if card.multi_label else ["label", "confidence"]), *shares, "unfamiliar", "error"]


def _csv_row(answer: "Prediction", card: "Card", top: int | None) -> list[Any]:
    if answer.error is not None:
        return [answer.path, *[""] * (len(_csv_header(card, top)) - 2), answer.error]
    said = [answer.label, answer.confidence] if answer.labels is None else [";".join(answer.labels)]
    shares = [cell for pair in answer.top(top).items() for cell in pair] if top else answer.probabilities.values()
    cells = answer.path, *said, *shares, str(answer.unfamiliar).lower(), ""
    return [round(cell, 6) if isinstance(cell, float) else cell for cell in cells]
