"""Listening sockets, and the address that others should dial."""

import contextlib
import errno
import ipaddress
import os
import socket

import psutil

from serving_core.errors import SetupError

ANY_HOST = ("0.0.0.0", "::")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int) -> socket.socket:
    """A non-blocking listener."""
    address = join_address(host, port)
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(
                f"{address} is already in use. Stop what listens there, or choose another --port."
            ) from None
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "No such host"
        raise SetupError(f"Cannot listen on {address}: {reason}. Check --host and --port.") from None
    listener.setblocking(False)
    return listener


def reachable_host(host: str) -> str:
    """For a listener on every interface, the address that this machine's name has."""
    if host not in ANY_HOST:
        return host
    try:
        return socket.gethostbyname(socket.gethostname())
    except OSError:
        raise SetupError(f"Cannot tell which address others reach {host} at. Give --advertise-host.") from None


def interface_of(host: str) -> str | None:
    """The name of the network interface that a listener on `host` uses. None: all of them."""
    if host in ANY_HOST:
        return None
    with contextlib.suppress(ValueError):
        host = "127.0.0.1" if host == "localhost" or ipaddress.ip_address(host).is_loopback else host
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            return name
    raise SetupError(f"This --transport needs --host to be the IP address of a network interface, not {host!r}.")
