"""The exceptions that the product raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches


class CnnError(Exception):
    """A failure whose message names the cause and needs no traceback."""


class UserError(CnnError):
    """A mistake in the call, the config or the data."""


class UnreadableImage(UserError):
    """A file or an array that holds no whole picture."""


class ExportFailed(CnnError):
    """A network that ONNX cannot hold, or that gives other answers there."""


def unreadable_weights(file: object, cause: Exception) -> UserError:
    return UserError(f"{file} is damaged, or is a foreign file that cnn did not write ({cause}).")


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known words nearest to a misspelt one, or lists them."""
    known = list(known)
    by_lower = {name.lower(): name for name in known}
    if close := get_close_matches(word.lower(), by_lower, n=3, cutoff=0.7):
        return f"Did you mean {' or '.join(repr(by_lower[name]) for name in close)}?"
    return f"Choose from: {listed(known, 30)}." if known else ""


def listed(names: Iterable[str], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
