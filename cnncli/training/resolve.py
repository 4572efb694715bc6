"""From what a command was given (a config, data, or an earlier run) to the config and the images that it stands for."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import yaml

from cnncli.config import loading
from cnncli.config.data import Data
from cnncli.config.document import Document
from cnncli.config.loading import ConfigSource, DataSource
from cnncli.config.schema import Config, Settings
from cnncli.layers import stack
from cnncli.runs.folder import Run
from cnncli.runs.model import Model
from cnncli.runtime.errors import UserError, listed
from cnncli.support.progress import log, reporting
from cnncli.support.text import command

if TYPE_CHECKING:
    from cnncli.data.manifest import Manifest

# `train` keys that a config may leave open. A resumed run keeps the values that it chose at its start.
_SETTLED_AT_START = (
    "epochs",
    "batch_size",
    "lr",
    "momentum",
    "weight_decay",
    "finetune",
    "precision",
    "start_from",
    "teacher",
)
# What a stopped run can take up without becoming another run.
_MAY_CHANGE = (
    "augment.",
    *(f"train.{key}" for key in ("epochs", "time", "patience", "accumulate", "precision", "lr", "weight_decay")),
    *(f"train.{key}" for key in ("clip", "schedule", "warmup", "label_smoothing", "compile")),
)
# Data may move, or need another key to be read as before. It is compared by its content, with the run's split.csv.
_DATA_LOCATION_KEYS = (
    *(f"data.{key}" for key in ("path", "val", "test", "images", "exclude", "unlabelled")),
    *(f"data.{key}" for key in ("labels", "tables", "subset", "split_column", "split_values")),
)
_NETWORK_INPUT_KEYS = ("size", "color", "resize")  # the `data` keys that a config does not take over from a teacher

Changes = Mapping[str, Any]  # parsed overrides
Kind = TypeVar("Kind", bound=Settings, covariant=True)


class Setup(Generic[Kind]):
    """Checked settings, where each was written, and the data, which is scanned at most once."""

    def __init__(self, document: Document, config: Kind, manifest: "Manifest | None" = None) -> None:
        self.document, self.config, self._manifest = document, config, manifest
        self.known: Sequence[str] = ()  # the classes of the run that goes on, which the data is read to match

    @property
    def manifest(self) -> "Manifest":
        if self._manifest is None:
            self._manifest = self.scan(self.known)
        return self._manifest

    def scan(self, known: Sequence[str] = (), options: Data | None = None) -> "Manifest":
        """Read the data anew, for a model with these `known` classes, and by these `options` or else its own."""
        from cnncli.data.in_memory import read_in_memory
        from cnncli.data.sources import scan

        with self.locating():
            in_memory, data = self.document.in_memory, options or self.config.data
            return read_in_memory(in_memory, data, known) if in_memory else scan(data, known)

    @property
    def name(self) -> str:
        """For a run's folder: that of the config's file, or else of the data."""
        path = Path(self.document.file or next(iter(self.config.data.paths), ""))
        return (path.stem if path.is_file() else path.name) or "run"

    def locating(self) -> AbstractContextManager[None]:
        """Inside this, a `ConfigError` gets the file and line of its setting."""
        return loading.locating(self.document)

    def with_config(self, config: Config) -> "Setup[Config]":
        """The same data under other settings, as for a fold or a sweep's trial."""
        return Setup(self.document, config, self._manifest)


def resolve(source: ConfigSource | None, changes: Changes, device: str = "auto") -> Setup[Config]:
    """The settings of a config or of a run; for data, the automatic choice. No `source` means the teacher's data."""
    if source is not None and loading.is_config(source):
        return _validated(_with_teachers_data(_with_steps(loading.read(source, changes), changes)))
    if isinstance(source, str | os.PathLike) and (run := Run(Path(source))).exists:
        document = _with_steps(loading.read(run.config_file, changes), changes)
        return _validated_from_run(run, _with_teachers_data(document))
    return chosen_for(data_only(source, changes), changes, device)[0]


def data_only(data: DataSource | None, changes: Changes) -> Setup[Settings]:
    """The settings for some data, with no model, and so without the `changes` to one."""
    document = loading.override(
        Document("", {"data": {"path": data}}), {k: v for k, v in changes.items() if not _is_model_key(k)}
    )
    document = _with_teachers_data(document, own_keys=("size",))
    return Setup(document, loading.validate_as(Settings, document))


