"""Batches for the loop: their order, and their way to the device. Randomness follows from seed and step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil

import numpy as np
import torch
from torch import Tensor

from cnncli.data.dataset import Dataset
from cnncli.nn.augment import Draws, augment
from cnncli.nn.cutting import Cut
from cnncli.nn.device import as_images, resident_copy, sent
from cnncli.runtime.parallel import map_ahead
from cnncli.training.distributed import ProcessGroup
from cnncli.training.plan import RunPlan

_ORDER, _AUGMENTATION, _FLIPS = range(3)  # separate random streams
DEVICES_WITH_OWN_MEMORY = ("cuda",)  # the CPU and Apple's GPU read the cache where it lies


@dataclass(frozen=True)
class Batch:
    inputs: Tensor  # this process's share
    targets: Tensor
    size: int  # over all processes


@dataclass(frozen=True)
class Features:
    """What the frozen part of a network, up to the `cut`, makes of some of a dataset's rows."""

    cut: Cut
    rows: np.ndarray  # sorted
    values: np.ndarray
    copies: "Features | None" = None  # of some rows' images as another camera would have taken them

    def take(self, rows: np.ndarray) -> np.ndarray:
        return self.values[np.searchsorted(self.rows, rows)]


@dataclass(frozen=True)
class BatchLoader:
    dataset: Dataset
    plan: RunPlan
    group: ProcessGroup
    features: Features | None = None  # to load in place of pixels
    softened: np.ndarray | None = None  # a teacher's answer for each row, which a batch's targets then end with

    @property
    def steps_per_epoch(self) -> int:
        """Batches are of even size, so that no last one is left with a single image, which batch norm refuses."""
        images = len(self.dataset.rows["train"])
        least = min(self.plan.batch_size, 2 * self.group.size)
        return max(1, min(ceil(images / self.plan.batch_size), images // least))

    def epoch(self, number: int) -> list[np.ndarray]:
        """The dataset's rows for each batch of this epoch."""
        rows, rng = self.dataset.rows["train"], np.random.default_rng([self.plan.config.train.seed, _ORDER, number])
        if self.plan.config.train.balance != "sample":
            return np.array_split(rng.permutation(rows), self.steps_per_epoch)
        strata = self.dataset.task.strata(self.dataset.targets[rows])
        # The last stratum is that of multi-label images with no label.
        stratum_sizes = np.append(self.dataset.counts("train"), np.sum(strata == len(self.dataset.classes)))
        chance = 1 / stratum_sizes[strata]
        return np.array_split(rng.choice(rows, len(rows), p=chance / chance.sum()), self.steps_per_epoch)

    def training(self, batches: Sequence[np.ndarray], epoch: int, first_step: int) -> Iterator[Batch]:
        shares = [rows[self.group.share(len(rows))] for rows in batches]
        phases = self._flip_phases(epoch)
        for number, inputs in enumerate(self._loaded(shares)):
            size = len(batches[number])
            targets = sent(self._targets(shares[number]), inputs.device)
            if self.plan.config.augment.is_on:
                rng = np.random.default_rng([self.plan.config.train.seed, _AUGMENTATION, first_step + number])
                draws = Draws(rng, size, self.group.share(size), None if phases is None else phases[batches[number]])
                inputs, targets = augment(inputs, targets, self.plan.config.augment, draws)
            yield Batch(inputs, targets, size)

    def validation(self, batch_size: int) -> Iterator[Tensor]:
        rows = self.dataset.rows["val"]
        rows = rows[self.group.share(len(rows))]
        return self._loaded([rows[start : start + batch_size] for start in range(0, len(rows), batch_size)])

    def _targets(self, rows: np.ndarray) -> Tensor:
        labels = self.plan.loss.soft_targets(self.dataset.targets[rows])
        return labels if self.softened is None else torch.cat([labels, torch.from_numpy(self.softened[rows])], 1)

    def _flip_phases(self, epoch: int) -> np.ndarray | None:
        """Each image goes through its flips in turn, one for each epoch; this says where it stands.

        Balanced sampling draws an image many times, so there the flips are random.
        """
        if self.plan.config.train.balance == "sample":
            return None
        rng = np.random.default_rng([self.plan.config.train.seed, _FLIPS])
        return rng.integers(4, size=len(self.dataset.targets)) + epoch

    @cached_property
    def _resident(self) -> Tensor | None:
        """All the pixels in the GPU's memory, if they fit."""
        cached = self.dataset.images.cached
        return (
            None
            if cached is None or self.group.device.type not in DEVICES_WITH_OWN_MEMORY
            else resident_copy(cached.rows, self.group.device)
        )

    def _loaded(self, batches: Sequence[np.ndarray]) -> Iterator[Tensor]:
        images, device = self.dataset.images, self.group.device
        if self.features:
            return (sent(torch.from_numpy(values), device) for values in map_ahead(self.features.take, batches, 2))
        if (resident := self._resident) is not None:
            return (as_images(resident[sent(torch.from_numpy(rows), device)]) for rows in batches)
        read = map_ahead(images.take, batches) if images.cached is None else map_ahead(images.take, batches, 2)
        return (as_images(pixels, device) for pixels in read)
