"""The HTTP routes."""

import asyncio
import contextlib

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from proxy.cluster import Cluster
from proxy.delivery import Delivery, error_response, json_response
from proxy.errors import ApiError
from proxy.intake import make_order
from proxy.journey import Journeys
from proxy.replies import reply_to
from proxy.schema import Chat, Completion, parse

MAX_BODY_BYTES = 8 << 20  # a million tokens, as text or as ids
_LARGE_BODY_BYTES = 64 << 10  # such bodies are tokenized one at a time, which bounds the memory and threads they take


def make_app(cluster: Cluster, journeys: Journeys) -> FastAPI:
    app = FastAPI(title="Baton", openapi_url=None)
    large_body = asyncio.Lock()

    @app.exception_handler(ApiError)
    async def api_error(request: Request, error: ApiError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def routing_error(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path}. The OpenAI routes are under /v1."
        body = ApiError(error.status_code, message).body()
        return json_response(body, error.status_code, error.headers)

    async def generate(request: Request, kind: type[Completion] | type[Chat]) -> Response:
        raw = await _read_body(request)
        async with large_body if len(raw) > _LARGE_BODY_BYTES else contextlib.nullcontext():
            model, capacities = cluster.serving()
            order = await asyncio.to_thread(lambda: make_order(parse(kind, raw), model, capacities))
        return Delivery(journeys.travel(order), reply_to(order), stream=order.body.stream)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await generate(request, Completion)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await generate(request, Chat)

    def model_card(name: str | None = None) -> dict[str, object]:
        model, capacities = cluster.serving()
        model.check_name(name)
        card = {"id": model.info.model, "object": "model", "created": model.created, "owned_by": "baton"}
        return card | {"max_model_len": max(capacity.room(0) for capacity in capacities)}

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [model_card()]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        return json_response(model_card(name))

    @app.get("/health")
    async def health() -> Response:
        cluster.serving()
        return json_response({"status": "ok"})

    @app.get("/live")
    async def live() -> Response:
        return json_response({"status": "ok"})

    @app.get("/cluster")
    async def cluster_state() -> Response:
        workers = await cluster.describe_workers()
        return json_response({"in_flight": journeys.in_flight, "workers": workers})

    return app


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > MAX_BODY_BYTES:
                raise ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB.")
    except ClientDisconnect:
        raise ApiError(400, "The client hung up before its body was complete.") from None
    return bytes(body)
