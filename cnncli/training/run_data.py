"""The images that a run trains on."""

from dataclasses import replace

from cnncli.config.schema import Config
from cnncli.data.dataset import Dataset, Earlier, prepare
from cnncli.data.manifest import Manifest
from cnncli.layers import kinds
from cnncli.layers.options import ConfigError
from cnncli.runs.folder import Run
from cnncli.runs.lineage import read_earlier
from cnncli.runs.model import Model
from cnncli.runs.split_file import changes_since, read_split
from cnncli.runtime.card import Card
from cnncli.runtime.errors import UserError
from cnncli.support import files
from cnncli.training.distributed import ProcessGroup
from cnncli.training.plan import preprocessing_for
from cnncli.training.teacher import inherited


def dataset_for(
    run: Run, config: Config, manifest: Manifest, resumed: Card | None, parent: Model | None, group: ProcessGroup
) -> Dataset:
    """The decoded and split images.

    Classes, splits and preprocessing carry over from the checkpoint whose card is `resumed`, else from the `parent`
    (the model of `--from`) or the teacher.
    """
    earlier, card = Earlier(), resumed or group.from_main(lambda: parent.card if parent else None)
    if card:
        classes, source = card.classes, Run(parent.folder) if parent and not resumed else run
        # A linear head on a backbone is fitted from nothing, and so owes nothing to the parent's.
        refits = config.backbone and all(isinstance(layer, kinds.Dropout | kinds.Output) for layer in config.model[1:])
        earlier = group.from_main(lambda: read_earlier(source, classes, bool(resumed), with_head=not refits))
    if config.train.teacher and not resumed:
        teachers_card, earlier = group.from_main(lambda: inherited(config, manifest, earlier))
        card = card or teachers_card
    if config.train.teacher:  # a student keeps even the classes that its data lacks
        manifest = replace(manifest, declared=tuple(earlier.classes))
    preprocessing = (
        resumed.preprocessing if resumed else preprocessing_for(config, card.preprocessing if card else None)
    )
    dataset = prepare(manifest, config.data, preprocessing, config.train.seed, earlier)
    if resumed:
        group.from_main(lambda: require_same_data(run, dataset))
    data_digest = files.digest(dataset.images.facts["hash"].tobytes() + dataset.targets.tobytes())
    if len(set(group.gather(data_digest))) > 1:
        raise UserError("The machines do not see the same images and labels under data.path.")
    # Groups come from float arithmetic, which two machines may round differently.
    dataset = replace(dataset, rows=group.from_main(lambda: dataset.rows))
    if len(dataset.rows["train"]) < 2 * group.size:
        raise UserError(f"Training needs at least {2 * group.size} images: two for each process.")
    if config.train.patience and not len(dataset.rows["val"]):
        raise ConfigError("needs validation images, and none could be held out.", "train", "patience")
    return dataset


def require_same_data(run: Run, dataset: Dataset) -> None:
    """Refuse a dataset whose images, labels or splits differ from those in the run's split.csv."""
    if changes := changes_since(read_split(run), dataset):
        advice = (
            "use another folder" if run.parts_file.exists() else "start from this run with `cnn train DATA --from RUN`"
        )
        raise UserError(f"The data has changed since {run} started: {changes}. Restore it to go on, or {advice}.")
