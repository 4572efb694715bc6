"""Giving a run its folder and its processes, and training it there."""

import errno
import logging
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from cnncli.config import loading
from cnncli.config.schema import Config
from cnncli.layers import stack
from cnncli.runs.folder import Run, claim, find_runs
from cnncli.runs.model import Model
from cnncli.runtime.errors import CnnError, UserError
from cnncli.support import files, machine
from cnncli.support.progress import log, reporting
from cnncli.training import interrupts
from cnncli.training.resolve import Setup, differences

if TYPE_CHECKING:
    from cnncli.training.finish import Trained
    from cnncli.training.state import OnEpoch


class Interrupted(KeyboardInterrupt):
    """Training was stopped by Ctrl-C or SIGTERM. `run` holds all that is needed to go on."""

    def __init__(self, run: Run) -> None:
        super().__init__(f"Stopped. Go on with:\n  {run.resume_command}")
        self.run = run


class DiskFull(CnnError):
    """It ends a sweep, where other failures end only their trial."""


@dataclass(frozen=True)
class Job:
    """What to train, in which folder, and on what."""

    setup: Callable[[Run | None], Setup[Config]]  # given the run that is resumed, if there is one
    out: Path | None = None  # a new run's folder; by default one under runs/
    resume: Path | None = None  # a run's folder, in which it starts if it does not exist
    device: str = "auto"
    processes: int = 1


def launch(
    job: Job, finish: Callable[["Trained", Model], None] | None = None, on_epoch: "OnEpoch | None" = None
) -> Run:
    """Train the job's run, unless it is complete. The main process then does `finish`, by default `finish_run`.

    Every process runs this. `group.from_main(f)` calls `f` in the main one and gives its result to all; in a single
    process it is just `f()`.
    """
    started = time.monotonic()
    with ExitStack() as resources:
        resources.enter_context(interrupts.terminating_as_interrupt())
        resources.enter_context(reporting(logging.ERROR if machine.rank() else logging.INFO))
        # Without a launcher such as torchrun, find mistakes now, before seconds go to importing torch.
        early = _check_against_data(job.setup(_existing(job.resume))) if machine.rank() is None else None
        if early and job.processes > 1 and any(m.from_python for m in stack.user_modules(early.config.model)):
            raise UserError("Several processes need a module by its import path, as `module: file:Class`.")
        from cnncli.training.processes import job_name, join
        from cnncli.training.session import train_run

        group = resources.enter_context(join(job.device, job.processes))
        resume = group.from_main(lambda: job.resume or _restarted_run(job_name(), job.out))
        shared = group.from_main(lambda: early or job.setup(_existing(resume)))
        setup = early or _check_against_data(shared)  # each launched process scans the data for itself
        run = group.from_main(lambda: _open_folder(job.out, resume, setup, job_name(), resources))
        if group.from_main(lambda: _is_complete(run, setup)):
            return run
        # An extension writes into a staging folder, so that the finished run stays whole meanwhile.
        target = group.from_main(lambda: run.staged() if run.is_finished else run)
        with _explaining_failures(run), setup.locating():
            if trained := train_run(target, setup.config, setup.manifest, group, started, on_epoch):
                _conclude(trained, setup.config, finish)
                if target.is_staged:
                    run.promote()
        return run


def _conclude(trained: "Trained", config: Config, finish: Callable[["Trained", Model], None] | None) -> None:
    """Open the best model, add its measure of familiarity, and `finish` the run."""
    from cnncli.training.familiarity import add_familiarity
    from cnncli.training.finish import finish_run

    # The saved config has the backbone's chosen blocks. The other layers come from the caller's config, since a
    # user's module is never imported from a saved one.
    settled = loading.load_config(trained.run.config_file)
    layers = [settled.backbone, *config.model[1:]] if settled.backbone else config.model
    model = Model.of_run(trained.run, trained.device, layers)
    unfamiliar = add_familiarity(model, trained, settled.train)
    (finish or finish_run)(replace(trained, val_unfamiliar=unfamiliar), model)


def _existing(folder: Path | None) -> Run | None:
    return Run(folder) if folder and Run(folder).exists else None


def _check_against_data(setup: Setup[Config]) -> Setup[Config]:
    """Scan the data, and see that the layers suit it."""
    from cnncli.data.dataset import training_task

    with setup.locating():
        stack.plan(setup.config.model, setup.config.input_shape, training_task(setup.manifest))
    return setup


def _restarted_run(torchrun_job: str | None, out: Path | None) -> Path | None:
    """The unfinished run of this very job, when torchrun has restarted it."""
    runs = ([Run(out)] if out else find_runs()) if torchrun_job else []
    markers = (run.path / ".job" for run in runs if not run.is_finished)
    return next(
        (marker.parent for marker in markers if marker.exists() and marker.read_bytes().decode() == torchrun_job), None
    )


def _open_folder(
    out: Path | None, resume: Path | None, setup: Setup[Config], torchrun_job: str | None, resources: ExitStack
) -> Run:
    """The run's folder, locked, and with a config in it: from here on it can be resumed."""
    run = (
        Run(resume)
        if resume and resume.is_dir() and (Run(resume).is_vacant or Run(resume).exists)
        else claim(setup.name, resume or out)
    )
    on_exit = resources.enter_context(ExitStack())  # unwinds after the lock is released
    resources.enter_context(run.locked())
    if not run.config_file.exists():
        run.starting_file.touch()
        if torchrun_job:
            files.write(run.path / ".job", torchrun_job)
        files.write(run.config_file, loading.to_yaml(setup.config))
        on_exit.enter_context(discarded_if_refused(run))
    elif not resume:
        raise UserError(f"{run} was taken by another run just now.")
    return run


@contextmanager
def discarded_if_refused(run: Run) -> Iterator[None]:
    """A new run that is refused before it trains leaves no folder, so that the corrected command can be repeated."""
    try:
        yield
    except UserError:
        setup_files = {run.config_file, run.parts_file, run.starting_file, run.path / ".lock", run.path / ".job"}
        setup_files |= {run.split_file, run.path / "unreadable.csv"} if run.parts_file.exists() else set()
        if set(run.path.iterdir()) <= setup_files:
            shutil.rmtree(run.path, ignore_errors=True)
        raise


def _is_complete(run: Run, setup: Setup[Config]) -> bool:
    """Whether there is nothing to do. A finished run goes on only if it is given more epochs or time."""
    if not run.is_finished or run.staging_folder.exists():
        return False
    before, now = loading.load_config(run.config_file), setup.config
    if (before.train.epochs, before.train.time) != (now.train.epochs, now.train.time):
        if not run.checkpoint_file.exists():
            raise UserError(f"{run} has no checkpoint any more. Start from its model with `cnn train --from {run}`.")
        return False
    if differences(before, now):
        raise UserError(f"{run} has finished. Other settings need more train.epochs, and other data needs --from.")
    from cnncli.nn.device import choose_device
    from cnncli.training.distributed import ProcessGroup
    from cnncli.training.run_data import dataset_for

    with setup.locating():  # refuses images or labels that have changed
        dataset_for(run, now, setup.manifest, Model.of_run(run).card, None, ProcessGroup(choose_device("cpu")))
    log.info(f"{run} has finished already. To extend it, add --set train.epochs=N.")
    return True


@contextmanager
def _explaining_failures(run: Run) -> Iterator[None]:
    try:
        yield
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
