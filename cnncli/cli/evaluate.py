from pathlib import Path
from typing import Annotated

import typer

from cnncli.cli import options
from cnncli.cli.options import (
    UNREADABLE_INPUTS,
    AsFormat,
    Device,
    Format,
    MinConfidence,
    Model,
    SetData,
    Threshold,
    Tta,
)
from cnncli.cli.printing import say, say_json
from cnncli.runtime.errors import UserError
from cnncli.support.progress import log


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
    from cnncli.analysis.evaluate import evaluate
    from cnncli.cli import scores
    from cnncli.runs.model import find_model
    from cnncli.runs.report import write_report
    from cnncli.support import files

    if out and not (report or robustness):
        raise UserError("--out names the file for --report or --robustness. For a row for each image, use --csv.")
    opened = find_model(model, device)
    result = evaluate(
        data,
        model=opened,
        split=split,
        overrides=set_ or (),
        min_confidence=min_confidence,
        thresholds=options.thresholds(threshold, opened.card.task),
        tta=tta,
    )
    text, fields, written = scores.evaluation_text(result, by_threshold), result.to_json(by_threshold), {}
    if robustness:
        from cnncli.analysis.robustness import robustness as measure

        fields["robustness"] = found = measure(result, opened, tta)
        written["chart"] = chart = out.with_suffix(".png") if out else opened.folder / "robustness.png"
        files.write(chart, found.chart())
        text += "\n\n" + scores.robustness_text(found)
    if report:
        written["report"] = page = out.with_suffix(".html") if out else opened.folder / "evaluation.html"
        write_report(opened, result, page)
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
