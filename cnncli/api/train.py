"""Training a run: a new one, a stopped one, or one on grown data."""

import errno
import logging
import os
import time as clock
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from cnncli.api.settings import Settings, grown_from, resumed, settings_for
from cnncli.config import loading
from cnncli.config.loading import ConfigSource, Overrides
from cnncli.layers.stack import plan
from cnncli.runs.folder import Run, claim, find_runs
from cnncli.runtime.errors import CnnError, UserError
from cnncli.support import files, machine
from cnncli.support.progress import log, reporting
from cnncli.training import interrupts
from cnncli.training.role import Role

if TYPE_CHECKING:
    from cnncli.data.manifest import Manifest
    from cnncli.training.distributed import ProcessGroup

PathLike = str | os.PathLike[str]


class Interrupted(KeyboardInterrupt):
    """Training was stopped by Ctrl-C or SIGTERM. `run` holds all that is needed to go on."""

    def __init__(self, run: Run) -> None:
        super().__init__(f"Stopped. Go on with:\n  {run.resume_command}")
        self.run = run


class DiskFull(CnnError):
    pass


@dataclass(frozen=True)
class Request:
    source: ConfigSource | None
    overrides: Overrides = ()
    out: Path | None = None
    resume: Path | None = None
    start_from: Path | None = None
    device: str = "auto"
    processes: int = 1
    role: Role = Role()  # noqa: RUF009 (it is frozen)


def train(
    source: ConfigSource | None = None,
    *,
    out: PathLike | None = None,
    overrides: Overrides = (),
    time: str | float | None = None,
    resume: PathLike | None = None,
    start_from: PathLike | None = None,
    device: str = "auto",
    processes: int = 1,
    quiet: bool = False,
) -> Run:
    """Train a classifier, and return its run.

    Args:
        source: A config (a YAML file or a dict), or the data itself (a folder or a label table).
        out: The run's folder, which must not exist. By default a new one under `runs/`.
        overrides: Settings to replace, as `{"train.epochs": 5}` or `["train.epochs=5"]`.
        time: A budget for the whole run, in seconds or as text such as "2m".
        resume: A run to go on with. With `source` as well, it is started if it does not exist.
        start_from: An earlier run whose settings, weights and split the new one starts from.
        device: auto, cpu, cuda, cuda:N or mps.
        processes: Train in this many local processes, one for each GPU.
        quiet: Show only warnings on stderr.

    Raises:
        UserError: For a mistake in the call, the config or the data.
        CnnError: If training cannot go on, as when the loss diverges or the disk is full.
    """
    changes = loading.parse_overrides(overrides) | ({} if time is None else {"train.time": time})
    out, resume, start_from = (None if path is None else Path(path) for path in (out, resume, start_from))
    with reporting(logging.WARNING if quiet else logging.INFO):
        return carry_out(Request(source, changes, out, resume, start_from, device, processes))


def carry_out(request: Request) -> Run:
    started = clock.monotonic()
    with ExitStack() as stack:
        stack.enter_context(interrupts.terminating_as_interrupt())
        stack.enter_context(reporting(logging.ERROR if machine.rank() else logging.INFO))
        # Alone, every mistake that can be found without torch is found before it is imported.
        early = _settle(request, request.resume) if machine.rank() is None else None
        manifest = _scan(early) if early else None
        from cnncli.training.launch import job_name, join

        team = stack.enter_context(join(request.device, request.processes))
        resume = team.from_main(lambda: request.resume or _left_by(job_name(), request))
        settings = team.from_main(lambda: early or _settle(request, resume))
        manifest = manifest or _scan(settings)
        run = team.from_main(lambda: _open(request, resume, settings, job_name(), stack))
        if not team.from_main(lambda: _is_complete(run, settings)):
            _train(run, settings, manifest, team, started, request.role)
        return run


def _settle(request: Request, resume: Path | None) -> Settings:
    if request.resume and request.out and request.out != request.resume:
        raise UserError("--resume goes on in the run's own folder, so it takes no other --out.")
    if resume and Run(resume).config_file.exists():
        Run(resume).require_single()
        origin = {"train.start_from": os.fspath(request.start_from)} if request.start_from else {}
        return resumed(Run(resume), request.source, origin | loading.parse_overrides(request.overrides))
    if request.start_from:
        return grown_from(Run(request.start_from), request.source, request.overrides)
    if request.source is None:
        raise UserError(f"There is no run in {resume}." if resume else "Name a config, or a folder or table of images.")
    settings = settings_for(request.source, request.overrides, request.device)
    if settings.config.sweep:
        log.info("The `sweep` section is for `cnn sweep`. This trains the config as it stands.")
    return Settings(settings.document, settings.config.model_copy(update={"sweep": None}))


