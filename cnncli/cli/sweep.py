from pathlib import Path
from typing import Annotated

import typer

from cnncli.cli.options import (
    AsFormat,
    Device,
    Format,
    Set,
    settings,
)
from cnncli.cli.printing import say, say_json
from cnncli.support.text import command, counted, table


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
