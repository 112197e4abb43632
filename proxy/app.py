"""The HTTP routes."""

import asyncio

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from proxy import tokenizing
from proxy.balancing import Balancing
from proxy.bodies import Bodies
from proxy.cluster import Cluster
from proxy.delivery import Delivery, error_response, json_response
from proxy.errors import ApiError
from proxy.intake import make_order
from proxy.journey import Journeys
from proxy.metrics import PoolMetrics
from proxy.openapi import describe_api
from proxy.parsing import parse
from proxy.replies import Reply
from proxy.schema import Chat, Completion, RoleChange


def make_app(cluster: Cluster, journeys: Journeys, balancing: Balancing) -> FastAPI:
    app = FastAPI(title="Baton", openapi_url=None)
    bodies = Bodies()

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
        tenant = request.scope["tenant"]
        order = await bodies.work_on(request, lambda raw: make_order(parse(kind, raw), model, capacities, tenant))
        if order.constraint:
            await model.checker.check(order.constraint.grammar, order.constraint.param)
        return Delivery(journeys.travel(order), Reply(order), stream=order.body.stream)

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
        return await bodies.work_on(request, lambda raw: json_response(tokenizing.tokenize(raw, model, context)))

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        model, _ = cluster.serving()
        return await bodies.work_on(request, lambda raw: json_response(tokenizing.detokenize(raw, model)))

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

    @app.get("/cluster")
    async def cluster_state() -> Response:
        workers = await cluster.describe_workers()
        sizes = {"recommended": balancing.rebalancer.recommended, "needed": balancing.rebalancer.needs}
        return json_response({"in_flight": journeys.in_flight, "workers": workers, **sizes})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(PoolMetrics(cluster, balancing)), media_type=CONTENT_TYPE_LATEST)

    @app.post("/cluster/workers/{worker_id}/role")
    async def change_role(worker_id: str, request: Request) -> Response:
        body = await bodies.work_on(request, lambda raw: parse(RoleChange, raw))
        return json_response(await cluster.change(worker_id, role=body.role))

    @app.post("/cluster/workers/{worker_id}/drain")
    async def drain(worker_id: str) -> Response:
        return json_response(await cluster.change(worker_id, drain=True))

    return app
