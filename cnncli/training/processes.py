"""Forming a process group: alone, under torchrun, or with local processes that this one starts."""

from __future__ import annotations  # some builds of torch have no `distributed.Store`

import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
from torch import distributed

from cnncli.nn.device import choose_device
from cnncli.runtime.errors import CnnError, UserError
from cnncli.support import machine
from cnncli.training.distributed import DistributedGroup, ProcessGroup
from cnncli.training.interfaces import gloo_interface

_STORE_VARIABLE = "CNN_GROUP_STORE"
_LOOPBACKS = {"linux": "lo", "darwin": "lo0"}


@contextmanager
def join(device_name: str, processes: int) -> Iterator[ProcessGroup]:
    device = choose_device(device_name)
    if (processes > 1 or machine.rank() is not None) and not distributed.is_available():
        raise UserError(f"This build of torch ({torch.__version__}) can train in one process only.")
    if machine.rank() is not None:
        if processes > 1 or device.index is not None:
            raise UserError("Under torchrun, its --nproc-per-node sets the processes, and each takes its own GPU.")
        with _closing(_join_launched(device)) as group:
            yield group
    elif processes > 1:
        with (
            _workers(device, processes) as (store, children),
            _closing(DistributedGroup(device, _meet(store, 0, processes, children), 0, processes, 0)) as group,
        ):
            yield group
    else:
        yield ProcessGroup(device)


def job_name() -> str | None:
    """A name that is the same each time that one torchrun restarts its workers."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    launcher = psutil.Process(os.getppid())
    return f"{os.environ['TORCHELASTIC_RUN_ID']} {launcher.pid} {launcher.create_time():.0f}"


def _join_launched(device: torch.device) -> ProcessGroup:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if path := os.environ.get(_STORE_VARIABLE):
        store = _meet(distributed.FileStore(path, size), rank, size)
    else:
        store = _meet(next(distributed.rendezvous("env://"))[0], rank, size)
        if interface := gloo_interface(store, rank, size, os.environ["MASTER_ADDR"]):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return DistributedGroup(device, store, rank, size, machine.local_rank())


def _meet(
    store: distributed.Store, rank: int, size: int, children: Sequence[subprocess.Popen] = ()
) -> distributed.Store:
    """Wait for everyone, and agree on a fresh part of the store: torchrun's still holds the workers that died."""
    name = uuid.uuid4().hex
    if rank:
        store.set(f"hello/{rank}", name)
        name = store.get(f"reply/{name}").decode()
        store.add(f"arrived/{name}", 1)
    while not rank and store.add(f"arrived/{name}", 0) < size - 1:
        if any(child.poll() is not None for child in children):
            raise RuntimeError("a process ended before it joined")
        for other in range(1, size):
            if store.check([f"hello/{other}"]):
                store.set(f"reply/{store.get(f'hello/{other}').decode()}", name)
        time.sleep(0.05)
    return distributed.PrefixStore(name, store)


@contextmanager
def _closing(group: ProcessGroup) -> Iterator[ProcessGroup]:
    try:
        yield group
    finally:
        distributed.destroy_process_group()


@contextmanager
def _workers(device: torch.device, size: int) -> Iterator[tuple[distributed.Store, list[subprocess.Popen]]]:
    """Start the other processes. They need no arguments: the main process tells them the config."""
    if device.index or device.type == "mps":
        raise UserError("--processes takes --device cpu, or cuda for one GPU each, counted from the first.")
    if device.type == "cuda" and size > torch.cuda.device_count():
        raise UserError(f"--processes {size} needs as many GPUs, and there are {torch.cuda.device_count()}.")
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // size))
    if loopback := _LOOPBACKS.get(sys.platform):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, Path(folder, "errors").open("w+") as errors:
        path = os.path.join(folder, "store")
        shared = {_STORE_VARIABLE: path, "WORLD_SIZE": str(size), "OMP_NUM_THREADS": str(torch.get_num_threads())}
        command = [sys.executable, "-m", "cnncli", "train", "--device", device.type]
        children = [
            subprocess.Popen(command, env=os.environ | shared | {"RANK": str(rank)}, stdout=errors, stderr=errors)
            for rank in range(1, size)
        ]
        try:
            yield distributed.FileStore(path, size), children
        except RuntimeError as error:  # which is how a lost connection shows
            time.sleep(1)  # for the lost process to finish dying
            if not any(child.poll() for child in children):
                raise
            errors.seek(0)
            raise CnnError(f"One of the processes ended early. {errors.read()[-1000:]}".strip()) from error
        finally:
            torch.set_num_threads(threads)
            for child in children:
                child.kill()
                child.wait()
