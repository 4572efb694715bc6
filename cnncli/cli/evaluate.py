from pathlib import Path
from typing import Annotated

import typer

from cnncli.cli.options import (
    UNREADABLE_INPUTS,
    AsFormat,
    Device,
    Force,
    Format,
    MinConfidence,
    Model,
    SetData,
    Threshold,
    Tta,
)
from cnncli.cli.printing import say, say_json
from cnncli.runtime.errors import UserError
from cnncli.runtime.seal import CSV_KIND
from cnncli.support.outputs import Output, write_all
from cnncli.support.progress import log
from cnncli.support.text import csv_line


def evaluate(
    data: Annotated[
        str | None, typer.Argument(metavar="[DATA]", help="A folder or table; by default the run's own split.")
    ] = None,
    model: Model = None,
    split: Annotated[str | None, typer.Option(metavar="NAME", help="train, val or test.")] = None,
    min_confidence: MinConfidence = None,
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
    force: Force = False,
    form: AsFormat = Format.text,
) -> None:
    """Score a model on labelled images."""
    from cnncli.analysis.evaluate import evaluate
    from cnncli.cli import scores
    from cnncli.runs.model import find_model
    from cnncli.runs.report import report_page

    if out and not (report or robustness):
        raise UserError("--out names the file for --report or --robustness. For a row for each image, use --csv.")
    opened = find_model(model, device)
    page, chart, rows = _outputs(opened.folder, out, report, robustness, csv, force)
    result = evaluate(
        data,
        model=opened,
        split=split,
        overrides=set_ or (),
        min_confidence=min_confidence,
        thresholds=opened.card.task.parse_thresholds(threshold or ()),
        tta=tta,
    )
    text, fields = scores.evaluation_text(result, by_threshold), result.to_json(by_threshold)
    contents: dict[Output, str | bytes] = {}
    if chart:
        from cnncli.analysis.robustness import robustness as measure

        fields["robustness"] = found = measure(result, opened, tta)
        contents[chart], text = found.chart(), f"{text}\n\n{scores.robustness_text(found)}"
    contents |= {page: report_page(opened, result)} if page else {}
    contents |= {rows: _with_room_for_seal(result.rows())} if rows else {}
    write_all(contents)
    written = {output.kind: output.path for output in contents}
    if form is Format.json:
        say_json(fields | written)
    else:
        say(text)
    for kind, path in written.items():
        log.info(f"Wrote the {kind} to {path}.")
    if result.skipped:
        raise typer.Exit(UNREADABLE_INPUTS)


def _outputs(
    folder: Path, out: Path | None, report: bool, robustness: bool, csv: Path | None, force: bool
) -> tuple[Output | None, Output | None, Output | None]:
    """The report, the chart and the CSV file. With both of the first two, `out` names the one whose suffix it has."""
    names_chart = out is not None and robustness and (not report or out.suffix.lower() == ".png")
    page = out if out and not names_chart else folder / "evaluation.html"
    chart = out if out and names_chart else folder / "robustness.png"
    return (
        Output(page, "report", force, (".html", ".htm")) if report else None,
        Output(chart, "chart", force, (".png",)) if robustness else None,
        Output(csv, CSV_KIND, force) if csv else None,
    )


def _with_room_for_seal(table: list[list[object]]) -> str:
    """CSV with one more column, which is empty until the seal completes its last cell."""
    header, *rows = table
    return "".join(map(csv_line, [[*header, "checksum"], *([*row, ""] for row in rows)])).removesuffix("\n")
