"""Answering images that keep coming: paths from a pipe, and files that arrive in a folder."""

import io
import os
import signal
import sys
import time
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cnncli.data.tree import read_tree
from cnncli.runtime.errors import UserError
from cnncli.runtime.prediction import Prediction
from cnncli.support.outputs import protect
from cnncli.support.progress import log

Stream = Callable[[Iterable[str]], Iterable[Prediction]]  # `Model.stream`, with its rules set

_POLL_SECONDS = 0.2
_SETTLED_SECONDS = 0.5  # unchanged for this long, a file is tried
_DAMAGED_SECONDS = 5  # and for this long, one that cannot be read is taken for damaged, not for unfinished
_UNFINISHED_SUFFIXES = (".part", ".partial", ".filepart", ".crdownload", ".download", ".tmp", ".temp")


def answer_lines(stream: Stream, lines: io.BufferedIOBase, is_protected: bool = False) -> Iterator[Prediction]:
    """Answer each path in `lines` through `stream`, in order. Those at hand are batched, and none waits for more.

    If the command will write a file, the paths must be remembered as its inputs: `is_protected` does that.
    """
    yield from stream([])  # opens the model, and checks the rules, before the first path comes
    for arrived in _arrived_lines(lines):
        # PowerShell begins with a byte order mark, and Windows ends lines with a carriage return.
        paths = [os.fsdecode(path) for line in arrived if (path := line.removeprefix(BOM_UTF8).removesuffix(b"\r"))]
        if is_protected:
            protect(paths)
        yield from stream(paths)


def _arrived_lines(source: io.BufferedIOBase) -> Iterator[list[bytes]]:
    unfinished = b""
    while chunk := source.read1(65536):
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        yield lines
    yield [unfinished]


class _Version(NamedTuple):
    size: int
    modified: int


@dataclass
class _Sighting:
    version: _Version
    since: float
    patience: float = _SETTLED_SECONDS
    is_answered: bool = False


def watch(stream: Stream, folders: Sequence[str], skip: Path | None = None) -> Iterator[Prediction]:
    """Answer the images in `folders` through `stream`, and then for ever those that arrive or change, once whole.

    `skip` is the folder that copies go to. It polls, because network shares send no notice of new files.
    """
    for folder in folders:
        if not os.path.isdir(folder):
            raise UserError(f"--watch takes folders, and {folder} is not one.")
        if skip and os.path.realpath(folder) == os.path.realpath(skip):
            raise UserError(f"Copies in {skip} would be taken for new images. Name another folder in --copy-to.")
    log.info(f"Watching {', '.join(folders)}. Ctrl-C stops.")
    return _watch(stream, folders, skip)


def _watch(stream: Stream, folders: Sequence[str], skip: Path | None) -> Iterator[Prediction]:
    seen: dict[str, _Sighting] = {}
    trouble = None
    while True:
        started = time.monotonic()
        try:
            seen, trouble = _look(folders, skip, seen), None
        except (UserError, OSError) as error:  # such as a share that is away, or a folder that went while it was read
            if trouble != (trouble := str(error)):
                log.warning(f"Waiting, since the folder cannot be listed. {trouble}")
        pause = max(_POLL_SECONDS, 4 * (time.monotonic() - started))  # listing a huge folder must not take a whole core
        due = [path for path, file in seen.items() if not file.is_answered and started - file.since >= file.patience]
        due.sort(key=lambda path: seen[path].since)
        for answer in stream(path for path in due if not _is_being_written(path)):
            file = seen[str(answer.path)]
            if _version(str(answer.path)) != file.version:
                continue  # it changed while it was read
            if answer.error is not None and started - file.since < _DAMAGED_SECONDS:
                file.patience = _DAMAGED_SECONDS
                continue
            file.is_answered = True
            yield answer
        time.sleep(pause)


def _look(folders: Sequence[str], skip: Path | None, before: dict[str, _Sighting]) -> dict[str, _Sighting]:
    """The images that are there now. Those that have gone are forgotten, so memory follows the folder."""
    seen, now = {}, time.monotonic()
    for folder in folders:
        copies = _as_listed(skip, folder) if skip else ()
        for path in read_tree(folder).all_images():
            is_wanted = not path.startswith(copies) and not path.lower().endswith(_UNFINISHED_SUFFIXES)
            if is_wanted and (version := _version(path)):
                known = before.get(path)
                seen[path] = known if known and known.version == version else _Sighting(version, now)
    return seen


def _as_listed(inner: Path, folder: str) -> tuple[str, ...]:
    """How the paths under `inner` begin in a listing of `folder`: in no way, if it does not lie inside."""
    inner, outer = inner.resolve(), Path(folder).resolve()
    return (os.path.join(folder, inner.relative_to(outer), ""),) if inner.is_relative_to(outer) else ()


def _version(path: str) -> _Version | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return _Version(status.st_size, status.st_mtime_ns)


def _is_being_written(path: str) -> bool:
    """Whether a program has the file open for writing, where Linux will say so: it then refuses a read lease."""
    if sys.platform == "linux":
        import fcntl

        with (
            suppress(OSError),
            open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file,
        ):
            try:
                # A writer that comes during the lease raises a signal here, and the usual one would end the process.
                fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            except BlockingIOError:
                return True
    return False
