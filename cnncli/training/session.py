"""One run, from a config and its folder to a finished model; afresh, or from its checkpoint."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from cnncli.config.loading import to_yaml
from cnncli.config.schema import Config
from cnncli.data.dataset import Dataset, Earlier, prepare, training_classes
from cnncli.data.manifest import Manifest
from cnncli.layers.options import ConfigError
from cnncli.layers.stack import LayerPlan
from cnncli.nn import backbones
from cnncli.nn.builder import assemble, plan
from cnncli.nn.device import as_images, choose_precision, tune_for_training
from cnncli.nn.inference import to_device
from cnncli.nn.objective import Objective
from cnncli.nn.store import read_card
from cnncli.reports.contact_sheets import encoded
from cnncli.runs.folder import Run
from cnncli.runs.split_file import changes_since, read_split, splits_by_content, write_split
from cnncli.runtime.card import Card
from cnncli.runtime.errors import UserError, listed
from cnncli.support import files
from cnncli.support.progress import log
from cnncli.support.text import counted
from cnncli.training import defaults, transfer
from cnncli.training.batches import BatchLoader
from cnncli.training.checkpoint import Checkpoint, read_checkpoint
from cnncli.training.distributed import ProcessGroup
from cnncli.training.journal import Journal
from cnncli.training.learner import Learner, part_of
from cnncli.training.loop import fit
from cnncli.training.preview import augmented_sheet
from cnncli.training.role import Role
from cnncli.training.schedule import Clock, Position
from cnncli.training.start import check_fit, first_model


def train_run(run: Run, config: Config, manifest: Manifest, team: ProcessGroup, started: float, role: Role) -> None:
    tune_for_training(team.device)
    saved = team.from_main(lambda: read_checkpoint(run))
    config = defaults.with_size(config)
    steps = plan(config.model, config.input_shape, len(training_classes(manifest)), manifest.multi_label)
    check_fit(config, steps, team)
    if (backbone := config.backbone) and not (saved or config.train.start_from):
        team.from_main(lambda: backbones.weights_file(backbone))  # a failed download should not wait for decoding
    dataset = _dataset(run, config, manifest, saved, team)
    steps = plan(config.model, config.input_shape, len(dataset.classes), dataset.multi_label)

    model = assemble(steps) if saved or not team.is_main else first_model(config, steps, dataset)
    if saved:
        model.load_state_dict(part_of(saved.tensors, "model"))
    to_device(model, team.device).eval()
    precision = choose_precision(config.train.precision, team.device)
    config = team.from_main(lambda: defaults.with_schedule(config, model, len(dataset.rows["train"]), precision))
    journal = _open_journal(run, config, steps, dataset, saved, team, started)
    _announce(run, config, steps, dataset, team, journal.position)

    _train(model, config, steps, dataset, journal, saved, team, role)
    if team.is_main:
        from cnncli.training.finish import finish  # the first step should not wait for ONNX and Matplotlib

        result = finish(run, dataset, journal, team.device, role)
        files.write_json(
            run.result_file, result | {"seconds": round(journal.position.earlier_seconds + journal.clock.spent, 1)}
        )


def _dataset(run: Run, config: Config, manifest: Manifest, saved: Checkpoint | None, team: ProcessGroup) -> Dataset:
    preprocessing, earlier = defaults.preprocessing_for(config), Earlier()
    before = run if saved else Run(Path(config.train.start_from)) if config.train.start_from else None
    lines = team.from_main(lambda: read_split(before)) if before else []
    if before:
        card = saved.card if saved else team.from_main(lambda: read_card(before.model_file))
        preprocessing = replace(preprocessing, levels=card.preprocessing.levels)
        earlier = Earlier(card.classes, splits_by_content(lines))
    dataset = prepare(manifest, config.data, preprocessing, config.train.seed, earlier)
    if saved and (changes := changes_since(lines, dataset)):
        raise UserError(
            f"The data has changed since {run} started: {changes}. Restore it to resume, "
            "or start a new run from this one with `cnn train DATA --from RUN`."
        )
    content = files.digest(dataset.images.facts["hash"].tobytes() + dataset.labels.tobytes())
    if len(set(team.gather(content))) > 1:
        raise UserError("The machines do not see the same images and labels under data.path.")
    if len(dataset.rows["train"]) < 2 * team.size:
        raise UserError(f"Training needs at least {2 * team.size} images: two for each process.")
    if config.train.patience and not len(dataset.rows["val"]):
        raise ConfigError("needs validation images, and none could be held out.", "train", "patience")
    return dataset


def _open_journal(
    run: Run,
    config: Config,
    steps: list[LayerPlan],
    dataset: Dataset,
    saved: Checkpoint | None,
    team: ProcessGroup,
    started: float,
) -> Journal:
    """Write what is settled. From here on the folder's records belong to this attempt."""
    settings = config.train
    position = saved.position if saved else Position([settings.epochs, settings.time], passes=settings.accumulate)
    if position.planned != [settings.epochs, settings.time] and (settings.epochs or 0) <= position.epoch:
        raise UserError(f"{run} has done {counted(position.epoch, 'epoch')}. To go on, set train.epochs above that.")
    position.replan(settings)
    position.passes = max(position.passes, settings.accumulate)
    layers = [layer.written() for layer in config.model]
    if config.backbone:  # in full, and without the path of a file that the model no longer needs
        layers[0] = {"pretrained": {"name": backbones.timm_name(config.backbone.name)}}
    card = Card(dataset.classes, dataset.multi_label, layers, dataset.images.preprocessing, config.augment.flip)
    if team.is_main:
        for outdated in (run.result_file, run.onnx_file, run.onnx_file.with_suffix(".int8.onnx"), run.report_file):
            outdated.unlink(missing_ok=True)
        files.write(run.config_file, to_yaml(config))
        write_split(run, dataset)
    clock = Clock(started, settings.time, position.seconds)
    journal = Journal(run if team.is_main else None, card, settings, position, clock)
    if journal.board:
        journal.board.config(to_yaml(config))
        journal.board.picture("train", "training_images", encoded(augmented_sheet(dataset, config, 16)))
    return journal


