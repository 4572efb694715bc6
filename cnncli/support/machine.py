"""What can be learned about this machine without importing torch."""

import os
import shutil
import subprocess
from functools import cache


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


def rank() -> int | None:
    """This process's number in a group that a launcher started, or None."""
    return int(os.environ["RANK"]) if "RANK" in os.environ and "WORLD_SIZE" in os.environ else None
