"""What can be learned about this machine without importing torch."""

import os
import shutil
import subprocess
from functools import cache

from cnncli.runtime.container import Memory, memory_limits


@cache
def nvidia_gpu() -> str | None:
    """The name of the first NVIDIA GPU that the driver sees."""
    if not (program := shutil.which("nvidia-smi")):
        return None
    try:
        query = [program, "--query-gpu=name", "--format=csv,noheader"]
        names = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return names.partition("\n")[0].strip() or None


def memory() -> Memory:
    """The machine's memory, or the container's if that is less."""
    import psutil

    whole = psutil.virtual_memory()
    limits = [Memory(whole.total, whole.available), *memory_limits()]
    return Memory(min(limit.total for limit in limits), min(limit.available for limit in limits))


def local_rank() -> int:
    """This process's number among those on its machine, which is also its GPU's."""
    return 0 if (number := rank()) is None else int(os.environ.get("LOCAL_RANK", number))


def rank() -> int | None:
    """This process's number in a group that a launcher started, or None."""
    return int(os.environ["RANK"]) if "RANK" in os.environ and "WORLD_SIZE" in os.environ else None
