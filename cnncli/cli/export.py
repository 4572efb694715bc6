from pathlib import Path
from typing import Annotated

import typer

from cnncli.cli.options import (
    AlwaysAnswer,
    AsFormat,
    Force,
    Format,
    MinConfidence,
    Model,
    Threshold,
)
from cnncli.cli.printing import say, say_json
from cnncli.runtime.errors import UserError
from cnncli.support.text import table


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
        float | None,
        typer.Option(min=0, metavar="POINTS", help="The most accuracy that int8 may lose; by default 1, or one image."),
    ] = None,
    min_confidence: MinConfidence = None,
    threshold: Threshold = None,
    always_answer: AlwaysAnswer = None,
    images: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Images to check on, in place of the run's.")
    ] = None,
    force: Force = False,
    form: AsFormat = Format.text,
) -> None:
    """Write the model as ONNX, checked against torch. It stores any rules for answering that are given."""
    if max_drop is not None and not int8:
        raise UserError("--max-drop applies to --int8 only.")
    from cnncli.api.export import export
    from cnncli.runs.model import find_model

    found = find_model(model, "cpu")
    result = export(
        found,
        out=out,
        bundle=bundle,
        int8=int8,
        max_drop=max_drop,
        min_confidence=min_confidence,
        thresholds=found.card.task.parse_thresholds(threshold or ()),
        always_answer=bool(always_answer),
        images=images,
        force=force,
    )
    if form is Format.json:
        return say_json(result)
    if (gap := result.difference) is not None:
        say(f"The 32-bit export differs from torch by at most {gap:.1e} on {result.checked_images} images.")
    if result.fp32 and result.int8:
        rows = [["fp32", *result.fp32.cells()], ["int8", *result.int8.cells()]]
        say(table([["", "size", "images/s", f"score on {result.scored_images:,} held-out images"], *rows]))
    return say(f"Wrote {bundle or result.path}.")
