import math
import subprocess
import sys
import time
from contextlib import suppress
from itertools import count

import psutil
import pytest

from cnncli.support.workers import map_in_processes


def started_since(before):
    return set(psutil.Process().children()) - before


def is_at_work(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_results_come_in_order_even_if_the_workers_are_killed():
    before = set(psutil.Process().children())
    results = map_in_processes(math.factorial, range(200))
    first = next(results)
    workers = started_since(before)
    assert workers
    for worker in workers:
        worker.kill()
    assert [first, *results] == [math.factorial(number) for number in range(200)]


def test_an_error_in_the_work_is_raised_here_and_leaves_no_worker():
    before = set(psutil.Process().children())
    with pytest.raises(ValueError, match="negative"):
        list(map_in_processes(math.factorial, count(5, -1)))
    assert not started_since(before)


def test_workers_end_with_a_process_that_is_killed():
    code = "from cnncli.support.workers import *; r = map_in_processes(abs, range(999)); print(next(r)); input()"
    with subprocess.Popen([sys.executable, "-uc", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline().strip() == b"0"
        workers = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    deadline = time.monotonic() + 30
    while any(map(is_at_work, workers)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert workers and not any(map(is_at_work, workers))
