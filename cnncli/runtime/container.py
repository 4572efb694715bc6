"""The limits that Linux control groups put on this process, as Docker, Kubernetes and Slurm set them.

`os.cpu_count` and psutil report the whole machine, however small the container.
"""

from collections.abc import Iterator
from contextlib import suppress
from math import ceil
from pathlib import Path
from typing import NamedTuple


class Memory(NamedTuple):
    total: int
    available: int


def cpu_quota(root: Path = Path("/")) -> int | None:
    """How many cores' worth of time this process may use, rounded up, or None. `root` holds /proc and /sys."""
    quotas = []
    for group in _groups("cpu", root):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():  # no limit is written "max" or -1
            quotas.append(ceil(int(words[0]) / int(words[1])))
    return min(quotas, default=None)


def memory_limits(root: Path = Path("/")) -> Iterator[Memory]:
    """Each limit that applies, and how much of it is left. Cached files count as free, as they are given up."""
    for group in _groups("memory", root):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        usage = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if limit and usage and limit[0].isdigit():
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            cached = sum(int(stat.get(f"total_{key}", stat.get(key, 0))) for key in ("active_file", "inactive_file"))
            yield Memory(int(limit[0]), max(0, int(limit[0]) - int(usage[0]) + cached))


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """This process's group and those above it. Version 1 has a tree for each controller, and version 2 has one."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (group, *group.parents))


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(encoding="utf-8", errors="surrogateescape")
    return ""
