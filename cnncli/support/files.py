"""Writing files so that a crash leaves the old content or the new, never a part."""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

PARTIAL = ".cnn-partial"  # a name that no file of the user's has


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` once it is whole and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        for _ in range(50 if os.name == "nt" else 0):  # Windows refuses while anyone is reading the old file
            with suppress(PermissionError):
                partial.replace(path)
                return
            time.sleep(0.1)
        partial.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write(path: Path, content: str | bytes) -> None:
    with replacing(path) as file:
        file.write(as_bytes(content))


def move_into(source: Path, target: Path) -> None:
    """Move every file under one folder to the same place under another. That takes no room on the disk."""
    for file in sorted(path for path in source.rglob("*") if path.is_file()):
        (moved := target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        file.replace(moved)


def as_bytes(content: str | bytes) -> bytes:
    return content.encode(errors="surrogateescape") if isinstance(content, str) else content


def write_json(path: Path, value: Any) -> None:
    write(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def digest(content: bytes | memoryview) -> str:
    """A 128-bit content hash: the first half of SHA-256."""
    return hashlib.sha256(content).hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def unused_names(path: Path, keep_suffix: bool = False) -> Iterator[Path]:
    """`name`, `name-2`, `name-3` and so on. The caller claims one in a way that fails if it is taken."""
    stem, suffix = (path.stem, path.suffix) if keep_suffix else (path.name, "")
    yield path
    number = 2
    while True:
        yield path.with_name(f"{stem}-{number}{suffix}")
        number += 1