def chosen_for(
    given: Setup[Settings], changes: Changes, device: str, scratch: bool = False
) -> tuple[Setup[Config], str]:
    """The automatic choice for the `given` data, and the plan in words. Each of the `changes` replaces one value.

    With `scratch` the choice is a stack of layers, and never a backbone.
    """
    from cnncli.data.unlabelled import unlabelled_samples
    from cnncli.training.auto import choose, survey
    from cnncli.training.student import choose_student

    model_changes = {key: value for key, value in changes.items() if _is_model_key(key)}
    if isinstance(model_changes.get("model.0.pretrained"), str):  # a bare name leaves the layer's other options alone
        model_changes = {"model.0.pretrained.name": model_changes.pop("model.0.pretrained"), **model_changes}
    backbone = loading.backbone_named(model_changes)
    scratch = scratch or ("model" in model_changes and not backbone)
    with given.locating():
        found = survey(given.manifest, given.config.data)
        if given.config.train.teacher and not scratch:
            with reporting(logging.ERROR):  # training lists them again, and says what it found
                unlabelled = len(unlabelled_samples(given.manifest, given.config.data))
            choice = choose_student(found, unlabelled, given.config, device, backbone)
        else:
            choice = choose(found, given.config, device, scratch, backbone)
    log.info(choice.plan)
    document = loading.override(loading.with_defaults(given.document, choice.values), model_changes)
    return Setup(document, loading.validate(document), given.manifest), choice.plan


def grown_from(earlier: Run, source: ConfigSource | None, changes: Changes) -> Setup[Config]:
    """An earlier run's settings on new data, or a config of its own, starting from that run's weights and split."""
    _require_model(earlier, "--from")
    changes = {"train.start_from": os.fspath(earlier), **changes}
    if source is not None and loading.is_config(source):
        setup = _validated(_with_teachers_data(loading.read(source, changes)))
        return setup.with_config(_with_backbone_of(loading.load_config(earlier.config_file), setup.config))
    document = loading.read(earlier.config_file, {"train.precision": "auto"})  # this may be another machine
    document.values["data"] = _moved(document.values["data"], source)
    teacher = document.values["train"].get("teacher")
    if "train.teacher" not in changes and teacher and not Run(Path(teacher)).model_file.exists():
        log.warning(f"The teacher {teacher} is gone, so this run learns from the labels alone.")
        changes = {"train.teacher": None, **changes}
    if not changes.get("train.teacher", teacher):
        document.values["data"].pop("unlabelled", None)
    changes = changes if source is None else {"data.path": source, **changes}
    return _validated_from_run(earlier, _with_teachers_data(_with_steps(loading.override(document, changes), changes)))


def resumed(run: Run, source: ConfigSource | None, changes: Changes) -> Setup[Config]:
    """A run's settings, with those of a new config or its moved data. Refuses what would make it another run."""
    run.require_single()
    if not (run.checkpoint_file.exists() or run.starting_file.exists() or run.is_finished) and run.model_file.exists():
        raise UserError(
            f"{run} has lost its checkpoint, and starting again would replace its model. "
            f"Go on from that model with `{command('cnn', 'train', '--from', run)}`."
        )
    if source is not None and not loading.is_config(source):
        changes, source = {"data.path": source, **changes}, None
    stored = loading.load_config(run.config_file)
    document = loading.read(source or run.config_file, changes)
    if source and stored.train.teacher:  # what the config took over from the teacher, which may be gone
        document = _with_data_of(run, loading.with_defaults(document, {"train": {"teacher": stored.train.teacher}}))
    if not run.checkpoint_file.exists() and not run.is_finished:
        document = _with_teachers_data(document)
    wanted = _validated(document) if source else _validated_from_run(run, document)
    stored_choices = {
        section: {
            key: getattr(getattr(stored, section), key)
            for key in keys
            if getattr(getattr(wanted.config, section), key) in (None, "auto")
        }
        for section, keys in (("data", ["size", "background"]), ("train", _SETTLED_AT_START))
    }
    config = wanted.config.changed(**stored_choices).model_copy(update={"sweep": None})
    config = _with_backbone_of(stored, config)
    if (changed := differences(stored, config, _MAY_CHANGE)) and run.checkpoint_file.exists():
        what = "layers" if changed.startswith("model.") else "settings"
        raise UserError(f"{run} cannot resume with other {what} ({changed}). Start a new run instead.")
    setup = wanted.with_config(config)
    setup.known = Model.of_run(run).classes if run.model_file.exists() else []
    return setup


