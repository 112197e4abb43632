"""A worker's `/health`, `/live` and `/metrics`. They have a thread, as loading the model holds the event loop up."""

import asyncio
import hmac
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST

from serving_core.rpc.auth import is_loopback
from serving_core.rpc.sockets import listen
from serving_core.web_pages import WebPageRules

_PATIENCE_S = 5.0
_NO_WEB_PAGES = b"Without --admin-key, a worker answers only to localhost or its address, and to no web page.\n"


class WorkerHttp(ThreadingHTTPServer):
    def __init__(self, host: str, port: int, admin_key: str | None) -> None:
        super().__init__((host, port), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listen(host, port, "--metrics-port")
        self.port: int = self.socket.getsockname()[1]
        self._key, self._loop = admin_key, asyncio.get_running_loop()
        self._worker: tuple[Callable[[], str], Callable[[], bytes]] | None = None
        # Beyond loopback, scrapers call it by names that it cannot know.
        self.web_pages = WebPageRules(hosts=[host]) if is_loopback(host) and not admin_key else None
        threading.Thread(target=self.serve_forever, args=[60], daemon=True).start()

    def tell_of(self, state: Callable[[], str], metrics: Callable[[], bytes]) -> None:
        """Once the model is loaded. Both are called on the event loop."""
        self._worker = state, metrics

    def answer(self, path: str, authorization: str) -> tuple[int, bytes]:
        if path not in ("/health", "/live", "/metrics"):
            return 404, b"A worker has /health, /live and /metrics. Requests go to the proxy.\n"
        scheme, _, key = authorization.encode(errors="replace").partition(b" ")
        if path == "/metrics" and self._key and not (scheme.lower() == b"bearer" and self._knows(key.strip())):
            return 401, b"Send this worker's --admin-key as `Authorization: Bearer KEY`.\n"
        if self._worker is None:
            return 200 if path == "/live" else 503, b"loading\n"
        state, metrics = self._worker

        async def on_the_loop() -> tuple[int, bytes]:
            if path == "/metrics":
                return 200, metrics()
            return 200 if path == "/live" or state() == "ready" else 503, f"{state()}\n".encode()

        try:
            return asyncio.run_coroutine_threadsafe(on_the_loop(), self._loop).result(_PATIENCE_S)
        except TimeoutError:
            return 503, b"frozen\n"

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A caller that hangs up is no news."""

    def _knows(self, key: bytes) -> bool:
        return hmac.compare_digest(key, (self._key or "").encode())


class _Handler(BaseHTTPRequestHandler):
    server: WorkerHttp
    timeout = _PATIENCE_S

    def do_GET(self) -> None:
        rules, headers = self.server.web_pages, self.headers
        if rules and rules.refusal(headers.get("Host"), headers.get("Origin"), headers.get("Sec-Fetch-Site")):
            status, body = 403, _NO_WEB_PAGES
        else:
            status, body = self.server.answer(self.path.partition("?")[0], headers.get("Authorization", ""))
        self.send_response(status)
        self.send_header("Content-Type", CONTENT_TYPE_LATEST)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass
