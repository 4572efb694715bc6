import sys
from pathlib import Path
from typing import Annotated

import typer

from cnncli.cli.options import (
    UNREADABLE_INPUTS,
    AsListFormat,
    Device,
    ListFormat,
    SetData,
)
from cnncli.cli.printing import begin_csv, say, say_json
from cnncli.runs.folder import RUNS
from cnncli.runtime.errors import UserError, listed
from cnncli.support.progress import log
from cnncli.support.text import csv_line

_MOST_IN_THE_TERMINAL = 3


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
    from cnncli.support import files

    found = check(source, overrides=set_ or (), labels=labels, device=device)
    files.write(out, found.page(f"Check of {source}"))
    if exclude_list:
        files.write(exclude_list, found.exclude_list())
    if form is ListFormat.json:
        say_json({**vars(found), "page": out})
    elif form is ListFormat.csv:
        begin_csv()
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
