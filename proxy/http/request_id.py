"""Gives each HTTP request an id and a span, and counts its status. Like the gate, it is plain ASGI."""

import re
import uuid
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serving_core.telemetry.tracing import Span, Tracer

_ROUTES = ("/v1/completions", "/v1/chat/completions")
_USABLE_ID = re.compile(r"[A-Za-z0-9_.:=+/-]{1,128}")  # it goes into logs and headers


class RequestIdMiddleware:
    def __init__(self, app: ASGIApp, tracer: Tracer, on_answer: Callable[[Span, int], None]) -> None:
        self._app = app
        self._tracer = tracer
        self._on_answer = on_answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST" or scope["path"] not in _ROUTES:
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        request_id = given if _USABLE_ID.fullmatch(given := headers.get("x-request-id", "")) else uuid.uuid4().hex

        async def send_tagged(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
                status = message["status"]
                self._on_answer(span, status)
                span.fields["status"] = status
                span.failure = span.failure or (str(status) if status >= 500 else "")
            await send(message)

        with self._tracer.serving(f"POST {scope['path']}", request_id, headers.get("traceparent", "")) as span:
            await self._app({**scope, "span": span}, receive, send_tagged)
