"""Where a run lives, and the names of its files. Light to import, since predicting starts here."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cnncli.runtime.errors import UserError
from cnncli.support.files import unused_names
from cnncli.support.text import command

RUNS = Path("runs")


@dataclass(frozen=True)
class Run:
    """A run's folder. It can be used wherever a path can."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def model_file(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def onnx_file(self) -> Path:
        return self.path / "model.onnx"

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
        return self.path / "result.json"

    @property
    def report_file(self) -> Path:
        return self.path / "report.html"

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
        return json.loads(self.result_file.read_bytes())

    @property
    def history(self) -> list[dict[str, Any]]:
        """A record for each epoch."""
        lines = self.metrics_file.read_bytes().splitlines() if self.metrics_file.exists() else []
        return [json.loads(line) for line in lines]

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
    advice = f"go on with `{Run(out).resume_command}`" if Run(out).config_file.exists() else "remove it"
    raise UserError(f"{out} exists already, and a run never overwrites. Choose another --out, or {advice}.")


def find_runs(folder: Path = RUNS) -> Iterator[Run]:
    """The runs under a folder. Trials and folds lie inside a folder with a config, and so are not reached."""
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        if Run(path).config_file.is_file():
            yield Run(path)
        elif not path.is_symlink():
            yield from find_runs(path)


def newest_finished() -> Run:
    finished = [run for run in find_runs() if run.is_finished and run.model_file.exists()]
    if not finished:
        raise UserError(f"There is no finished run under {RUNS}/. Train one with `cnn train`, or name one in --model.")
    return max(finished, key=lambda run: run.result_file.stat().st_mtime_ns)
