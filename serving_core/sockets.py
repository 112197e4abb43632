"""Listening sockets, and the address that others should dial."""

import errno
import os
import socket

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
