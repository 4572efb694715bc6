"""Commands that make a config or a model."""

from pathlib import Path
from typing import Annotated

import typer

from cnncli.cli.options import AsFormat, Device, Format, Set, Time, say, say_json, settings
from cnncli.runtime.errors import UserError
from cnncli.support import machine
from cnncli.support.text import command, counted, duration, table


def train(
    source: Annotated[
        str | None, typer.Argument(metavar="CONFIG_OR_DATA", help="A YAML config, or a folder or table of images.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN", help="The run's folder. By default a new one under runs/.")
    ] = None,
    set_: Set = None,
    time: Time = None,
    resume: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Go on with a run, or extend it with --set train.epochs=N.")
    ] = None,
    start_from: Annotated[
        Path | None,
        typer.Option("--from", metavar="RUN", help="Start from an earlier run's settings, weights and split."),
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
    overrides = settings(set_, train_time=time)
    if folds:
        if source is None or start_from or processes > 1 or machine.rank() is not None:
            raise UserError("--folds takes a config or data, in one process, without --from.")
        from cnncli.api.folds import cross_validate

        result = cross_validate(
            source, folds, out=resume or out, overrides=overrides, device=device, resume=bool(resume)
        )
        if form is Format.json:
            return say_json(result.to_json())
        spread = result.spread()
        rows = [
            [number, fold["images"], *(f"{fold[name]:.1%}" for name in spread)]
            for number, fold in enumerate(result.folds, 1)
        ]
        rows += [[key, "", *(f"{figures[key]:.1%}" for figures in spread.values())] for key in ("mean", "std")]
        return say(
            table([["fold", "images", *(name.replace("_", " ") for name in spread)], *rows]),
            "",
            "For a model to use, train once more without --folds.",
        )

    from cnncli.api.train import train

    run = train(
        source, out=out, overrides=overrides, resume=resume, start_from=start_from, device=device, processes=processes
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


def init(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A folder or table of images.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The config to write.")] = Path("config.yaml"),
    scratch: Annotated[bool, typer.Option("--scratch", help="A stack of layers, not a pretrained backbone.")] = False,
    set_: Set = None,
    time: Time = None,
    device: Device = "auto",
    form: AsFormat = Format.text,
) -> None:
    """Write a commented config that suits the data."""
    from cnncli.api.init import init

    path = init(data, out, scratch=scratch, overrides=settings(set_, train_time=time), device=device)
    if form is Format.json:
        return say_json({"config": path})
    return say(f"Wrote {path}. Next:", f"  {command('cnn', 'train', path)}")


def sweep(
    source: Annotated[
        str, typer.Argument(metavar="CONFIG_OR_DATA", help="A config, with or without a `sweep` section.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The sweep's folder. Name it again to go on, or to add a worker.")
    ] = None,
    trials: Annotated[int | None, typer.Option(min=1, metavar="N", help="Trials in all; by default 20.")] = None,
    time: Annotated[str | None, typer.Option("--time", metavar="TIME", help="Start no trial after this long.")] = None,
    storage: Annotated[str | None, typer.Option(metavar="URL", help="An Optuna database, in place of a file.")] = None,
    set_: Set = None,
    device: Device = "auto",
    form: AsFormat = Format.text,
) -> None:
    """Search for better settings."""
    from cnncli.api.sweep import sweep

    result = sweep(
        source, out=out, overrides=settings(set_, sweep_trials=trials, sweep_time=time), storage=storage, device=device
    )
    if form is Format.json:
        return say_json(result)
    keys = list({key: None for trial in result.trials for key in trial.settings})
    rows = [
        [
            t.number,
            t.state,
            "" if t.score is None else f"{t.score:.1%}",
            *(t.settings.get(key, "as given") for key in keys),
        ]
        for t in result.trials
    ]
    return say(
        table([["trial", "state", "val score", *keys], *rows], left=(1,)),
        "",
        f"The best of {counted(len(rows), 'trial')} is flattered by being picked. Train it, and go by its test score:",
        f"  {command('cnn', 'train', result.best_config)}",
        f"  {command('tensorboard', '--logdir', result.path)}",
    )
