"""Commands that put a trained model to work."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cnncli.cli import options
from cnncli.cli.options import (
    UNREADABLE_INPUTS,
    AsFormat,
    AsListFormat,
    Device,
    Format,
    ListFormat,
    MinConfidence,
    Model,
    SetData,
    Threshold,
    Tta,
    say,
    say_json,
)
from cnncli.runtime.errors import UserError
from cnncli.support.progress import Progress, log
from cnncli.support.text import byte_size, csv_line, printable, table

if TYPE_CHECKING:
    from cnncli.runtime.card import Card
    from cnncli.runtime.decision import Prediction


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
    from cnncli.api.predict import copy_sorted, open_job

    predictor, paths, count = open_job(images, model, device, skip=copy_to)
    card, failures = predictor.card, 0
    thresholds = options.thresholds(threshold, card.classes, card.multi_label)
    answers = predictor.stream(
        paths, min_confidence=min_confidence, thresholds=thresholds, tta=tta, batch_size=batch_size
    )
    if form is ListFormat.csv:
        options.begin_csv()
        sys.stdout.write(csv_line(_csv_header(card, top)))
    # On a terminal the results themselves show the progress, and a bar would tear through them.
    with Progress("Predicting", count, is_wanted=count != 1 and not sys.stdout.isatty()) as progress:
        for answer in answers:
            if form is ListFormat.json:
                say_json(answer.to_json(top))
            else:
                sys.stdout.write(
                    csv_line(_csv_row(answer, card, top)) if form is ListFormat.csv else _line(answer, top)
                )
            sys.stdout.flush()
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
    return printable(f"{answer.path}: {words}") + "\n"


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


def evaluate(
    data: Annotated[
        str | None, typer.Argument(metavar="[DATA]", help="A folder or table; by default the run's own split.")
    ] = None,
    model: Model = None,
    split: Annotated[str | None, typer.Option(metavar="NAME", help="train, val or test.")] = None,
    min_confidence: MinConfidence = 0.0,
    threshold: Threshold = None,
    by_threshold: Annotated[
        list[str] | None, typer.Option(metavar="CLASS", help="Show precision and recall by threshold.")
    ] = None,
    tta: Tta = False,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a row for each image.")] = None,
    report: Annotated[bool, typer.Option("--report", help="Write an HTML report.")] = False,
    robustness: Annotated[
        bool, typer.Option("--robustness", help="Score under rotation, lighting, blur, shift and zoom.")
    ] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where the report or the robustness chart goes.")
    ] = None,
    set_: SetData = None,
    device: Device = "auto",
    form: AsFormat = Format.text,
) -> None:
    """Score a model on labelled images."""
    from cnncli.analysis.evaluate import evaluate, write_report
    from cnncli.api.predict import load
    from cnncli.cli import scores
    from cnncli.runs.opening import find_model
    from cnncli.support import files

    if out and not (report or robustness):
        raise UserError("--out names the file for --report or --robustness. For a row for each image, use --csv.")
    stored = find_model(model)
    predictor = load(stored.file, device=device) if threshold or robustness else None
    thresholds = options.thresholds(threshold, predictor.classes, predictor.card.multi_label) if predictor else None
    result = evaluate(
        data,
        model=stored.file,
        split=split,
        overrides=set_ or (),
        min_confidence=min_confidence,
        thresholds=thresholds,
        tta=tta,
        device=device,
    )
    text, fields, written = scores.evaluation_text(result, by_threshold), result.to_json(by_threshold), {}
    if robustness and predictor:
        from cnncli.analysis.robustness import robustness as measure
        from cnncli.reports import charts

        fields["robustness"] = found = measure(result, predictor, tta)
        written["chart"] = chart = out.with_suffix(".png") if out else stored.folder / "robustness.png"
        curves = {f"{name} ({curve.unit})": curve.scores for name, curve in found.curves.items()}
        files.write(chart, charts.robustness(curves, found.measure))
        text += "\n\n" + scores.robustness_text(found)
    if report:
        written["report"] = write_report(result, stored, out and out.with_suffix(".html"))
    if csv:
        if data and csv.exists() and Path(data).exists() and csv.samefile(data):
            raise UserError(f"--csv would overwrite the labels in {data}.")
        files.write(csv, result.to_csv())
        written["csv"] = csv
    if form is Format.json:
        say_json(fields | written)
    else:
        say(text)
    for kind, path in written.items():
        log.info(f"Wrote the {kind} to {path}.")
    if result.skipped:
        raise typer.Exit(UNREADABLE_INPUTS)


def export(
    model: Model = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The ONNX file. By default beside the weights.")
    ] = None,
    bundle: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new folder that predicts without torch.")
    ] = None,
    int8: Annotated[bool, typer.Option("--int8", help="Quantise to 8 bits: smaller, and mostly faster.")] = False,
    max_drop: Annotated[
        float | None, typer.Option(min=0, metavar="POINTS", help="The most accuracy that int8 may lose; by default 1.")
    ] = None,
    images: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Images to check on, in place of the run's.")
    ] = None,
    form: AsFormat = Format.text,
) -> None:
    """Write the model as ONNX, checked against torch."""
    if max_drop is not None and not int8:
        raise UserError("--max-drop applies to --int8 only.")
    from cnncli.api.export import export

    result = export(
        model, out=out, bundle=bundle, int8=int8, max_drop=1.0 if max_drop is None else max_drop, images=images
    )
    if form is Format.json:
        return say_json(result)
    say(f"The 32-bit export differs from torch by at most {result.difference:.1e} on {result.checked_images} images.")
    if result.fp32 and result.int8:
        both = {"fp32": result.fp32, "int8": result.int8}
        rows = [[name, byte_size(m.bytes), f"{m.images_per_second:,.0f}", f"{m.score:.1%}"] for name, m in both.items()]
        say(table([["", "size", "images/s", f"score on {result.scored_images:,} held-out images"], *rows]))
    return say(f"Wrote {bundle or result.path}.")
