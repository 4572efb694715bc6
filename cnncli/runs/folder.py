"""Where a run lives, and the names of its files. Light to import, since predicting starts here."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

from cnncli.runtime.errors import UserError
from cnncli.runtime.seal import is_sealed
from cnncli.support.files import PARTIAL, move_into, unused_names
from cnncli.support.text import command

RUNS = Path("runs")


@dataclass(frozen=True)
class Run:
    """A run's folder. It can be used wherever a path can."""

    path: Path
    is_staged: bool = field(default=False, compare=False, repr=False)  # see `staged`

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    def _repr_html_(self) -> str:
        """How a notebook shows it."""
        lines = self.result["summary"] if self.is_finished else ["Not finished."]
        return "".join(f"<p>{escape(line)}</p>" for line in (f"Run {self.path}", *lines))

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def model_file(self) -> Path:
        return self._products / "model.safetensors"

    @property
    def onnx_file(self) -> Path:
        return self._products / "model.onnx"

    @property
    def checkpoint_file(self) -> Path:
        return self.path / "checkpoint.safetensors"

    @property
    def split_file(self) -> Path:
        return self.path / "split.csv"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def result_file(self) -> Path:
        """Written last: it is what makes a run finished."""
        return self._products / "result.json"

    @property
    def report_file(self) -> Path:
        return self._products / "report.html"

    @property
    def staging_folder(self) -> Path:
        return self.path / ".extension"

    @property
    def _products(self) -> Path:
        return self.staging_folder if self.is_staged else self.path

    def staged(self) -> "Run":
        """This run with its model, report and result in a folder apart, so that a finished run stays whole while it is
        extended. `promote` then puts them in place of the old ones.
        """
        return Run(self.path, is_staged=True)

    def promote(self) -> None:
        for outdated in (self.onnx_file, self.onnx_file.with_suffix(".int8.onnx")):
            outdated.unlink(missing_ok=True)
        for name, kind in (("evaluation.html", "report"), ("robustness.png", "chart")):
            if (page := self.path / name).is_file() and is_sealed(page.read_bytes(), kind, page.suffix):
                page.unlink()
        move_into(self.staging_folder, self.path)  # by name, so the result comes last
        self.staging_folder.rmdir()

    @property
    def is_vacant(self) -> bool:
        """Whether the folder holds nothing, or only what a start that was killed at once has left."""
        names = {entry.name for entry in self.path.iterdir()} if self.path.is_dir() else set()
        return not self.path.is_file() and names <= {
            ".lock",
            ".job",
            self.starting_file.name,
            f"config.yaml{PARTIAL}",
            f".parts{PARTIAL}",
        }

    @property
    def starting_file(self) -> Path:
        """Marks a new run until its first checkpoint."""
        return self.path / ".starting"

    @property
    def exists(self) -> bool:
        """Whether cnn made this folder. A config.yaml alone does not show that: projects have one too."""
        if not self.config_file.is_file():
            return False
        if self.starting_file.exists() or self.parts_file.exists():
            return True
        with suppress(OSError), self.split_file.open("rb") as file:
            return b"path,label,hash,split,fingerprint" in file.readline(200).replace(b'"', b"")
        return False

    @property
    def own_files(self) -> list[Path]:
        """Those that only training may write."""
        made = [self.config_file, self.model_file, self.checkpoint_file, self.split_file, self.metrics_file]
        return [*made, self.result_file, self.report_file]

    @property
    def is_finished(self) -> bool:
        return self.result_file.is_file()

    @property
    def result(self) -> dict[str, Any]:
        """The final scores under `val` and `test`, with `best_epoch`, `seconds` and more."""
        return _parsed(self.result_file.read_bytes(), self.result_file)

    @property
    def history(self) -> list[dict[str, Any]]:
        """A record for each epoch."""
        lines = self.metrics_file.read_bytes().splitlines() if self.metrics_file.exists() else []
        return [_parsed(line, self.metrics_file) for line in lines]

    @property
    def resume_command(self) -> str:
        return command("cnn", "train", "--resume", self.path)

    @property
    def parts_file(self) -> Path:
        """Marks the folder of a sweep or a cross-validation, whose runs lie inside it."""
        return self.path / ".parts"

    def require_single(self) -> None:
        if self.parts_file.exists():
            raise UserError(
                f"{self.path} holds a sweep or folds, not one run. To go on, repeat the command that made it."
            )

    @contextmanager
    def locked(self, wait: float = 0.3) -> Iterator[None]:
        """Held while training. The system releases it however the process ends."""
        from filelock import FileLock, Timeout

        lock = FileLock(self.path / ".lock", timeout=wait)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(f"{self.path} is being trained by another process.") from None
        try:
            yield
        finally:
            lock.release()


def _parsed(content: bytes, file: Path) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(record := json.loads(content), dict):
            return record
    raise UserError(
        f"{file} is damaged. Delete the run's result.json, and `{Run(file.parent).resume_command}` writes both anew."
    )


def claim(name: str, out: Path | None) -> Run:
    """Make a folder for a new run, which no other run has: `out`, or else one under runs/."""
    for path in [out] if out else unused_names(RUNS / name):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot make the folder {path.parent}: {error.strerror}.") from None
        try:
            path.mkdir()
            return Run(path)
        except FileExistsError:
            if out and out.is_dir() and not any(out.iterdir()):
                return Run(out)  # its lock settles a race
    assert out
    if Run(out).exists:
        raise UserError(f"{out} exists already. Choose another --out, or go on with `{Run(out).resume_command}`.")
    raise UserError(f"{out} exists already, and is no run. A run never overwrites, so choose another folder.")


def find_runs(folder: Path = RUNS) -> Iterator[Run]:
    """The runs under a folder. Trials and folds lie inside a folder with a config, and so are not reached."""
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        if Run(path).exists:
            yield Run(path)
        elif not path.is_symlink():
            yield from find_runs(path)


def newest_finished() -> Run:
    finished = [run for run in find_runs() if run.is_finished and run.model_file.exists()]
    if not finished:
        raise UserError(f"There is no finished run under {RUNS}/. Train one with `cnn train`, or name one in --model.")
    return max(finished, key=lambda run: run.result_file.stat().st_mtime_ns)
