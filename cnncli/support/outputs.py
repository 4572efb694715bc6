"""The one way in which a command writes a file that the user can name.

It is atomic, it never replaces one of the command's inputs, and without `force` it replaces only an earlier output
of the same kind that has not been changed since.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from cnncli.runtime.errors import UserError
from cnncli.runtime.seal import is_sealed, seal
from cnncli.support import files

_inputs: ContextVar[list[Iterable[object]] | None] = ContextVar("inputs", default=None)


@contextmanager
def protecting_inputs() -> Iterator[None]:
    """The span of one command, within which `protect` holds."""
    token = _inputs.set(_inputs.get() or [])
    try:
        yield
    finally:
        _inputs.reset(token)


def protect(sources: Iterable[object]) -> None:
    """Note files that the command reads. `sources` is a collection, in which all but paths are passed over."""
    if (inputs := _inputs.get()) is not None:
        inputs.append(sources)


@dataclass(frozen=True)
class Output:
    """A file to be written. Making one already refuses a path that is taken, so that no work is wasted."""

    path: Path
    kind: str  # such as "preview"; it is sealed into the file
    force: bool = False
    suffixes: tuple[str, ...] = ()  # that the name must have one of
    recognize: Callable[[bytes], bool] | None = None  # an earlier output, in a format that has no room for a seal

    def __post_init__(self) -> None:
        if self.suffixes and self.path.suffix.lower() not in self.suffixes:
            raise UserError(f"The {self.kind} must end in {' or '.join(self.suffixes[:2])}, and {self.path} does not.")
        self.check()

    def check(self) -> None:
        if not self.path.exists():
            if blocker := next((folder for folder in self.path.parents if folder.is_file()), None):
                raise UserError(f"Cannot write {self.path}: {blocker} is a file, not a folder.")
            return
        if not self.path.is_file():
            raise UserError(f"{self.path} is not a file. Name a file for the {self.kind}.")
        if is_input(self.path):
            raise UserError(
                f"The {self.kind} would overwrite {self.path}, which this command reads. Name another file."
            )
        if not (self.force or self._is_earlier_output()):
            raise UserError(
                f"{self.path} exists already, and is not an unchanged {self.kind} that cnn wrote. "
                "Name another file, or replace it with --force."
            )

    def write(self, content: str | bytes) -> Path:
        write_all({self: content})
        return self.path

    def _is_earlier_output(self) -> bool:
        content = self.path.read_bytes()
        return self.recognize(content) if self.recognize else is_sealed(content, self.kind, self.path.suffix)


def write_all(contents: Mapping[Output, str | bytes]) -> None:
    """Write several outputs, or none if one is refused."""
    if len({output.path.resolve() for output in contents}) < len(contents):
        raise UserError(f"Two of these would go to one file: {', '.join(output.kind for output in contents)}.")
    for output in contents:
        output.check()  # again, now that all the inputs are known
    for output, content in contents.items():
        data = files.as_bytes(content)
        sealed = data if output.recognize else data + seal(data, output.kind, output.path.suffix)
        files.write(output.path.resolve(), sealed)  # a link stays a link


def is_input(path: Path) -> bool:
    own = path.stat()
    for source in chain.from_iterable(_inputs.get() or ()):
        with suppress(OSError, ValueError):
            if isinstance(source, str | os.PathLike) and os.path.samestat(own, os.stat(source)):
                return True
    return False
