"""All that differs between one process and many."""

from __future__ import annotations  # some builds of torch have no `distributed.Store`

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from cnncli.runtime.errors import CnnError

Value = TypeVar("Value")

_GREETING_SECONDS = 60


class ProcessGroup:
    """One process alone. Only the main process writes and prints."""

    rank, size = 0, 1

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> slice:
        """This process's part of so many items. The parts are in order, and cover each item once."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def from_main(self, make: Callable[[], Value]) -> Value:
        """What the main process alone computes, or its error, for everyone."""
        return make()

    def gather(self, value: Value) -> list[Value]:
        return [value]

    def minimum(self, *values: int) -> list[int]:
        return list(values)

    def parallel(self, network: nn.Module, has_idle_weights: bool) -> nn.Module:
        return network

    def without_sync(self, parallel: nn.Module) -> AbstractContextManager[Any]:
        return nullcontext()

    def align_buffers(self, network: nn.Module) -> None:
        """Give everyone the main process's batch-norm statistics, since those are the ones that get saved."""


class DistributedGroup(ProcessGroup):
    def __init__(self, device: torch.device, store: distributed.Store, rank: int, size: int, local_rank: int) -> None:
        if device.type == "cuda":
            torch.cuda.set_device(local_rank)
        super().__init__(torch.device("cuda", local_rank) if device.type == "cuda" else torch.device("cpu"))
        self.rank, self.size = rank, size
        # All waiting is done on this group, whose patience outlasts the building of any cache.
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(days=7))
        try:
            distributed.monitored_barrier(timeout=timedelta(seconds=_GREETING_SECONDS))
        except RuntimeError as error:  # or a blocked connection would look like that patience
            distributed.destroy_process_group()
            raise CnnError(
                f"The processes met, but their messages did not arrive in {_GREETING_SECONDS} s. Check the firewall, "
                "or name the network interface in GLOO_SOCKET_IFNAME."
            ) from error
        self.gradients: Any = (
            distributed.new_group(backend="nccl") if device.type == "cuda" and distributed.is_nccl_available() else None
        )

    def from_main(self, make: Callable[[], Value]) -> Value:
        box: list[Any] = [None]
        if self.is_main:
            try:
                box = [make()]
            except CnnError as error:
                box = [error]
        distributed.broadcast_object_list(box)
        if isinstance(box[0], CnnError):
            raise box[0]
        return box[0]

    def gather(self, value: Value) -> list[Value]:
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value)
        return values

    def minimum(self, *values: int) -> list[int]:
        agreed = torch.tensor(values)
        distributed.all_reduce(agreed, distributed.ReduceOp.MIN)
        return agreed.tolist()

    def parallel(self, network: nn.Module, has_idle_weights: bool) -> nn.Module:
        distributed.barrier()
        return DistributedDataParallel(network, process_group=self.gradients, find_unused_parameters=has_idle_weights)

    def without_sync(self, parallel: nn.Module) -> AbstractContextManager[Any]:
        return parallel.no_sync()  # type: ignore[operator]

    def align_buffers(self, network: nn.Module) -> None:
        distributed.barrier()  # the main process may still be writing
        for buffer in network.buffers():
            distributed.broadcast(buffer, 0, self.gradients)
