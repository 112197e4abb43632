"""What every HTTP request passes: the check of its key, and the limit on requests in flight.

This is plain ASGI, because Starlette's own middleware hides a client's disconnect.
"""

import hashlib
import hmac
from collections.abc import Sequence
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from proxy.coordination.interface import CoordinatorApi
from proxy.errors import ApiError
from proxy.http.sse import error_response

_PUBLIC_PATHS = ("/", "/health", "/live")  # every other route needs a key, if the server has any
_ADMIN_PATHS = ("/metrics", "/cluster")  # and all the paths under them


@dataclass(frozen=True)
class Keys:
    """The clients' API keys, and the admin key."""

    clients: Sequence[str] = field(default=(), repr=False)
    admin: str | None = field(default=None, repr=False)

    def __bool__(self) -> bool:
        return bool(self.clients or self.admin)


class AuthMiddleware:
    """Lets in the requests that have the right key, while there is room and the proxy is not shutting down."""

    def __init__(self, app: ASGIApp, keys: Keys, coordinator: CoordinatorApi) -> None:
        self._app = app
        self._coordinator = coordinator
        self._admin_digest = _digest(keys.admin) if keys.admin else None
        self._known_digests = [_digest(key) for key in keys.clients]
        if self._admin_digest:
            self._known_digests.append(self._admin_digest)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Only clients' work counts against the limit, so that probes and operators can reach a full proxy.
        is_work = scope["method"] == "POST" and not _is_admin_path(scope["path"])
        try:
            scope["tenant"] = self._authenticate(scope)
            if is_work:
                scope["serving"] = await self._coordinator.admit()
            elif scope["path"] == "/health":
                await self._coordinator.check_open()
        except ApiError as error:
            response = error_response(error)
            if error.code == "shutting_down":
                response.headers["Connection"] = "close"  # so that the retry can reach another proxy
            await response(scope, receive, send)
            return
        if not is_work:
            await self._app(scope, receive, send)
            return
        try:
            await self._app(scope, receive, send)
        finally:
            self._coordinator.release()

    def _authenticate(self, scope: Scope) -> str:
        """Return the request's tenant: its key's digest, or the empty string if it needs no key."""
        if not self._known_digests or scope["path"] in _PUBLIC_PATHS:
            return ""
        needs_admin = self._needs_admin_key(scope)
        wanted = "the admin key" if needs_admin else "an API key"
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            message = f"This route needs {wanted}. Send it in the header Authorization: Bearer KEY."
            raise ApiError(401, message, code="invalid_api_key")

        # Digests have one length, and every one is compared, so the time taken tells nothing of any key.
        digest = _digest(key.strip())
        matches = [hmac.compare_digest(digest, known) for known in self._known_digests]
        if not any(matches):
            message = f"This key is not one of this server's. This route needs {wanted}."
            raise ApiError(401, message, code="invalid_api_key")
        if needs_admin:
            if self._admin_digest is None:
                raise ApiError(403, "Changing the cluster needs the admin key. Start the server with --admin-key.")
            if not hmac.compare_digest(digest, self._admin_digest):
                raise ApiError(403, "This route needs the admin key, which the server was given as --admin-key.")
        return digest.hex()

    def _needs_admin_key(self, scope: Scope) -> bool:
        """Where there is no admin key, an API key may look at the cluster, but not change it."""
        if not _is_admin_path(scope["path"]):
            return False
        only_reads = scope["method"] in ("GET", "HEAD")
        return self._admin_digest is not None or not only_reads


def _is_admin_path(path: str) -> bool:
    return any(path == root or path.startswith(f"{root}/") for root in _ADMIN_PATHS)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
