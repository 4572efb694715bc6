"""From what a command was given (a config, data, or an earlier run) to the config that it stands for."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cnncli.config import loading
from cnncli.config.document import Document
from cnncli.config.loading import ConfigSource, Overrides
from cnncli.config.schema import Config
from cnncli.runs.folder import Run
from cnncli.runtime.errors import UserError, listed
from cnncli.support import machine
from cnncli.support.progress import log, reporting

_SETTLED_AT_START = ("epochs", "batch_size", "lr", "momentum", "weight_decay", "finetune", "precision", "start_from")
_OF_A_STACK = ("model", "train.init", "train.fixed_norm")
# What a stopped run can take up without becoming another run.
_MAY_CHANGE = (
    "augment.",
    *(f"data.{key}" for key in ("path", "val", "test", "images", "exclude")),  # their content is compared instead
    *(f"train.{key}" for key in ("epochs", "time", "patience", "accumulate", "precision", "lr", "weight_decay")),
    *(f"train.{key}" for key in ("clip", "schedule", "warmup", "label_smoothing", "compile")),
)


@dataclass(frozen=True)
class Settings:
    document: Document  # knows where each setting was written
    config: Config

    @classmethod
    def of(cls, document: Document) -> "Settings":
        return cls(document, loading.validate(document))


def settings_for(
    source: ConfigSource, overrides: Overrides = (), device: str = "auto", scratch: bool = False
) -> Settings:
    """A config's settings, a run's, or those chosen for a folder or table of images."""
    if loading.is_config(source):
        return Settings.of(loading.read(source, overrides))
    assert isinstance(source, str | os.PathLike)
    if Run(Path(source)).split_file.exists() and Run(Path(source)).config_file.exists():
        return Settings.of(loading.read(Run(Path(source)).config_file, overrides))
    return Settings.of(loading.read(chosen_for(source, overrides, device, scratch)[0], overrides))


def given_with(data: str | os.PathLike[str], overrides: Overrides) -> Settings:
    """The settings for this data, on a stand-in stack. Those that hang on the real one are left for it."""
    given = {key: value for key, value in loading.parse_overrides(overrides).items() if not key.startswith(_OF_A_STACK)}
    document = loading.read({"data": {"path": os.fspath(data)}, "model": [{"pretrained": "any"}]}, given)
    document.name = ""
    return Settings.of(document)


def chosen_for(
    data: str | os.PathLike[str], overrides: Overrides, device: str, scratch: bool
) -> tuple[dict[str, Any], str]:
    """A config for the data, and the plan in words."""
    given = given_with(data, overrides)
    from cnncli.api.choosing import Choice, choose, survey
    from cnncli.data.sources import scan

    with loading.locating(given.document), reporting(logging.ERROR):  # training repeats the notices
        found = survey(scan(given.config.data))
    has_gpu = device.startswith("cuda") or (device == "auto" and machine.nvidia_gpu() is not None and _sees_cuda())
    choice = choose(found, given.config, has_gpu, scratch)
    if any(re.fullmatch(r"model|model\.0(\.pretrained(\.name)?)?", key) for key in loading.parse_overrides(overrides)):
        choice = Choice(
            {"data": {}, "model": [{"pretrained": "mobilenet"}]}, f"Found {found}.\nPlan: the model that you set."
        )
    log.info(choice.plan)
    choice.values["data"] = {"path": given.config.data.path, **choice.values["data"]}
    return choice.values, choice.plan


def grown_from(earlier: Run, source: ConfigSource | None, overrides: Overrides) -> Settings:
    """An earlier run's settings on new data, or a config of its own, starting from that run's weights and split."""
    if not (earlier.model_file.exists() and earlier.split_file.exists()):
        raise UserError(f"--from needs a run's folder with a model and its split.csv, and {earlier} is not one.")
    changes = {"train.start_from": os.fspath(earlier), **loading.parse_overrides(overrides)}
    if source is not None and loading.is_config(source):
        return Settings.of(loading.read(source, changes))
    document = loading.read(earlier.config_file, {"train.precision": "auto"})  # this may be another machine
    if isinstance(source, str | os.PathLike):
        data, new = document.values["data"], os.path.abspath(source)
        for key in ("val", "test", "images"):  # what lay inside the old data lies inside the new
            if isinstance(data.get(key), str) and Path(data[key]).is_relative_to(data["path"]):
                data[key] = os.path.join(new, os.path.relpath(data[key], data["path"]))
        changes = {"data.path": os.fspath(source), **changes}
    return Settings.of(loading.override(document, changes))


def resumed(run: Run, source: ConfigSource | None, overrides: Overrides) -> Settings:
    """A run's own settings, with such changes as it can take."""
    stored = loading.load_config(run.config_file)
    if source is None or not loading.is_config(source):
        moved = {"data.path": os.fspath(source)} if isinstance(source, str | os.PathLike) else {}
        wanted = Settings.of(loading.read(run.config_file, moved | loading.parse_overrides(overrides)))
    else:
        wanted = Settings.of(loading.read(source, overrides))
    # What the run settled for itself stays settled.
    left_open = {
        section: {
            key: getattr(getattr(stored, section), key)
            for key in keys
            if getattr(getattr(wanted.config, section), key) in (None, "auto")
        }
        for section, keys in (("data", ["size"]), ("train", _SETTLED_AT_START))
    }
    config = wanted.config.changed(**left_open).model_copy(update={"sweep": None})
    before, after = (loading.flattened(loading.to_values(side)) for side in (stored, config))
    changed = [key for key in before | after if before.get(key) != after.get(key) and not key.startswith(_MAY_CHANGE)]
    if changed and run.checkpoint_file.exists():
        what = "layers" if any(key.startswith("model.") for key in changed) else "settings"
        details = listed((f"{key}: {before.get(key)} -> {after.get(key)}" for key in changed), 3)
        raise UserError(f"{run} cannot resume with other {what} ({details}). Start a new run instead.")
    return Settings(wanted.document, config)


def _sees_cuda() -> bool:
    import torch

    return torch.cuda.is_available()
