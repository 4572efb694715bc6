"""The images that a run trains on."""

from dataclasses import replace

from cnncli.config.schema import Config
from cnncli.data.dataset import Dataset, Earlier, prepare
from cnncli.data.manifest import Manifest
from cnncli.layers.options import ConfigError
from cnncli.runs.folder import Run
from cnncli.runs.model import Model
from cnncli.runs.split_file import changes_since, read_split, splits_by_content
from cnncli.runtime.errors import UserError
from cnncli.support import files
from cnncli.training.checkpoint import Checkpoint
from cnncli.training.distributed import ProcessGroup
from cnncli.training.plan import preprocessing_for


def dataset_for(
    run: Run,
    config: Config,
    manifest: Manifest,
    checkpoint: Checkpoint | None,
    parent: Model | None,
    group: ProcessGroup,
) -> Dataset:
    """The decoded and split images. A resumed or grown run keeps the classes, splits and pixel levels that it had."""
    preprocessing, earlier, lines = preprocessing_for(config), Earlier(), []
    if card := group.from_main(lambda: checkpoint.card if checkpoint else parent and parent.card):
        lines = group.from_main(lambda: read_split(Run(parent.folder) if parent and not checkpoint else run))
        preprocessing = replace(preprocessing, levels=card.preprocessing.levels)
        earlier = Earlier(card.classes, splits_by_content(lines))
    dataset = prepare(manifest, config.data, preprocessing, config.train.seed, earlier)
    if checkpoint and (changes := changes_since(lines, dataset)):
        raise UserError(
            f"The data has changed since {run} started: {changes}. Restore it to resume, "
            "or start a new run from this one with `cnn train DATA --from RUN`."
        )
    content = files.digest(dataset.images.facts["hash"].tobytes() + dataset.targets.tobytes())
    if len(set(group.gather(content))) > 1:
        raise UserError("The machines do not see the same images and labels under data.path.")
    if len(dataset.rows["train"]) < 2 * group.size:
        raise UserError(f"Training needs at least {2 * group.size} images: two for each process.")
    if config.train.patience and not len(dataset.rows["val"]):
        raise ConfigError("needs validation images, and none could be held out.", "train", "patience")
    return dataset
