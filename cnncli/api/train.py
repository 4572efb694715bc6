"""Training a run: a new one, a stopped one, or one on grown data."""

import logging
import os
from pathlib import Path

from cnncli.config import loading
from cnncli.config.loading import ConfigSource, Overrides
from cnncli.config.schema import Config
from cnncli.runs.folder import Run
from cnncli.runtime.errors import UserError
from cnncli.support.progress import log, reporting
from cnncli.training.launch import Job, launch
from cnncli.training.resolve import Setup, grown_from, resolve, resumed

PathLike = str | os.PathLike[str]


def train(
    source: ConfigSource | None = None,
    *,
    out: PathLike | None = None,
    overrides: Overrides = (),
    time: str | float | None = None,
    backbone: str | None = None,
    resume: PathLike | None = None,
    start_from: PathLike | None = None,
    teacher: PathLike | None = None,
    device: str = "auto",
    processes: int = 1,
    quiet: bool = False,
) -> Run:
    """Train a classifier, and return its run.

    Args:
        source: A config (a YAML file or a dict), or the data itself: a folder, a label table, a list of those,
            (images, labels) as arrays or tensors, or a torch `Dataset`.
        out: The run's folder, which must not exist. By default a new one under `runs/`.
        overrides: Settings to replace, as `{"train.epochs": 5}` or `["train.epochs=5"]`.
        time: A budget for the whole run, in seconds or as text such as "2m".
        backbone: The pretrained model to take, such as "resnet18", in place of the automatic choice.
        resume: A run to go on with. With `source` as well, it is started if it does not exist.
        start_from: An earlier run whose settings, weights and split the new one starts from.
        teacher: A run to distil: into a small pretrained network, or into the one that a config describes.
            Without `source`, on the teacher's own data.
        device: auto, cpu, cuda, cuda:N or mps.
        processes: Train in this many local processes, one for each GPU.
        quiet: Show only warnings on stderr.

    Raises:
        UserError: For a mistake in the call, the config or the data.
        CnnError: If training cannot go on, as when the loss diverges or the disk is full.
    """
    changes = loading.parse_overrides(overrides) | ({} if time is None else {"train.time": time})
    changes = {"model.0.pretrained.name": backbone, **changes} if backbone else changes
    changes = {"train.teacher": os.fspath(teacher), **changes} if teacher else changes
    out, resume, start_from = (None if path is None else Path(path) for path in (out, resume, start_from))
    if resume and out and out != resume:
        raise UserError("--resume goes on in the run's own folder, so it takes no other --out.")

    def setup(existing: Run | None) -> Setup[Config]:
        """Called by `launch`, which alone knows whether a run exists: torchrun may have restarted this command."""
        if existing:
            origin = {"train.start_from": os.fspath(start_from)} if start_from else {}
            return resumed(existing, source, origin | changes)
        if start_from:
            return grown_from(Run(start_from), source, changes)
        if source is None and not changes.get("train.teacher"):
            raise UserError(
                f"There is no run in {resume}." if resume else "Name a config, or a folder or table of images."
            )
        resolved = resolve(source, changes, device)
        if resolved.config.sweep:
            log.info("The `sweep` section is for `cnn sweep`. This trains the config as it stands.")
        return resolved.with_config(resolved.config.model_copy(update={"sweep": None}))

    with reporting(logging.WARNING if quiet else logging.INFO):
        return launch(Job(setup, out, resume, device, processes))