def differences(old: Config, new: Config, ignored: tuple[str, ...] = ()) -> str:
    """The settings that differ, in words; apart from the data's place, and keys that start with an `ignored` one."""
    # Compared as text, since a sweep's choices have no declared type and may come back from a file as text.
    stored = (yaml.load(loading.to_yaml(side), yaml.BaseLoader) for side in (old, new))
    before, after = map(loading.flattened, stored)
    keys = [
        key
        for key in before | after
        if before.get(key) != after.get(key)
        and not key.startswith(_DATA_LOCATION_KEYS + ignored)
        and not key.endswith(".module.folder")
    ]
    return listed((f"{key}: {before.get(key)} -> {after.get(key)}" for key in keys), 3)


def _with_backbone_of(stored: Config, config: Config) -> Config:
    """The config, with what it leaves to `auto` in its backbone as a `stored` run has chosen it."""
    if not (config.backbone and stored.backbone):
        return config
    return config.model_copy(update={"model": [config.backbone.settled_as(stored.backbone), *config.model[1:]]})


def _with_steps(document: Document, changes: Changes) -> Document:
    """A frozen run's config holds `epochs: 0`. Changes that call for gradient steps leave the epochs open again."""
    train, needs_steps = document.values.get("train"), any(k.startswith(("augment", "train.finetune")) for k in changes)
    if needs_steps and "train.epochs" not in changes and isinstance(train, dict) and str(train.get("epochs")) == "0":
        del train["epochs"]
    return document


def _require_model(run: Run, option: str) -> None:
    if not (run.model_file.exists() and run.split_file.exists() and run.config_file.exists()):
        raise UserError(f"{option} needs a run's folder with a model and its split.csv, and {run} is not one.")


def _with_teachers_data(document: Document, own_keys: tuple[str, ...] = _NETWORK_INPUT_KEYS) -> Document:
    """If the document names a teacher, fill its `data` section from the teacher's, so that both split alike."""
    train = document.values.get("train")
    if not (isinstance(train, dict) and isinstance(train.get("teacher"), str) and train["teacher"]):
        return document
    _require_model(teacher := Run(Path(train["teacher"])), "--teacher")
    if not teacher.is_finished:
        raise UserError(f"The teacher has not finished. Go on with `{teacher.resume_command}`.")
    return _with_data_of(teacher, document, (*own_keys, "unlabelled"))


def _with_data_of(run: Run, document: Document, own_keys: tuple[str, ...] = _NETWORK_INPUT_KEYS) -> Document:
    """The document, with the run's `data` keys for those that it lacks, apart from its `own_keys`."""
    if not isinstance(given := document.values.get("data") or {}, dict):
        return document  # validating it will say so
    data = _moved(loading.read(run.config_file, {}).values["data"], given.get("path"))
    left_out = (*own_keys, "fold", *(("path",) if document.in_memory else ()))
    document.values["data"] = {key: value for key, value in given.items() if value is not None or key != "path"}
    return loading.with_defaults(document, {"data": {key: data[key] for key in data if key not in left_out}})


def _moved(data: dict[str, Any], path: object) -> dict[str, Any]:
    """A `data` section for the images at another `path`: what lay inside the old data lies inside the new."""
    if not (isinstance(path, str | os.PathLike) and isinstance(old := data.get("path"), str)):
        return data
    inside = [
        k for k in ("val", "test", "images") if isinstance(data.get(k), str) and Path(data[k]).is_relative_to(old)
    ]
    return data | {key: os.path.join(os.path.abspath(path), os.path.relpath(data[key], old)) for key in inside}


def _is_model_key(key: str) -> bool:
    return key.partition(".")[0] == "model"


def _validated_from_run(run: Run, document: Document) -> Setup[Config]:
    """Settings that come from a run's folder, which must not make us run code: it may be someone else's."""
    setup = _validated(replace(document, file=None))
    if modules := stack.user_modules(setup.config.model):
        raise UserError(
            f"{run} uses the module {modules[0].name}, which is never imported on a run's word. "
            "Name the config again, or in Python give the module again."
        )
    return setup


def _validated(document: Document) -> Setup[Config]:
    return Setup(document, loading.validate(document))
