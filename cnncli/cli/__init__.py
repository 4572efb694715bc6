"""The `cnn` command: a thin layer that parses options, calls a verb and prints its record.

Commands import their verbs as they run, so that `--help` and mistakes come back at once.
"""

import atexit
import errno
import gc
import io
import os
import sys
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from cnncli.cli import inspecting, making, using
from cnncli.runtime.errors import CnnError, UserError
from cnncli.support.progress import log, reporting

app = typer.Typer(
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
        with reporting():
            try:
                command(**options)
                sys.stdout.flush()
                return
            except KeyboardInterrupt as interrupt:
                message, status = str(interrupt) or "Stopped.", 130
            except CnnError as error:
                message, status = f"Error: {error}", 2 if isinstance(error, UserError) else 1
            except OSError as error:
                # The reader has had enough, as with `| head`. Windows calls that an invalid argument.
                if (
                    error.errno in (errno.EPIPE, errno.EINVAL if os.name == "nt" else errno.EPIPE)
                    and not error.filename
                ):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
                    return
                message, status = f"Error: {error.strerror or error}: {error.filename or ''}".rstrip(": "), 1
            log.error(message)
        raise typer.Exit(status)

    return run


for _command in (
    making.train,
    using.evaluate,
    using.predict,
    making.init,
    inspecting.summary,
    inspecting.preview,
    inspecting.check,
    inspecting.explain,
    inspecting.similar,
    using.export,
    making.sweep,
    inspecting.runs,
    inspecting.cache,
):
    app.command()(_with_exit_status(_command))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal's encoding lacks is no error
    # Imports make many objects and hardly any garbage. Sweeping them as they come, and at exit, is time lost.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    app(prog_name="cnn")
