"""Process groups on systems unlike this one, which are imitated."""

import runpy
import socket
from types import SimpleNamespace
from unittest.mock import MagicMock

import psutil
import pytest
import torch

from cnncli import UserError
from cnncli.training import distributed, processes
from cnncli.training.interfaces import gloo_interface


def test_one_process_needs_no_torch_distributed(monkeypatch):
    """As on Jetson and with ROCm on Windows, where that module has little but `is_available`."""
    monkeypatch.setattr(torch, "distributed", SimpleNamespace(is_available=lambda: False))
    runpy.run_path(distributed.__file__)
    join = runpy.run_path(processes.__file__)["join"]
    with join("cpu", 1) as group:
        assert group.size == 1
    with pytest.raises(UserError, match="one process only"), join("cpu", 2):
        pass


@pytest.mark.parametrize(
    ("routes", "peer", "interface"),
    [
        ({"own": "127.0.0.1", "first": "192.0.2.2"}, "", "eth1"),
        ({"own": "127.0.0.1", "first": "127.0.0.1", "192.0.2.1": "192.0.2.2"}, "192.0.2.1", "eth1"),
        ({"own": "127.0.0.1", "first": "127.0.0.1"}, "", None),
        ({"own": "192.0.2.2", "first": "192.0.2.2"}, "", None),
    ],
    ids=["another machine", "the first machine", "one machine", "a name that resolves well"],
)
def test_a_host_name_on_loopback_does_not_hide_a_machine_from_its_peers(routes, peer, interface, monkeypatch):
    probe = MagicMock()  # no real socket is opened
    probe.__enter__.return_value = probe
    probe.getsockname = lambda: (routes[probe.connect.call_args[0][0][0]], 1)
    monkeypatch.setattr(socket, "socket", lambda *_: probe)
    monkeypatch.setattr(socket, "gethostname", lambda: "own")
    addresses = {"lo": "127.0.0.1", "docker0": "198.51.100.1", "eth1": "192.0.2.2"}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {n: [SimpleNamespace(address=a)] for n, a in addresses.items()})
    values = {"address/1": peer}
    store = SimpleNamespace(set=values.__setitem__, get=lambda key: values[key].encode())
    assert gloo_interface(store, 0, 2, "first") == interface
