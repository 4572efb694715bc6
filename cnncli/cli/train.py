from pathlib import Path
from typing import Annotated

import typer

from cnncli.cli.options import (
    AsFormat,
    Backbone,
    Device,
    Format,
    Set,
    Time,
    one_or_several,
    settings,
)
from cnncli.cli.printing import say, say_json
from cnncli.runtime.errors import UserError
from cnncli.support import machine
from cnncli.support.text import command, duration


def train(
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="CONFIG_OR_DATA...", help="A YAML config, or folders or tables of images."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN", help="The run's folder. By default a new one under runs/.")
    ] = None,
    set_: Set = None,
    time: Time = None,
    backbone: Backbone = None,
    resume: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Go on with a run, or extend it with --set train.epochs=N.")
    ] = None,
    start_from: Annotated[
        Path | None,
        typer.Option("--from", metavar="RUN", help="Start from an earlier run's settings, weights and split."),
    ] = None,
    teacher: Annotated[
        Path | None,
        typer.Option(metavar="RUN", help="Distil this run into a small, fast model, or into the config's network."),
    ] = None,
    folds: Annotated[
        int | None, typer.Option(min=2, metavar="N", help="Cross-validate: train N times, and give mean and spread.")
    ] = None,
    device: Device = "auto",
    processes: Annotated[
        int, typer.Option(min=1, metavar="N", help="Train in N local processes, one for each GPU.")
    ] = 1,
    form: AsFormat = Format.text,
) -> None:
    """Train a classifier from a config, or straight from images."""
    source = one_or_several(sources) if sources else None
    overrides = settings(set_, backbone, train_time=time)
    if folds:
        if source is None or start_from or teacher or processes > 1 or machine.rank() is not None:
            raise UserError("--folds takes a config or data, in one process, without --from or --teacher.")
        if resume and out and out != resume:
            raise UserError("--resume goes on in the folds' own folder, so it takes no other --out.")
        from cnncli.api.folds import cross_validate
        from cnncli.cli.scores import folds_text

        result = cross_validate(
            source, folds, out=resume or out, overrides=overrides, device=device, resume=bool(resume)
        )
        if form is Format.json:
            return say_json(result.to_json())
        return say(folds_text(result))

    from cnncli.api.train import train

    run = train(
        source,
        out=out,
        overrides=overrides,
        resume=resume,
        start_from=start_from,
        teacher=teacher,
        device=device,
        processes=processes,
    )
    if machine.rank():
        return None
    scores = run.result
    if form is Format.json:
        return say_json({"run": str(run), **scores})
    kept = (
        f"epoch {scores['best_epoch']} of {scores['epochs']}"
        if scores["best_epoch"]
        else "the head on the frozen backbone"
    )
    return say(
        *scores["summary"],
        f"Kept {kept}, after {duration(scores['seconds'])}: {run.model_file}",
        f"Report: {run.report_file}",
        "Next:",
        f"  {command('cnn', 'predict', 'IMAGE', '--model', run)}",
        f"  {command('cnn', 'evaluate', '--model', run)}",
        f"  {command('tensorboard', '--logdir', run.path.parent)}",
    )
