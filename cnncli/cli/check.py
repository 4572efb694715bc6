from pathlib import Path
from typing import Annotated

import typer

from cnncli.cli.options import (
    UNREADABLE_INPUTS,
    AsListFormat,
    Device,
    Force,
    ListFormat,
    SetData,
    one_or_several,
)
from cnncli.cli.printing import say, say_csv, say_json
from cnncli.runs.folder import RUNS
from cnncli.runtime.errors import listed
from cnncli.support.outputs import Output, write_all
from cnncli.support.progress import log

_MOST_IN_THE_TERMINAL = 3


def check(
    sources: Annotated[list[str], typer.Argument(metavar="DATA...", help="Folders or tables of images, or a config.")],
    labels: Annotated[bool, typer.Option(help="Look for wrong labels, which takes a pretrained model.")] = True,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The page of thumbnails.")] = RUNS / "check.html",
    exclude_list: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the files to leave out, for data.exclude.")
    ] = None,
    set_: SetData = None,
    device: Device = "auto",
    force: Force = False,
    form: AsListFormat = ListFormat.text,
) -> None:
    """Find unreadable files, duplicates, leaks and wrong labels."""
    page = Output(out, "page of findings", force, (".html", ".htm"))
    listing = Output(exclude_list, "exclude list", force) if exclude_list else None
    from cnncli.analysis.check import KINDS, check

    found = check(one_or_several(sources), overrides=set_ or (), labels=labels, device=device)
    write_all({page: found.page(f"Check of {listed(sources)}")} | ({listing: found.exclude_list()} if listing else {}))
    if form is ListFormat.json:
        say_json({**found.to_json(), "page": out})
    elif form is ListFormat.csv:
        rows = [(n, f.kind, path, f.detail) for n, f in enumerate(found.findings, 1) for path in f.paths or [""]]
        say_csv([("finding", "kind", "path", "detail"), *rows])
    else:
        logged = found.reading.not_used()  # as every command does when it reads data
        say(*(sentence for sentence in found.sentences() if sentence not in logged))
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
