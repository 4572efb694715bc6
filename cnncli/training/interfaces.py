"""Choosing the network interface on which a machine's processes can be reached by those of other machines.

Gloo listens on whatever the host name resolves to. Debian and Ubuntu resolve it to loopback, which no peer can reach.
"""

import ipaddress
import socket
from typing import Any

import psutil

_ANY_PORT = 9


def gloo_interface(store: Any, rank: int, size: int, master: str) -> str | None:
    """The interface that leads to the other machines, if Gloo would not find it. Every process must call this.

    Args:
        store: The `torch.distributed.Store` that the processes share.
        rank: This process's number.
        size: How many processes there are.
        master: The name or address of the first machine.
    """
    own = _address_towards(master)
    store.set(f"address/{rank}", own or "")
    if _address_towards(socket.gethostname()):
        return None
    # The first machine reaches its own name through loopback, so it goes by a peer's address.
    peers = (store.get(f"address/{other}").decode() for other in range(size))
    own = own or next((_address_towards(peer) for peer in peers if peer), None)
    if own is None:
        return None  # all are on this machine
    return next((name for name, found in psutil.net_if_addrs().items() if own in [a.address for a in found]), None)


def _address_towards(host: str) -> str | None:
    """This machine's address on the route to a host. None for loopback, or no route. No packet is sent."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((host, _ANY_PORT))
            address: str = probe.getsockname()[0]
    except OSError:
        return None
    return None if ipaddress.ip_address(address).is_loopback else address
