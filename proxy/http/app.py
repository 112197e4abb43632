"""The routes for clients and for probes."""

import asyncio
import time

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from proxy.api.openai import tokenize_routes
from proxy.api.openai.parsing import parse
from proxy.api.openai.protocol import Chat, Completion
from proxy.api.openai.responses import ResponseBuilder
from proxy.api.openai.to_request import to_request
from proxy.dispatch.dispatcher import Dispatcher
from proxy.errors import ApiError
from proxy.http.body import BodyReader
from proxy.http.openapi import describe_api
from proxy.http.sse import GenerationResponse, error_response, json_response, unless_hung_up
from proxy.monitoring.request_stats import RequestStats
from proxy.processing.grammar_fallback import with_checked_grammar
from proxy.processing.request import GenerationRequest
from proxy.routing.workers import Cluster
from serving_core.telemetry.tracing import Span


def make_app(cluster: Cluster, dispatcher: Dispatcher, request_stats: RequestStats) -> FastAPI:
    app = FastAPI(title="Baton", openapi_url=None)
    body_reader = BodyReader()

    @app.exception_handler(ApiError)
    async def api_error(request: Request, error: ApiError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def routing_error(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path}. The OpenAI routes are under /v1."
        body = ApiError(error.status_code, message).body()
        return json_response(body, error.status_code, error.headers)

    async def generate(request: Request, kind: type[Completion] | type[Chat]) -> Response:
        model, capacities = cluster.serving()
        tenant, span, arrived_at = request.scope["tenant"], request.scope.get("span") or Span(), time.monotonic()

        def prepare(raw: bytes) -> tuple[Completion | Chat, GenerationRequest]:
            body = parse(kind, raw)
            return body, to_request(body, model, capacities, tenant)

        body, order = await body_reader.process(request, prepare)
        if order.constraint:
            order = await unless_hung_up(request.receive, with_checked_grammar(order))
        for ticket in order.prompts:
            ticket.engine_request.request_id, ticket.engine_request.traceparent = span.request_id, span.traceparent
        pieces = request_stats.watch(order, dispatcher.generate(order), span, arrived_at)
        return GenerationResponse(pieces, ResponseBuilder(body, order, span.request_id), stream=body.stream)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await generate(request, Completion)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await generate(request, Chat)

    def context_length() -> int:
        return max(capacity.room(0) for capacity in cluster.serving()[1])

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        (model, _), context = cluster.serving(), context_length()
        return await body_reader.process(
            request, lambda raw: json_response(tokenize_routes.tokenize(raw, model, context))
        )

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        model, _ = cluster.serving()
        return await body_reader.process(request, lambda raw: json_response(tokenize_routes.detokenize(raw, model)))

    def model_card(name: str) -> dict[str, object]:
        model, _ = cluster.serving()
        model.check_name(name)
        card = {"id": name or model.names[0], "object": "model", "created": model.created, "owned_by": "baton"}
        return card | {"max_model_len": context_length()}

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [model_card(name) for name in cluster.serving()[0].names]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        return json_response(model_card(name))

    @app.get("/openapi.json")
    async def openapi() -> Response:
        return json_response(await asyncio.to_thread(describe_api))

    @app.get("/health")
    async def health() -> Response:
        cluster.serving()
        return json_response({"status": "ok"})

    @app.get("/live")
    async def live() -> Response:
        return json_response({"status": "ok"})

    return app
