"""What a model costs and gives, for setting one beside another."""

import time
from dataclasses import dataclass
from itertools import repeat, takewhile

import numpy as np

from cnncli.runtime.engine import Engine
from cnncli.support.text import byte_size

MEASURING_SECONDS = 0.5


@dataclass(frozen=True)
class Measured:
    bytes: int
    images_per_second: float
    score: float  # accuracy, or mAP

    def cells(self) -> list[str]:
        """As a table's row."""
        return [byte_size(self.bytes), f"{self.images_per_second:,.0f}", f"{self.score:.1%}"]


def images_per_second(engine: Engine, shape: tuple[int, int, int]) -> float:
    """The `engine`'s rate on all cores, for pixels of this `shape` that are decoded already."""
    batch = np.random.default_rng(0).integers(0, 256, (engine.batch_size, *shape), np.uint8)
    engine(batch)  # the first call allocates
    started = time.perf_counter()
    batches = takewhile(lambda _: time.perf_counter() < started + MEASURING_SECONDS, repeat(batch))
    done = len(batch) * sum(1 for _ in engine.map(engine, batches))
    return done / (time.perf_counter() - started)
