"""Listening sockets, and the address that others should dial."""

import contextlib
import errno
import ipaddress
import os
import resource
import socket
from urllib.parse import urlsplit

import psutil

from serving_core.errors import SetupError

ANY_HOST = ("0.0.0.0", "::")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def address_family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    """A non-blocking listener. `flag` is the flag that sets the port, for error messages."""
    address = join_address(host, port)
    try:
        listener = socket.create_server((host, port), family=address_family(host), backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(
                f"{address} is already in use. Stop what listens there, or choose another {flag}."
            ) from None
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "No such host"
        raise SetupError(f"Cannot listen on {address}: {reason}. Check --host and {flag}.") from None
    listener.setblocking(False)
    return listener


def reachable_host(host: str, directory_url: str = "") -> str:
    """The address at which others reach a listener on `host`.

    For a listener on every interface, that is the address of the interface that leads to the
    directory, or else the address of this machine's name.
    """
    if host not in ANY_HOST:
        return host
    found = []
    with contextlib.suppress(OSError, ValueError), socket.socket(address_family(host), socket.SOCK_DGRAM) as probe:
        probe.connect((urlsplit(directory_url).hostname or "localhost", 9))  # which only looks the route up
        found.append(probe.getsockname()[0])
    with contextlib.suppress(OSError):
        found.append(socket.gethostbyname(socket.gethostname()))
    if not found:
        raise SetupError(f"Cannot tell which address others reach {host} at. Give --advertise-host.")
    return str(min(found, key=lambda address: ipaddress.ip_address(address).is_loopback))


def dialled_host(host: str, advertised_host: str) -> str:
    """One address of a listener on `host`, for a library that cannot take "all of them"."""
    return advertised_host if host in ANY_HOST else host


def interface_of(host: str) -> str | None:
    """The name of the network interface that a listener on `host` uses. None: all of them."""
    if host in ANY_HOST:
        return None
    with contextlib.suppress(ValueError):
        if host == "localhost" or ipaddress.ip_address(host).is_loopback:
            host = "127.0.0.1"
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            return name
    raise SetupError(f"This --transport needs --host to be the IP address of a network interface, not {host!r}.")


def allow_many_sockets() -> None:
    """The usual limit of 1,024 open files would be reached at about a thousand streams."""
    with contextlib.suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
