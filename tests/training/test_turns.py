"""Runs on the same cores take turns, and none can hold another up for long."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from threading import Barrier

import pytest
import torch

from cnncli.training import turns
from cnncli.training.distributed import ProcessGroup

ALONE = ProcessGroup(torch.device("cpu"))


@pytest.fixture(autouse=True)
def all_cores(monkeypatch):
    monkeypatch.setattr(turns, "CORES", 1)


def test_two_runs_alternate_and_never_step_at_once(monkeypatch):
    monkeypatch.setattr(turns, "TURN_SECONDS", 0.05)
    events, start = [], Barrier(2)

    def run(name):
        with turns.taking_turns(ALONE) as wait:
            start.wait()
            for _ in range(40):
                wait()
                events.append(name)
                time.sleep(0.01)
                events.append(name)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, "ab"))
    assert events[::2] == events[1::2] and len(list(groupby(events))) > 2


def test_a_suspended_run_is_waited_for_only_once(monkeypatch):
    monkeypatch.setattr(turns, "PATIENCE_SECONDS", 0.05)
    with turns.taking_turns(ALONE) as suspended, turns.taking_turns(ALONE) as other:
        suspended()
        other()
        monkeypatch.setattr(turns.FileLock, "acquire", lambda *_, **__: pytest.fail("it waited again"))
        other()


def test_runs_that_leave_room_for_each_other_do_not_wait(monkeypatch):
    monkeypatch.setattr(turns, "CORES", 2 * torch.get_num_threads())
    monkeypatch.setattr(turns.FileLock, "acquire", lambda *_, **__: pytest.fail("it waited"))
    with turns.taking_turns(ALONE) as wait:
        wait()
