"""The address that a worker tells the others to dial."""

import ipaddress
import re
import socket

from baton.settings import WorkerSettings
from serving_core.errors import SetupError
from serving_core.rpc.sockets import reachable_host

_HOST_NAME = re.compile(r"\w[\w.-]*")
_BROADCAST = ipaddress.ip_address("255.255.255.255")
_ADVICE = "Give --advertise-host this machine's own IP address or name, with no port."


def advertised_host_of(worker: WorkerSettings) -> str:
    """Raises `SetupError` for a value by which no other machine could reach this one."""
    if not worker.advertise_host:
        return _checked(reachable_host(worker.host, worker.redis), "--host")
    return _checked(worker.advertise_host.strip(), "--advertise-host")


def _checked(host: str, flag: str) -> str:
    if host.startswith("[") and host.endswith("]"):
        host = host[1:-1]
    address = _as_address(host)
    if address is None:
        if not _HOST_NAME.fullmatch(host):
            raise SetupError(f"{flag} {host!r} is neither an IP address nor a host name. {_ADVICE}")
    elif address.is_unspecified or address.is_multicast or address == _BROADCAST:
        raise SetupError(f"{flag} {host} is not the address of one machine, so others cannot dial it. {_ADVICE}")
    return host


def _as_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Parse it as the resolver does, for which `0` and `::ffff:0:0` are also 0.0.0.0. No name is looked up."""
    try:
        found = socket.getaddrinfo(host, None, flags=socket.AI_NUMERICHOST)
    except (OSError, ValueError):
        return None
    address = ipaddress.ip_address(found[0][4][0])
    if isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped:
        return address.ipv4_mapped
    return address
