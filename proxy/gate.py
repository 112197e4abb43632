"""What every HTTP request passes first: the check of its key, and the bound on requests in flight.

It is plain ASGI, as Starlette's own middleware hides a client's hanging up. A route is closed unless it is listed here.
"""

import hashlib
import hmac
from collections.abc import Sequence
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from proxy.delivery import error_response
from proxy.errors import ApiError

_OPEN = ("/", "/health", "/live")
_OPERATORS = ("/metrics", "/cluster")  # and all under them


@dataclass(frozen=True)
class Keys:
    clients: Sequence[str] = field(default=(), repr=False)
    admin: str | None = field(default=None, repr=False)


class Gate:
    def __init__(self, app: ASGIApp, keys: Keys, max_in_flight: int) -> None:
        self._app, self._max_in_flight, self._in_flight = app, max_in_flight, 0
        self._admin = _digest(keys.admin) if keys.admin else None
        self._known = [*map(_digest, keys.clients), *filter(None, [self._admin])]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        counts = scope["method"] == "POST" and not _is_for_operators(scope["path"])  # probes pass a full proxy
        try:
            scope["tenant"] = self._tenant(scope)
            if counts and self._in_flight >= self._max_in_flight:
                raise ApiError(
                    429, f"{self._max_in_flight} requests are in flight (--max-in-flight). Try again shortly."
                )
        except ApiError as error:
            await error_response(error)(scope, receive, send)
            return
        self._in_flight += counts
        try:
            await self._app(scope, receive, send)
        finally:
            self._in_flight -= counts

    def _tenant(self, scope: Scope) -> str:
        if not self._known or scope["path"] in _OPEN:
            return ""
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise ApiError(
                401, "This server needs a key. Send it as `Authorization: Bearer KEY`.", code="invalid_api_key"
            )
        # Digests have one length, and every one is compared, so the time taken tells nothing of any key.
        given = _digest(key.strip())
        if not sum(hmac.compare_digest(given, known) for known in self._known):
            raise ApiError(401, "This key is not one of this server's.", code="invalid_api_key")
        if _is_for_operators(scope["path"]) and not hmac.compare_digest(given, self._admin or b""):
            raise ApiError(403, "This route needs the key that the server was given as --admin-key.")
        return given.hex()


def _is_for_operators(path: str) -> bool:
    return any(path == route or path.startswith(f"{route}/") for route in _OPERATORS)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
