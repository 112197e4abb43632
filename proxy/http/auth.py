"""What every HTTP request passes: the check of its key, and the bound on requests in flight.

It is plain ASGI, as Starlette's own middleware hides a client's hanging up. A route is closed unless it is listed here.
"""

import hashlib
import hmac
from collections.abc import Sequence
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from proxy.errors import ApiError
from proxy.http.sse import error_response

_OPEN = ("/", "/health", "/live")
_OPERATORS = ("/metrics", "/cluster")  # and all under them


@dataclass(frozen=True)
class Keys:
    """The clients' keys and the operator's."""

    clients: Sequence[str] = field(default=(), repr=False)
    admin: str | None = field(default=None, repr=False)

    def __bool__(self) -> bool:
        return bool(self.clients or self.admin)


class AuthMiddleware:
    """Lets in the requests that have the right key, while there is room and the proxy is not shutting down."""

    def __init__(self, app: ASGIApp, keys: Keys, max_in_flight: int) -> None:
        self.in_flight = 0
        self._app = app
        self._max_in_flight = max_in_flight
        self._closed = False
        self._admin = _digest(keys.admin) if keys.admin else None
        self._known = [*map(_digest, keys.clients), *filter(None, [self._admin])]

    def close(self) -> None:
        """From now on `/health` and new work get a 503. Those in flight go on."""
        self._closed = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_work = scope["method"] == "POST" and not _is_for_operators(scope["path"])  # probes pass a full proxy
        try:
            scope["tenant"] = self._tenant(scope)
            if self._closed and (is_work or scope["path"] == "/health"):
                raise ApiError(503, "The proxy is shutting down, and takes no new requests.", code="shutting_down")
            if is_work and self.in_flight >= self._max_in_flight:
                raise ApiError(
                    429, f"{self._max_in_flight} requests are in flight (--max-in-flight). Try again shortly."
                )
        except ApiError as error:
            response = error_response(error)
            if self._closed:
                response.headers["Connection"] = "close"  # so that the retry can reach another proxy
            await response(scope, receive, send)
            return
        self.in_flight += is_work
        try:
            await self._app(scope, receive, send)
        finally:
            self.in_flight -= is_work

    def _tenant(self, scope: Scope) -> str:
        if not self._known or scope["path"] in _OPEN:
            return ""
        needs_admin = self._needs_admin(scope)
        wanted = "the admin key" if needs_admin else "an API key"
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            message = f"This route needs {wanted}. Send it in the header Authorization: Bearer KEY."
            raise ApiError(401, message, code="invalid_api_key")
        # Digests have one length, and every one is compared, so the time taken tells nothing of any key.
        given = _digest(key.strip())
        if not sum(hmac.compare_digest(given, known) for known in self._known):
            message = f"This key is not one of this server's. This route needs {wanted}."
            raise ApiError(401, message, code="invalid_api_key")
        if needs_admin and self._admin is None:
            raise ApiError(403, "Changing the cluster needs the admin key. Start the server with --admin-key.")
        if needs_admin and not hmac.compare_digest(given, self._admin or b""):
            raise ApiError(403, "This route needs the admin key, which the server was given as --admin-key.")
        return given.hex()

    def _needs_admin(self, scope: Scope) -> bool:
        """Where there is no admin key, an API key may look at the cluster, but not change it."""
        only_reads = scope["method"] in ("GET", "HEAD")
        return _is_for_operators(scope["path"]) and (self._admin is not None or not only_reads)


def _is_for_operators(path: str) -> bool:
    return any(path == route or path.startswith(f"{route}/") for route in _OPERATORS)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