def _announce(
    run: Run, config: Config, steps: list[LayerPlan], dataset: Dataset, team: ProcessGroup, position: Position
) -> None:
    sizes = ", ".join(f"{len(rows):,} {split}" for split, rows in dataset.rows.items() if len(rows))
    log.info(f"Data: {sizes} images in {counted(len(dataset.classes), 'class')} ({listed(dataset.classes, 8)}).")
    where = f"{team.device.type}{f' in {team.size} processes' if team.size > 1 else ''}"
    precision = config.train.precision if config.train.epochs else "fp32"
    action = f"Resuming {run} after step {position.step:,}" if position.step else f"Training {run}"
    log.info(f"{action}: {sum(step.parameters for step in steps):,} parameters, on {where}, {precision}.")


def _train(
    model: nn.Sequential,
    config: Config,
    steps: list[LayerPlan],
    dataset: Dataset,
    journal: Journal,
    saved: Checkpoint | None,
    team: ProcessGroup,
    role: Role,
) -> None:
    settings, position = config.train, journal.position
    objective = Objective(len(dataset.classes), dataset.multi_label, settings.label_smoothing)
    if settings.balance == "weights":
        weights = objective.balanced(dataset.counts("train"), len(dataset.rows["train"]))
        objective = replace(objective, weights=weights.to(team.device))
    is_light = settings.finetune == "frozen" and not config.augment.is_on
    if is_light:  # too little work to share
        if not team.is_main:
            return
        team = ProcessGroup(team.device)
    # A GPU runs the frozen part about as fast as it could be read back.
    may_cut = (
        settings.finetune == "partial" and not config.augment.is_on and team.size == 1 and team.device.type == "cpu"
    )
    features = None
    if config.backbone and team.is_main and not position.is_done and (is_light or may_cut or not position.history):
        features = transfer.extract(model, steps, dataset, journal, may_cut)
        if not position.history:
            transfer.fit_head(model, features, dataset, objective, journal)
            if not settings.epochs or not _has_time_for_steps(features, dataset, journal.clock, is_light):
                position.fraction = 1.0
            journal.save({f"model.{name}": tensor for name, tensor in model.state_dict().items()}, ends_epoch=True)
    journal.position = team.from_main(lambda: position)
    if journal.position.is_done:
        return
    feed = BatchLoader(dataset, config, objective, team)
    if features and (is_light or features.to_head) and np.isin(dataset.rows["train"], features.rows).all():
        learner, feed = Learner(model, settings, objective, team, features.rest), replace(feed, features=features.take)
    else:
        learner = Learner(model, settings, objective, team)
        if config.backbone:
            learner.fold_norms(as_images(dataset.images.take(dataset.rows["train"][:1])))
    if saved:
        learner.load(saved.tensors)
    fit(learner, feed, journal, role.on_epoch)


def _has_time_for_steps(features: transfer.Features, dataset: Dataset, clock: Clock, is_light: bool) -> bool:
    """Whether the budget holds the scoring and a few steps besides."""
    images = len(dataset.rows["test"]) + (0 if is_light else len(dataset.rows["val"]) + 300)
    if clock.left > images * features.seconds_per_image:
        return True
    log.warning("The time budget leaves no room for training steps, augmented or not, so the head is kept.")
    return False
