"""Images without labels, on which a student can learn a teacher's answers."""

from dataclasses import replace

import numpy as np

from cnncli.config.data import Data
from cnncli.data.dataset import Dataset, named_groups
from cnncli.data.groups import Exposure, Groups, find_groups
from cnncli.data.images import load_images
from cnncli.data.manifest import Manifest, Sample
from cnncli.data.signatures import are_among, signatures_of
from cnncli.data.sources import locate, scan
from cnncli.data.splits import first_rows
from cnncli.layers.options import ConfigError
from cnncli.support.progress import log
from cnncli.support.text import counted


def unlabelled_samples(manifest: Manifest, data: Data) -> list[Sample]:
    """The `manifest`'s own training images that have no label, and those in `data.unlabelled`."""
    samples = [sample for sample in manifest.samples if not sample.is_labelled and sample.split == "train"]
    if not data.unlabelled:
        return samples
    if not locate(data.unlabelled).exists():
        raise ConfigError(f"{data.unlabelled} does not exist.", "data", "unlabelled")
    group = None if manifest.table else data.group  # a table's column says nothing of other files
    return samples + scan(Data(path=data.unlabelled, labels="none", group=group)).samples


def with_unlabelled(dataset: Dataset, samples: list[Sample], data: Data) -> tuple[Dataset, np.ndarray]:
    """The `dataset` with a row for each of these `samples`, in no split; and the rows of those that may be trained on.

    Those are readable, new, and not related to a held-out image. Their order follows from their content alone.
    """
    if not samples:
        return dataset, np.zeros(0, int)
    first, every = len(dataset.samples), dataset.samples + samples
    images = load_images([sample.source for sample in every], dataset.images.preprocessing)
    images = replace(images, paths=[sample.path for sample in every])
    signatures = signatures_of(images, named_groups(every, data), look=data.related)
    rows = np.setdiff1d(np.arange(first, len(every)), list(images.errors))
    if unreadable := len(samples) - len(rows):
        log.warning(f"Left out {counted(unreadable, 'unlabelled image')} that cannot be read.")
    rows = rows[np.argsort(signatures["hash"][rows], kind="stable")]
    is_first = first_rows(signatures["fingerprint"][rows]) == np.arange(len(rows))
    rows = rows[is_first & ~are_among(signatures[rows], dataset.signatures)]
    held_out = dataset.signatures[np.concatenate([dataset.rows["val"], dataset.rows["test"]])]
    if len(rows) and len(held_out):
        is_apart = find_groups(signatures[rows], held_out).exposure == Exposure.NEW
        if related := int((~is_apart).sum()):
            log.info(f"Left out {counted(related, 'unlabelled image')} related to a validation or test image.")
        rows = rows[is_apart]
    targets = np.concatenate(
        [dataset.targets, np.zeros_like(dataset.targets, shape=(len(samples), *dataset.targets.shape[1:]))]
    )
    groups = Groups.none(len(every))  # the splits are made, and steps need no groups
    return replace(dataset, samples=every, targets=targets, images=images, signatures=signatures, groups=groups), rows
