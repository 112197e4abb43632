"""The routes for operators: the status page, metrics, and the cluster's state and controls."""

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from proxy.api.admin import RoleChange
from proxy.api.openai.parsing import parse
from proxy.dispatch.dispatcher import Dispatcher
from proxy.http.body import BodyReader
from proxy.http.sse import json_response
from proxy.monitoring.cluster_status import describe_worker, describe_workers
from proxy.monitoring.history import MetricsHistory
from proxy.monitoring.metrics import collect
from proxy.monitoring.page import status_page
from proxy.monitoring.request_stats import RequestStats
from proxy.routing.rebalance_loop import RebalanceLoop
from proxy.routing.workers import Cluster
from serving_core.telemetry.load_metrics import exposition


def add_admin_routes(
    app: FastAPI,
    cluster: Cluster,
    dispatcher: Dispatcher,
    rebalance_loop: RebalanceLoop,
    request_stats: RequestStats,
    metrics_history: MetricsHistory,
) -> None:
    body_reader = BodyReader()

    @app.get("/")
    async def page() -> Response:
        html, headers = status_page()
        return Response(html, headers=headers, media_type="text/html")

    @app.get("/cluster")
    async def cluster_state() -> Response:
        workers = await describe_workers(cluster)
        verdict = metrics_history.verdict()
        state = {
            "in_flight": dispatcher.in_flight,
            "workers": workers,
            "bottleneck": verdict,
            "recommended": verdict.recommended,
            "needed": rebalance_loop.rebalancer.needs,
            "release": cluster.release_label,
            "random_weights": cluster.has_random_weights,
            "events": cluster.events.recent(),
        }
        return json_response(state)

    @app.get("/cluster/activity")
    async def activity() -> Response:
        return json_response(metrics_history.describe())

    @app.get("/metrics")
    async def metrics() -> Response:
        page = exposition(collect(cluster, rebalance_loop, request_stats, metrics_history, dispatcher.in_flight))
        return Response(page, media_type=CONTENT_TYPE_LATEST)

    @app.post("/cluster/workers/{worker_id}/role")
    async def change_role(worker_id: str, request: Request) -> Response:
        body = await body_reader.process(request, lambda raw: parse(RoleChange, raw))
        entry = await cluster.change(worker_id, role=body.role)
        return json_response(describe_worker(cluster, entry))

    @app.post("/cluster/workers/{worker_id}/drain")
    async def drain(worker_id: str) -> Response:
        entry = await cluster.change(worker_id, drain=True)
        return json_response(describe_worker(cluster, entry))