def _scan(settings: Settings) -> "Manifest":
    from cnncli.data.dataset import training_classes
    from cnncli.data.sources import scan

    config = settings.config
    with loading.locating(settings.document):
        manifest = scan(config.data)
        plan(config.model, config.input_shape, len(training_classes(manifest)), manifest.multi_label)
    return manifest


def _left_by(job: str | None, request: Request) -> Path | None:
    """The unfinished run of this very job, when torchrun has restarted it."""
    runs = ([Run(request.out)] if request.out else find_runs()) if job else []
    markers = (run.path / ".job" for run in runs if not run.is_finished)
    return next((marker.parent for marker in markers if marker.exists() and marker.read_bytes().decode() == job), None)


def _open(request: Request, resume: Path | None, settings: Settings, job: str | None, stack: ExitStack) -> Run:
    """The run's folder, locked, and with a config in it: from here on it can be resumed."""
    # A start that was killed before its config was whole has left only scraps.
    is_ours = resume and resume.is_dir() and all(p.name.startswith((".", "config.yaml")) for p in resume.iterdir())
    if resume and (is_ours or Run(resume).config_file.exists()):
        run = Run(resume)
    else:
        run = claim(run_name(request.source, settings), resume or request.out)
    on_exit = stack.enter_context(ExitStack())  # unwinds after the lock is released
    stack.enter_context(run.locked())
    if not run.config_file.exists():
        if job:
            files.write(run.path / ".job", job)
        files.write(run.config_file, loading.to_yaml(settings.config))
        on_exit.enter_context(_discarded_on_mistake(run))
    elif not resume:
        raise UserError(f"{run} was taken by another run just now.")
    return run


@contextmanager
def _discarded_on_mistake(run: Run) -> Iterator[None]:
    """A run that was refused before it trained leaves no folder, so that the corrected command can be repeated."""
    try:
        yield
    except UserError:
        if not run.split_file.exists():
            for name in (run.config_file.name, ".lock", ".job"):
                (run.path / name).unlink(missing_ok=True)
            with suppress(OSError):
                run.path.rmdir()
        raise


def run_name(source: ConfigSource | None, settings: Settings) -> str:
    is_file = isinstance(source, str | os.PathLike) and loading.is_config(source)
    path = Path(source if is_file else settings.config.data.path or "")  # type: ignore[arg-type]
    return (path.stem if path.is_file() else path.name) or "run"


def _is_complete(run: Run, settings: Settings) -> bool:
    """Whether there is nothing to do. A finished run goes on only if it is given more epochs or time."""
    if not run.is_finished:
        return False
    before, now = loading.load_config(run.config_file), settings.config
    if (before.train.epochs, before.train.time) != (now.train.epochs, now.train.time):
        if not run.checkpoint_file.exists():
            raise UserError(f"{run} has no checkpoint any more. Start from its model with `cnn train --from {run}`.")
        return False
    if before != now:
        raise UserError(f"{run} has finished. Other settings need more train.epochs, and other data needs --from.")
    log.info(f"{run} has finished already. To extend it, add --set train.epochs=N.")
    return True


def _train(
    run: Run, settings: Settings, manifest: "Manifest", team: "ProcessGroup", started: float, role: Role
) -> None:
    try:
        from cnncli.training.session import train_run

        with loading.locating(settings.document):
            train_run(run, settings.config, manifest, team, started, role)
    except KeyboardInterrupt:
        raise Interrupted(run) from None
    except RuntimeError as error:
        from cnncli.nn.device import is_out_of_memory

        if not is_out_of_memory(error):
            raise
        raise CnnError(
            "The GPU ran out of memory. Raise train.accumulate, lower train.batch_size or data.size, "
            "use a smaller model, or train with --device cpu."
        ) from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC)):
            raise
        raise DiskFull(
            f"The disk is full ({error.strerror}): {error.filename or run} could not be written. What was saved before "
            f"is intact. Free some space (`cnn cache --clear` may help), then go on with:\n  {run.resume_command}"
        ) from error
