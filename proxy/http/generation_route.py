"""The route that generates text, for any of the bodies that ask for it."""

import functools
import time
from dataclasses import dataclass
from typing import Protocol

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from proxy.api.openai.parsing import parse
from proxy.api.openai.protocol import Chat, Completion
from proxy.api.openai.responses import ResponseBuilder
from proxy.api.openai.to_request import to_request
from proxy.coordination.interface import Serving
from proxy.dispatch.dispatcher import Dispatcher
from proxy.errors import ApiError
from proxy.generation import generate
from proxy.http.body import BodyReader
from proxy.http.sse import GenerationResponse, error_response, unless_hung_up
from proxy.monitoring.request_observer import Reporter, RequestObserver
from proxy.processing.grammar_fallback import with_checked_grammar
from proxy.processing.request import GenerationRequest
from proxy.processing.served_model import ServedModel
from serving_core.telemetry.tracing import Span
from serving_core.validation import Capacity


class ModelSource(Protocol):
    """Gives the model, and the sizes of the workers that would decode it. A 503 if no request can be served now."""

    async def __call__(self, known: Serving | None = None) -> tuple[ServedModel, set[Capacity]]:
        """`known` is what the coordinator has just said."""


@dataclass(frozen=True)
class GenerationRoute:
    """A plain ASGI app, which needs nothing of FastAPI."""

    kind: type[Completion] | type[Chat]
    serving: ModelSource
    dispatcher: Dispatcher
    reporter: Reporter
    body_reader: BodyReader

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._respond(Request(scope, receive))
        except ApiError as error:
            response = error_response(error)
        await response(scope, receive, send)

    async def _respond(self, http: Request) -> Response:
        model, capacities = await self.serving(http.scope.get("serving"))
        arrived_at = time.monotonic()
        span = http.scope.get("span") or Span()

        def prepare(raw: bytes) -> tuple[Completion | Chat, GenerationRequest]:
            body = parse(self.kind, raw)
            return body, to_request(body, model, capacities, http.scope["tenant"])

        def prepare_if_quick(raw: bytes) -> tuple[Completion | Chat, GenerationRequest] | None:
            body = parse(self.kind, raw)
            if _may_grow(body):
                return None
            return body, to_request(body, model, capacities, http.scope["tenant"])

        body, request = await self.body_reader.process(http, prepare, prepare_if_quick)
        if request.constraint:
            request = await unless_hung_up(http.receive, with_checked_grammar(request))
        for prompt in request.prompts:
            prompt.engine_request.request_id = span.request_id
            prompt.engine_request.traceparent = span.traceparent

        observer = RequestObserver(self.reporter, request, span, arrived_at)
        run = functools.partial(generate, request, self.dispatcher, observer)
        encoder = ResponseBuilder(body, request, span.request_id)
        return GenerationResponse(run, encoder, len(request.prompts) * request.n, stream=body.stream)


def _may_grow(body: Completion | Chat) -> bool:
    """Whether its work may be far more than its size suggests.

    Each prompt gets a copy of the options. A template may indent JSON, which makes megabytes of a small, deep value.
    """
    if isinstance(body, Completion):
        return len(body.prompt) > 1
    has_tool_calls = any(message.tool_calls for message in body.messages)
    has_nested_variables = any(isinstance(value, list | dict) for value in body.chat_template_kwargs.values())
    return bool(body.tools) or has_tool_calls or has_nested_variables
