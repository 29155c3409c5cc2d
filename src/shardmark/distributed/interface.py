"""The one address at which a rank listens for the others."""

import ipaddress
import os
import socket
from contextlib import suppress
from typing import Any

import psutil

_SETTINGS = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
_OF_CONTAINERS = ("docker", "br-", "veth", "virbr")


def own_address(store: Any, is_one_machine: bool) -> str:
    """That of the interface that gloo or NCCL is told to use, or else one by which other machines can reach this."""
    addresses = _addresses()
    for setting in filter(os.environ.get, _SETTINGS):
        named = [address for name, address in addresses if _is_named(name, os.environ[setting], setting)]
        if named:
            return min(named, key=_is_loopback)
    if is_one_machine:
        return "127.0.0.1"
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    candidates = [_route_to(getattr(store, "host", "")), _route_to(socket.gethostname())]
    candidates += [address for name, address in addresses if not name.startswith(_OF_CONTAINERS)]
    return min(filter(None, candidates), key=_is_loopback, default="127.0.0.1")


def _addresses() -> list[tuple[str, str]]:
    """Those of the interfaces that are up, IPv4 first."""
    states = psutil.net_if_stats()
    found = [
        (each.family != socket.AF_INET, name, each.address)
        for name, own in psutil.net_if_addrs().items()
        for each in own
        if each.family in (socket.AF_INET, socket.AF_INET6)
        and "%" not in each.address
        and name in states
        and states[name].isup
    ]
    return [(name, address) for _, name, address in sorted(found)]


def _is_named(interface: str, names: str, setting: str) -> bool:
    """gloo takes a list of names. NCCL takes prefixes, or names after "=", and "^" in front excludes them."""
    excludes, names = names.startswith("^"), names.removeprefix("^")
    is_exact = names.startswith("=") or setting.startswith("GLOO")
    listed = tuple(names.removeprefix("=").split(","))
    return excludes != (interface in listed if is_exact else interface.startswith(listed))


def _route_to(host: str) -> str:
    """The address from which this machine reaches a host. Empty if it does not."""
    with suppress(OSError):
        family, _, _, _, target = min(socket.getaddrinfo(host or None, 1, type=socket.SOCK_DGRAM))  # IPv4 first
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # this only picks a route, and sends nothing
            return str(probe.getsockname()[0])
    return ""


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
