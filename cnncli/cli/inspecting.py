"""Commands that show what is in a config, the data, a model or the cache."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from cnncli.cli import options
from cnncli.cli.options import (
    UNREADABLE_INPUTS,
    AsFormat,
    AsListFormat,
    Device,
    Format,
    ListFormat,
    Model,
    Picture,
    Set,
    SetData,
    save_picture,
    say,
    say_json,
)
from cnncli.runs.folder import RUNS
from cnncli.runtime.errors import UserError, listed
from cnncli.support.progress import log
from cnncli.support.text import byte_size, csv_line, duration, table

Source = Annotated[
    str, typer.Argument(metavar="CONFIG_OR_DATA", help="A config, a run, or a folder or table of images.")
]
OneImage = Annotated[Path, typer.Argument(metavar="IMAGE", exists=True, dir_okay=False)]

_MOST_ON_THE_PAGE, _MOST_IN_THE_TERMINAL = 60, 3


def summary(
    source: Source,
    classes: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stands in for the data.")] = None,
    set_: Set = None,
    form: AsFormat = Format.text,
) -> None:
    """Show each layer's shape, parameters and cost."""
    from cnncli.api.describe import summary

    layers = summary(source, classes, overrides=set_ or ())
    parameters, multiply_adds = sum(row.parameters for row in layers), sum(row.multiply_adds for row in layers)
    if form is Format.json:
        return say_json({"layers": layers, "parameters": parameters, "multiply_adds": multiply_adds})
    rows = [
        [
            r.name,
            "x".join(map(str, r.shape)),
            f"{r.parameters:,}",
            "x".join(map(str, r.receptive_field or ["all"])),
            f"{r.multiply_adds:,}",
        ]
        for r in layers
    ]
    total = ["total", "", f"{parameters:,}", "", f"{multiply_adds:,}"]
    return say(table([["layer", "output", "parameters", "receptive field", "multiply-adds"], *rows, total]))


def preview(
    source: Source,
    out: Picture = None,
    count: Annotated[int, typer.Option(min=1, max=512, metavar="N", help="How many images.")] = 32,
    set_: Set = None,
    form: AsFormat = Format.text,
) -> None:
    """Draw training images as the network will see them."""
    from cnncli.api.describe import preview

    path = save_picture(preview(source, count, overrides=set_ or ()), out or RUNS / "preview.png")
    return say_json({"picture": path}) if form is Format.json else say(f"Wrote {path}.")


def check(
    source: Annotated[str, typer.Argument(metavar="DATA", help="A folder or table of images, or a config.")],
    labels: Annotated[bool, typer.Option(help="Look for wrong labels, which takes a pretrained model.")] = True,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The page of thumbnails.")] = RUNS / "check.html",
    exclude_list: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the files to leave out, for data.exclude.")
    ] = None,
    set_: SetData = None,
    device: Device = "auto",
    form: AsListFormat = ListFormat.text,
) -> None:
    """Find unreadable files, duplicates, leaks and wrong labels."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out must end in .html, and {out} does not.")
    from cnncli.analysis.check import KINDS, check
    from cnncli.reports.pages import render
    from cnncli.support import files

    found = check(source, overrides=set_ or (), labels=labels, device=device)
    files.write(out, render("check", title=f"Check of {source}", checkup=found, kinds=KINDS, most=_MOST_ON_THE_PAGE))
    if exclude_list:
        files.write(exclude_list, found.exclude_list())
    if form is ListFormat.json:
        say_json({**vars(found), "page": out})
    elif form is ListFormat.csv:
        options.begin_csv()
        rows = [(n, f.kind, path, f.detail) for n, f in enumerate(found.findings, 1) for path in f.paths or [""]]
        sys.stdout.writelines(map(csv_line, [("finding", "kind", "path", "detail"), *rows]))
    else:
        say(*found.sentences())
        for kind, (title, advice) in KINDS.items():
            if examples := [finding for finding in found.findings if finding.kind == kind][:_MOST_IN_THE_TERMINAL]:
                say(
                    "",
                    f"{title.capitalize()}. {advice}",
                    *(f"  {f.detail}: {listed(f.paths, 3)}".rstrip(": ") for f in examples),
                )
    log.info(f"Pictures are in {out}.")
    if any(finding.kind == "unreadable" for finding in found.findings):
        raise typer.Exit(UNREADABLE_INPUTS)


def explain(
    image: OneImage,
    model: Model = None,
    label: Annotated[str | None, typer.Option("--class", metavar="NAME", help="By default the likeliest.")] = None,
    out: Picture = None,
    form: AsFormat = Format.text,
) -> None:
    """Show where a model looked, and what its layers saw."""
    from cnncli.runs.opening import find_model

    stored = find_model(model)
    from cnncli.analysis.explain import explain

    found = explain(image, model=stored.file, label=label)
    path = save_picture(found.picture, out or stored.folder / f"explain-{image.stem}.png", image)
    if form is Format.json:
        grid = found.grid and {"layer": found.grid.layer, "values": found.grid.values.tolist()}
        return say_json(
            {**found.prediction.to_json(), "path": image, "explained": found.label, "grad_cam": grid, "picture": path}
        )
    return say(f"{image}: {found.label} {found.prediction.probabilities[found.label]:.1%}", f"Wrote {path}.")


def similar(
    image: OneImage,
    model: Model = None,
    top: Annotated[int, typer.Option(min=1, max=200, metavar="K", help="How many.")] = 8,
    out: Picture = None,
    device: Device = "auto",
    form: AsFormat = Format.text,
) -> None:
    """Find the training images that a model finds most alike."""
    from cnncli.runs.opening import find_model

    stored = find_model(model)
    from cnncli.analysis.similar import similar

    found = similar(image, model=stored.file, top=top, device=device)
    path = save_picture(found.picture, out or stored.folder / f"similar-{image.stem}.png", image)
    if form is Format.json:
        return say_json({"path": image, "similar": found.nearest, "picture": path})
    rows = [[f"{neighbour.similarity:.3f}", neighbour.label, neighbour.path] for neighbour in found.nearest]
    return say(table([["similarity", "label", "path"], *rows], left=(1, 2)), f"Wrote {path}.")


def runs(folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = RUNS, form: AsFormat = Format.text) -> None:
    """Compare runs."""
    from cnncli.api.runs import list_runs

    found = list_runs(folder)
    if form is Format.json:
        return say_json({"runs": found})
    if not found:
        return say(f"There are no runs under {folder}.")
    rows = [
        [
            r.run,
            r.state,
            r.epochs,
            duration(r.seconds),
            *("" if s is None else f"{s:.1%}" for s in (r.val, r.test)),
            listed((f"{key}={value}" for key, value in r.settings.items()), 6),
        ]
        for r in found
    ]
    return say(
        table([["run", "state", "epochs", "time", "val", "test", "settings that differ"], *rows], left=(0, 1, 6))
    )


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove the decoded images and features.")] = False,
    form: AsFormat = Format.text,
) -> None:
    """Show the cache's place and size, or clear it."""
    from cnncli.data.cache import cache_folder, cache_limit, cache_size, clear_cache

    before = cache_size()
    if clear:
        clear_cache()
    size = cache_size()
    if form is Format.json:
        return say_json({"path": cache_folder(), "bytes": size, "limit": cache_limit(), "freed": before - size})
    freed = f" Freed {byte_size(before - size)}." if clear else ""
    return say(
        cache_folder(),
        f"{byte_size(size)} of decoded images and features, under a limit of {byte_size(cache_limit())}.{freed}",
    )
