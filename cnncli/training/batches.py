"""Batches for the loop: their order, and their way to the device. Randomness follows from seed and step."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil

import numpy as np
import torch
from torch import Tensor

from cnncli.config.schema import Config
from cnncli.data.dataset import Dataset
from cnncli.nn.augment import Draws, augment
from cnncli.nn.device import as_images, resident_copy, sent
from cnncli.nn.objective import Objective
from cnncli.runtime.parallel import map_ahead
from cnncli.scoring.metrics import multi_hot
from cnncli.training.defaults import batch_size_for
from cnncli.training.distributed import ProcessGroup

_ORDER, _AUGMENTATION, _FLIPS = range(3)
_OWN_MEMORY = ("cuda",)  # the CPU and Apple's GPU read the cache where it lies


@dataclass(frozen=True)
class Batch:
    inputs: Tensor  # this process's share
    targets: Tensor
    size: int  # over all processes


@dataclass(frozen=True)
class BatchLoader:
    dataset: Dataset
    config: Config
    objective: Objective
    team: ProcessGroup
    features: Callable[[np.ndarray], np.ndarray] | None = None  # a frozen backbone's for rows, in place of pixels

    @property
    def batch_size(self) -> int:
        return batch_size_for(self.config)

    @property
    def steps_per_epoch(self) -> int:
        """Batches are of even size, so that no last one is left with a single image, which batch norm refuses."""
        images = len(self.dataset.rows["train"])
        least = min(self.batch_size, 2 * self.team.size)
        return max(1, min(ceil(images / self.batch_size), images // least))

    def epoch(self, number: int) -> list[np.ndarray]:
        rows, rng = self.dataset.rows["train"], np.random.default_rng([self.config.train.seed, _ORDER, number])
        if self.config.train.balance != "sample":
            return np.array_split(rng.permutation(rows), self.steps_per_epoch)
        labels, counts = self.dataset.labels[rows], self.dataset.counts("train").clip(1)
        if labels.ndim == 1:
            chance = 1 / counts[labels]
        else:  # an image counts as its rarest label
            chance = (multi_hot(labels, len(counts)) / counts).max(axis=1)
            chance[chance == 0] = 1 / max(1, (chance == 0).sum())
        return np.array_split(rng.choice(rows, len(rows), p=chance / chance.sum()), self.steps_per_epoch)

    def training(self, batches: Sequence[np.ndarray], epoch: int, first_step: int) -> Iterator[Batch]:
        shares = [rows[self.team.share(len(rows))] for rows in batches]
        turns = self._turns(epoch)
        for number, inputs in enumerate(self._loaded(shares)):
            size = len(batches[number])
            targets = sent(self.objective.targets(self.dataset.labels[shares[number]]), inputs.device)
            if self.config.augment.is_on:
                rng = np.random.default_rng([self.config.train.seed, _AUGMENTATION, first_step + number])
                draws = Draws(rng, size, self.team.share(size), None if turns is None else turns[batches[number]])
                inputs, targets = augment(inputs, targets, self.config.augment, draws)
            yield Batch(inputs, targets, size)

    def validation(self, batch_size: int) -> Iterator[Tensor]:
        rows = self.dataset.rows["val"]
        rows = rows[self.team.share(len(rows))]
        return self._loaded([rows[start : start + batch_size] for start in range(0, len(rows), batch_size)])

    def _turns(self, epoch: int) -> np.ndarray | None:
        """Each image's place in its round of flips. Balanced sampling draws an image many times, so it has none."""
        if self.config.train.balance == "sample":
            return None
        return (
            np.random.default_rng([self.config.train.seed, _FLIPS]).integers(4, size=len(self.dataset.labels)) + epoch
        )

    @cached_property
    def _resident(self) -> Tensor | None:
        cached = self.dataset.images.cached
        return (
            None
            if cached is None or self.team.device.type not in _OWN_MEMORY
            else resident_copy(cached.rows, self.team.device)
        )

    def _loaded(self, batches: Sequence[np.ndarray]) -> Iterator[Tensor]:
        images, device = self.dataset.images, self.team.device
        if self.features:
            return (sent(torch.from_numpy(values), device) for values in map_ahead(self.features, batches, 2))
        if (resident := self._resident) is not None:
            return (as_images(resident[sent(torch.from_numpy(rows), device)]) for rows in batches)
        read = map_ahead(images.take, batches) if images.cached is None else map_ahead(images.take, batches, 2)
        return (as_images(pixels, device) for pixels in read)
