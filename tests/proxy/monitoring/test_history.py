"""The proxy's periodic tasks, and what they keep for the status page."""

import asyncio
import errno
import logging
import time
from dataclasses import replace

import httpx
import pytest
from fastapi import FastAPI

from proxy.dispatch.dispatcher import Dispatcher
from proxy.http.admin_routes import add_admin_routes
from proxy.monitoring import history
from proxy.monitoring.request_observer import Reporter
from proxy.monitoring.request_stats import RequestStats
from proxy.routing.rebalance_loop import RebalanceLoop
from proxy.routing.rebalancer import RebalancePolicy, Rebalancer
from proxy.routing.router import Router
from proxy.routing.workers import Cluster
from serving_core.slo import SLO
from serving_core.telemetry.tracing import Span
from tests.support.metrics import Metrics
from tests.support.observations import CALM, requests
from tests.support.waiting import until


class Parts:
    def __init__(self):
        self.cluster = Cluster(Router(always_split=False))
        self.request_stats = RequestStats(SLO())
        self.reporter = Reporter(SLO(), lambda report: self.request_stats.add(report, None))
        self.rebalancer = Rebalancer(RebalancePolicy(window_s=0.01), 0.1)
        self.metrics_history = history.MetricsHistory(self.cluster, self.request_stats, self.rebalancer)
        self.balancing = RebalanceLoop(self.cluster, None, self.rebalancer)


@pytest.mark.parametrize(
    ("task", "part", "method"),
    [("metrics_history", "request_stats", "take_interval"), ("balancing", "rebalancer", "observe")],
)
async def test_a_periodic_task_outlives_its_errors_and_logs_them_once(task, part, method, monkeypatch, caplog):
    parts, calls = Parts(), []
    real = getattr(getattr(parts, part), method)

    def fail_at_first(*arguments):
        calls.append(arguments)
        if len(calls) <= 3:
            raise OSError(errno.EMFILE, "Too many open files")
        return real(*arguments)

    monkeypatch.setattr(history, "TICK_S", 0.001)
    monkeypatch.setattr(getattr(parts, part), method, fail_at_first)
    running = asyncio.create_task(getattr(parts, task).run())
    await until(lambda: len(calls) > 4 or running.done())
    assert not running.done()
    running.cancel()
    (error,) = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert "Too many open files" in error.getMessage()


async def test_an_autoscaler_reads_the_size_that_the_verdict_names(monkeypatch):
    parts, app = Parts(), FastAPI()
    monkeypatch.setattr(parts.metrics_history, "pools", lambda: {"prefill": CALM, "decode": CALM})
    parts.request_stats.recent.extend(replace(record, ended_at=time.time()) for record in requests(5, tpot_ms=9000))
    add_admin_routes(
        app, parts.cluster, Dispatcher(parts.cluster), parts.balancing, parts.request_stats, parts.metrics_history
    )
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://baton") as client:
        state = (await client.get("/cluster")).json()
        metrics = Metrics(await client.get("/metrics"))
    assert "Add decode workers (3 recommended)" in state["bottleneck"]["text"]
    assert state["recommended"]["decode"] == metrics("baton_recommended_workers", pool="decode") == 3


async def test_a_start_is_no_fault_until_it_takes_too_long(monkeypatch):
    parts = Parts()
    assert parts.metrics_history.verdict().level == "starting"
    monkeypatch.setattr(history, "_START_S", 0)
    assert parts.metrics_history.verdict().level == "problem"


async def test_refusals_are_listed_once_and_strangers_push_no_request_out_of_the_verdict():
    parts = Parts()
    parts.reporter.answered(Span("full"), 429)
    parts.reporter.answered(Span("served"), 200)
    parts.reporter.answered(Span("recorded", fields={"outcome": "refused"}), 429)
    assert [(each.id, each.status) for each in parts.metrics_history.describe()["requests"]] == [("full", 429)]
    for _ in range(1000):
        parts.reporter.answered(Span("no key"), 401)
    assert parts.metrics_history.describe()["requests"][0].status == 401
    assert [each.id for each in parts.request_stats.recent] == ["full"]
