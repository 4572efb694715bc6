"""Runs that want the same cores take turns at them.

Torch's threads wait for each other by spinning, so two runs at once would each be up to twenty times slower. Fewer
threads would cure that too, but would change how sums are rounded, and a run would no longer repeat.
"""

import math
import os
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from filelock import FileLock

from cnncli.data.cache import cache_folder
from cnncli.runtime.parallel import CORES
from cnncli.support.files import digest
from cnncli.training.distributed import ProcessGroup

TURN_SECONDS = 1.0
PATIENCE_SECONDS = 10.0  # beyond, the other run is taken to be suspended
_POLL_SECONDS = 0.01


@contextmanager
def taking_turns(group: ProcessGroup) -> Iterator[Callable[[], None]]:
    """Gives a function to call before each step, which returns once it is this run's turn."""
    shares_cores = group.device.type == "cpu" and group.size == 1 and 2 * torch.get_num_threads() > CORES
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else "all"
    name = cache_folder() / f"cores-{digest(ascii((platform.node(), cores)).encode())}"
    # Whoever holds `queue` is next, so that a run cannot take the turn straight back.
    queue, turn = (FileLock(f"{name}.{kind}.lock", PATIENCE_SECONDS) for kind in ("queue", "turn"))
    ends = 0.0 if shares_cores else math.inf

    def wait() -> None:
        nonlocal ends
        if time.monotonic() >= ends:
            turn.release()
            try:
                with queue.acquire(poll_interval=_POLL_SECONDS):
                    turn.acquire(poll_interval=_POLL_SECONDS)
                ends = time.monotonic() + TURN_SECONDS
            except OSError:  # a timeout among them. Turns only save time, so the run goes on without
                ends = math.inf

    try:
        yield wait
    finally:
        turn.release()
