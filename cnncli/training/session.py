"""One run, from a config and its folder to trained weights: afresh, or from its checkpoint."""

from pathlib import Path

from cnncli.config.schema import Config
from cnncli.data.dataset import Dataset, training_task
from cnncli.data.manifest import Manifest
from cnncli.nn import backbones
from cnncli.nn.device import to_device, tune_for_training
from cnncli.nn.network import Network, plan_layers
from cnncli.runs.answers import write_answers
from cnncli.runs.folder import Run
from cnncli.runs.lineage import learnt_splits
from cnncli.runs.model import Model
from cnncli.runtime.errors import listed
from cnncli.support.progress import log
from cnncli.support.text import counted
from cnncli.training import transfer
from cnncli.training.batches import BatchLoader
from cnncli.training.checkpoint import read_checkpoint
from cnncli.training.distributed import ProcessGroup
from cnncli.training.finish import Trained
from cnncli.training.plan import Inputs, RunPlan, plan_run, with_size
from cnncli.training.run_data import dataset_for
from cnncli.training.schedule import Clock
from cnncli.training.start import check_memory, initial_network
from cnncli.training.state import OnEpoch, TrainState
from cnncli.training.teacher import lessons_for
from cnncli.training.trainer import Trainer, starting_state
from cnncli.training.writer import RunWriter


def train_run(
    run: Run, config: Config, manifest: Manifest, group: ProcessGroup, started: float, on_epoch: OnEpoch | None
) -> Trained | None:
    """Prepare the data and the network, and train. `started` is the `time.monotonic()` at which the budget began.

    Returns what `finish.py` needs, or None in all processes but the main one.
    """
    tune_for_training(group.device)
    checkpoint = group.from_main(lambda: read_checkpoint(run))
    parent = Model.of_run(Run(Path(config.train.start_from)), "cpu") if config.train.start_from else None
    config = with_size(config)
    # Whatever can fail is tried before the decoding, which is slow.
    check_memory(config, plan_layers(config.model, config.input_shape, training_task(manifest)), group)
    if (backbone := config.backbone) and not (checkpoint or parent):
        group.from_main(lambda: backbones.weights_file(backbone))
    dataset = dataset_for(run, config, manifest, checkpoint.card if checkpoint else None, parent, group)

    layers = plan_layers(config.model, config.input_shape, dataset.task)  # unreadable files may have cost a class
    # The other processes get their weights from the main one when the first step begins.
    network = initial_network(config, layers, dataset, parent) if group.is_main and not checkpoint else Network(layers)
    if checkpoint:  # already here, since the plan and the cached features depend on the weights
        network.load_state_dict(checkpoint.tensors["model"])
    to_device(network, group.device).eval()
    is_new = not (checkpoint or parent)
    plan = group.from_main(lambda: plan_run(config, network, dataset, group))
    if plan.inputs is Inputs.FEATURES:  # training a head is too little work to share
        if not group.is_main:
            return None
        group = ProcessGroup(group.device)

    if checkpoint and plan.epochs and group.from_main(lambda: "val" in learnt_splits(run)):
        checkpoint = None  # its head has learnt the images that must now choose the epoch, so it is fitted anew
    state = starting_state(plan, checkpoint)
    clock = Clock(started, config.train.time, state.seconds)
    _announce(run, plan, network, dataset, group, state)
    lessons = None  # a teacher's answers, when distilling
    if config.train.teacher:
        lessons = lessons_for(run, config, manifest, dataset, clock, group, is_resumed=bool(checkpoint))
        dataset = lessons.remembered_in(dataset)
    # With a backbone, this caches its features and fits the head. Without one it does nothing.
    stage = transfer.first_stage(plan, network, dataset, state, clock, group, is_new)
    plan, network = stage.plan, stage.network
    writer = RunWriter(run, plan, dataset, state.history) if group.is_main else None
    loader = BatchLoader(dataset, plan, group, stage.features)
    trainer = Trainer(plan, network, lessons.given_by(loader) if lessons else loader, state, clock, writer)
    if checkpoint:
        trainer.load_state_dict(checkpoint)
    if stage.head:
        if writer and stage.head.answers:  # before the checkpoint, past which the head is never fitted again
            write_answers(run, stage.head.answers)
        _announce_choice(config, plan)
        trainer.record_head(stage.head)
    trainer.fit(on_epoch)
    if not group.is_main:
        return None
    return Trained(run, dataset, trainer.state, clock, str(group.device), trainer.best_val_probabilities, parent)


def _announce_choice(asked: Config, plan: RunPlan) -> None:
    if (chosen := plan.config.backbone) and chosen != asked.backbone:
        blocks, pooling = (", ".join(map(str, option or ())) for option in (chosen.blocks, chosen.pooling))
        log.info(f"Chosen on held-out images: blocks [{blocks}], pooling [{pooling}].")


def _announce(
    run: Run, plan: RunPlan, network: Network, dataset: Dataset, group: ProcessGroup, state: TrainState
) -> None:
    sizes = ", ".join(f"{len(rows):,} {split}" for split, rows in dataset.rows.items() if len(rows))
    log.info(f"Data: {sizes} images in {counted(len(dataset.classes), 'class')} ({listed(dataset.classes, 8)}).")
    where = f"{group.device.type}{f' in {group.size} processes' if group.size > 1 else ''}"
    action = f"Resuming {run} after step {state.step:,}" if state.step else f"Training {run}"
    log.info(
        f"{action}: {sum(layer.parameters for layer in network.layers):,} parameters, on {where}, {plan.precision}."
    )
