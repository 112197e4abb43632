"""Keeps web pages away from a server that has no key.

A browser lets any page send a POST to 127.0.0.1, and then names that page in `Origin`. A page can also point its own
DNS name at 127.0.0.1 and read the answers (DNS rebinding). Then `Host` has that name.
"""

import functools
import ipaddress
import re
import socket
from collections.abc import Iterable

from serving_core.errors import SetupError

ANY = "*"

# What a container calls the machine that it runs on.
_CONTAINER_HOSTS = ("host.docker.internal", "host.containers.internal")
_NAME = r"\[[0-9a-f:.]+\]|[a-z0-9_.-]+"
_HOST = re.compile(rf"(?P<name>{_NAME})(:\d+)?")
_ORIGIN = re.compile(rf"[a-z][a-z0-9+.-]*://({_NAME})(:\d+)?")
_SHOWN_CHARS = 200


class WebPageRules:
    """The host names that a server answers to, and the origins whose pages may call it."""

    def __init__(self, origins: Iterable[str] = (), hosts: Iterable[str] = ()) -> None:
        self.origins = [_read_origin(origin) for origin in origins]
        self._hosts = {_read_host(host) for host in hosts}
        self._hosts |= {"localhost", socket.gethostname().lower(), *_CONTAINER_HOSTS}

    def refusal(self, host: str | None, origin: str | None, fetch_site: str | None) -> str | None:
        """Why a request with these `Host`, `Origin` and `Sec-Fetch-Site` headers is refused, or None."""
        if host is not None and not self._answers_to(host):
            return (
                f"This server has no key, so it does not answer to the Host {host[:_SHOWN_CHARS]!r}. "
                "Call it as localhost or by its IP address, or start it with a key, or with --allowed-hosts NAME."
            )
        if origin is None or origin in self.origins or ANY in self.origins:
            return None
        # Where a gateway has rewritten Host, only the browser knows that the page is the server's own.
        if fetch_site == "same-origin" or origin.partition("://")[2] == (host or "?").lower():
            return None
        return (
            f"This server has no key, so a web page from the Origin {origin[:_SHOWN_CHARS]!r} may not use it. "
            "To let it, start the server with --allowed-origins ORIGIN."
        )

    def _answers_to(self, host: str) -> bool:
        if ANY in self._hosts:
            return True
        name = _name_in(host)
        if name is None:
            return False
        return name in self._hosts or name.endswith(".localhost") or _is_address(name)


def _name_in(host: str) -> str | None:
    found = _HOST.fullmatch(host.lower())
    return found["name"].removesuffix(".") if found else None


@functools.lru_cache(maxsize=16)  # most requests have the same Host
def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return False
    return True


def _read_host(given: str) -> str:
    name = given if given == ANY or _is_address(given) else _name_in(given)
    if name is None:
        raise SetupError(
            f"--allowed-hosts {given!r} is not a host name. Give one name a flag, such as llm.example.com."
        )
    return name


def _read_origin(given: str) -> str:
    """As a browser writes it: in lower case, with no final slash and no default port."""
    origin = given.lower().removesuffix("/")
    if origin != ANY and not _ORIGIN.fullmatch(origin):
        raise SetupError(
            f"--allowed-origins {given!r} is not an origin. "
            "Give one a flag, with a scheme and no path, such as http://localhost:5173, or * for all."
        )
    default_port = {"http": ":80", "https": ":443"}.get(origin.partition(":")[0], "")
    return origin.removesuffix(default_port)
