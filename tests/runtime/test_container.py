from pathlib import Path

import pytest

from cnncli.runtime.container import cpu_quota, memory_limits

VERSION_2 = {
    "proc/self/cgroup": "0::/job/step\n",
    "sys/fs/cgroup/job/cpu.max": "250000 100000\n",
    "sys/fs/cgroup/job/memory.max": "1000\n",
    "sys/fs/cgroup/job/memory.current": "900\n",
    "sys/fs/cgroup/job/memory.stat": "anon 400\nactive_file 200\ninactive_file 300\n",
    "sys/fs/cgroup/job/step/cpu.max": "max 100000\n",
    "sys/fs/cgroup/job/step/memory.max": "max\n",
    "sys/fs/cgroup/job/step/memory.current": "900\n",
}
# Docker mounts the container's own group at the top, although /proc gives its path on the host.
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n1:cpuset:/\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "250000\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "900\n",
    "sys/fs/cgroup/memory/memory.stat": "active_file 1\ntotal_active_file 200\ntotal_inactive_file 300\n",
}


def root_with(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    return Path()


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_a_containers_limits_are_seen(files):
    root = root_with(files)
    assert (cpu_quota(root), list(memory_limits(root))) == (3, [(1000, 600)])


def test_without_limits_there_are_none():
    assert (cpu_quota(Path()), list(memory_limits(Path()))) == (None, [])
    assert cpu_quota(root_with(VERSION_1 | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1\n"})) is None
