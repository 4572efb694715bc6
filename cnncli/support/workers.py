"""Work on other Python processes, for what would hold the interpreter's lock on threads.

`multiprocessing` would run a user's script again in each of them, or fork torch's threads. These only read a pipe, and
so end with the process that started them, however that ends.
"""

import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

from cnncli.runtime.parallel import THREADS, Item, Result, map_ahead

# In a frozen or embedding program, the executable is that program.
ARE_AVAILABLE = THREADS > 1 and Path(sys.executable or "").name.lower().startswith("python")


def map_in_processes(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map_ahead`, for a function that can be pickled and that changes nothing."""
    settings = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-m", __name__]
    workers = [Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=settings) for _ in range(THREADS)]
    idle: SimpleQueue[Any] = SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def ask(item: Item) -> Result:
        worker = idle.get()
        try:
            _send((function, item), worker.stdin)
            return pickle.load(worker.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):  # if the work is at fault, it fails here too, and says why
            worker.kill()
            return function(item)
        finally:
            idle.put(worker)

    try:
        yield from map_ahead(ask, items)
    finally:
        for worker in workers:
            with suppress(OSError), worker:  # which closes its pipes
                worker.kill()


def _send(value: object, pipe: Any) -> None:
    pickle.dump(value, pipe)
    pipe.flush()


if __name__ == "__main__":
    while True:
        work, given = pickle.load(sys.stdin.buffer)
        _send(work(given), sys.stdout.buffer)
