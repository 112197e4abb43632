"""The routes for clients and for probes."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from proxy.api.openai import tokenize_routes
from proxy.api.openai.parsing import parse
from proxy.api.openai.protocol import Chat, Completion
from proxy.api.openai.responses import ResponseBuilder
from proxy.api.openai.to_request import to_request
from proxy.dispatch.dispatcher import Dispatcher
from proxy.errors import ApiError
from proxy.generation import generate
from proxy.http.body import BodyReader
from proxy.http.openapi import describe_api
from proxy.http.sse import GenerationResponse, error_response, json_response, unless_hung_up
from proxy.monitoring.request_observer import Reporter, RequestObserver
from proxy.processing.grammar_fallback import with_checked_grammar
from proxy.processing.request import GenerationRequest
from proxy.processing.served_model import ServedModel
from serving_core.telemetry.tracing import Span
from serving_core.validation import Capacity

# Gives the model, and the sizes of the workers that would decode it. A 503 if no request can be served now.
ModelSource = Callable[[], Awaitable[tuple[ServedModel, set[Capacity]]]]


def make_app(serving: ModelSource, dispatcher: Dispatcher, reporter: Reporter) -> FastAPI:
    app = FastAPI(title="Baton", openapi_url=None)
    body_reader = BodyReader()
    _add_error_handlers(app)
    _add_generation_routes(app, serving, dispatcher, reporter, body_reader)
    _add_model_routes(app, serving, body_reader)
    _add_service_routes(app, serving)
    return app


def _add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(ApiError)
    async def api_error(request: Request, error: ApiError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def routing_error(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path}. The OpenAI routes are under /v1."
        body = ApiError(error.status_code, message).body()
        return json_response(body, error.status_code, error.headers)


def _add_generation_routes(
    app: FastAPI, serving: ModelSource, dispatcher: Dispatcher, reporter: Reporter, body_reader: BodyReader
) -> None:
    async def respond(http: Request, kind: type[Completion] | type[Chat]) -> Response:
        model, capacities = await serving()
        arrived_at = time.monotonic()
        span = http.scope.get("span") or Span()

        def prepare(raw: bytes) -> tuple[Completion | Chat, GenerationRequest]:
            body = parse(kind, raw)
            return body, to_request(body, model, capacities, http.scope["tenant"])

        body, request = await body_reader.process(http, prepare)
        if request.constraint:
            request = await unless_hung_up(http.receive, with_checked_grammar(request))
        for prompt in request.prompts:
            prompt.engine_request.request_id = span.request_id
            prompt.engine_request.traceparent = span.traceparent

        observer = RequestObserver(reporter, request, span, arrived_at)
        run = functools.partial(generate, request, dispatcher, observer)
        encoder = ResponseBuilder(body, request, span.request_id)
        return GenerationResponse(run, encoder, len(request.prompts) * request.n, stream=body.stream)

    async def completions(request: Request) -> Response:
        return await respond(request, Completion)

    async def chat_completions(request: Request) -> Response:
        return await respond(request, Chat)

    # Plain routes: for one of its own, FastAPI parses the query and the cookies and solves dependencies each time.
    app.add_route("/v1/completions", completions, ["POST"])
    app.add_route("/v1/chat/completions", chat_completions, ["POST"])


def _add_model_routes(app: FastAPI, serving: ModelSource, body_reader: BodyReader) -> None:
    def max_model_len(capacities: set[Capacity]) -> int:
        return max(capacity.room(0) for capacity in capacities)

    def model_card(name: str, model: ServedModel, capacities: set[Capacity]) -> dict[str, object]:
        is_adapter = bool(model.resolve_name(name))
        card: dict[str, object] = {
            "id": name or model.names[0],
            "object": "model",
            "created": model.created,
            "owned_by": "baton",
            "max_model_len": max_model_len(capacities),
        }
        if is_adapter:
            card["parent"] = model.names[0]
        return card

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        model, capacities = await serving()
        length = max_model_len(capacities)
        return await body_reader.process(
            request, lambda raw: json_response(tokenize_routes.tokenize(raw, model, length))
        )

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        model, _ = await serving()
        return await body_reader.process(request, lambda raw: json_response(tokenize_routes.detokenize(raw, model)))

    @app.get("/v1/models")
    async def models() -> Response:
        model, capacities = await serving()
        cards = [model_card(name, model, capacities) for name in model.listed_names]
        return json_response({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        return json_response(model_card(name, *await serving()))


def _add_service_routes(app: FastAPI, serving: ModelSource) -> None:
    @app.get("/openapi.json")
    async def openapi() -> Response:
        return json_response(await asyncio.to_thread(describe_api))

    @app.get("/health")
    async def health() -> Response:
        await serving()  # a 503 if no worker is ready
        return json_response({"status": "ok"})

    @app.get("/live")
    async def live() -> Response:
        return json_response({"status": "ok"})
