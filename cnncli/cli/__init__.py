"""The `cnn` command: a thin layer that parses options, calls the API and prints its record.

Commands import the API as they run, so that `--help` and mistakes come back at once.
"""

import atexit
import gc
import io
import os
import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from itertools import chain
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from cnncli.cli.printing import ReaderGone
from cnncli.runtime.errors import CnnError, UserError
from cnncli.support.outputs import protecting_inputs
from cnncli.support.progress import log, reporting

# The way from a heap of photos to a model at work. Each command is the function of its name in the module of its name.
_STAGES = {
    "1. Label and check the images": ["label", "check", "preview"],
    "2. Train": ["train", "init", "summary", "sweep"],
    "3. Judge the model": ["evaluate", "compare", "explain", "similar", "runs"],
    "4. Put it to work": ["predict", "serve", "export"],
    "Housekeeping": ["cache"],
}


class _Group(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for stage, names in _STAGES.items():
            with formatter.section(stage):
                formatter.write_dl([(name.ljust(8), self.commands[name].get_short_help_str(80)) for name in names])


app = typer.Typer(
    cls=_Group,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"cnn {version('cnncli')}")
        raise typer.Exit


@app.callback()
def _cnn(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """From a folder of labelled images to a classifier that you can trust. Start with: cnn train photos/"""


def _with_exit_status(command: Callable[..., None]) -> Callable[..., None]:
    """A failure that the product foresaw becomes a message and a status, with no traceback."""

    @wraps(command)
    def run(**options: Any) -> None:
        with reporting(), protecting_inputs():
            try:
                command(**options)
                return
            except ReaderGone:
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail too
                return
            except KeyboardInterrupt as interrupt:
                message, status = str(interrupt) or "Stopped.", 130
            except CnnError as error:
                message, status = f"Error: {error}", 2 if isinstance(error, UserError) else 1
            except OSError as error:
                message, status = f"Error: {error.strerror or error}: {error.filename or ''}".rstrip(": "), 1
            log.error(message)
        raise typer.Exit(status)

    return run


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if sum(word.partition("=")[0] == "--model" for word in args) > 1:  # the parser would keep the last in silence
            ctx.fail("--model is given twice. To compare two models: cnn compare RUN RUN")
        return super().parse_args(ctx, args)


for _name in chain(*_STAGES.values()):
    app.command(cls=_Command)(_with_exit_status(getattr(import_module(f"cnncli.cli.{_name}"), _name)))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal's encoding lacks is no error
    # Imports make many objects and hardly any garbage. Sweeping them as they come, and at exit, is time lost.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    app(prog_name="cnn")
