"""Runs a proxy: the HTTP server, and the tasks that keep its view of the cluster current."""

import asyncio
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

from proxy.dispatch.dispatcher import Dispatcher
from proxy.http.admin_routes import add_admin_routes
from proxy.http.app import make_app
from proxy.http.auth import AuthMiddleware, Keys
from proxy.http.connection import ConnectionLimits
from proxy.http.cors import CorsMiddleware
from proxy.http.listener import Listener, max_connections
from proxy.http.request_id import RequestIdMiddleware
from proxy.monitoring.history import MetricsHistory
from proxy.monitoring.request_observer import Reporter
from proxy.monitoring.request_stats import RequestStats
from proxy.periodic import repeat
from proxy.processing.served_model import ModelOverrides
from proxy.routing.rebalance_loop import RebalanceLoop
from proxy.routing.rebalancer import RebalancePolicy, Rebalancer
from proxy.routing.router import Router
from proxy.routing.workers import Cluster
from serving_core.directory.mirror import Feed
from serving_core.rpc.auth import ClusterAuth
from serving_core.slo import SLO
from serving_core.telemetry.tracing import Tracer
from serving_core.web_pages import WebPageRules

log = logging.getLogger(__name__)

_POLL_S = 0.05
_RESTART_S = 1.0
_REPORT_S = 0.25


@dataclass(frozen=True)
class Options:
    """How a proxy routes, and whom it serves."""

    always_split: bool
    targets: SLO
    rebalancing: RebalancePolicy
    overrides: ModelOverrides
    keys: Keys
    web_pages: WebPageRules
    max_in_flight: int
    shutdown_s: float  # for answers under way
    certificate: Path | None  # for HTTPS
    key: Path | None
    connections: ConnectionLimits = field(default_factory=ConnectionLimits)


class Proxy:
    """Builds the parts of a proxy, and runs them."""

    def __init__(
        self, listener: socket.socket, feed: Feed, options: Options, auth: ClusterAuth, tracer: Tracer
    ) -> None:
        self._feed = feed
        self._shutdown_s = options.shutdown_s
        router = Router(always_split=options.always_split, targets=options.targets)
        self.cluster = Cluster(router, auth, options.overrides)
        self._dispatcher = Dispatcher(self.cluster)
        rebalancer = Rebalancer(options.rebalancing, options.targets.tpot_s)
        self._rebalance_loop = RebalanceLoop(self.cluster, feed, rebalancer)
        request_stats = RequestStats(options.targets)
        self._history = MetricsHistory(self.cluster, request_stats, rebalancer)

        self._reporter = Reporter(options.targets, lambda report: request_stats.add(report, self.cluster.model_name))

        app = make_app(self.cluster, self._dispatcher, self._reporter)
        add_admin_routes(app, self.cluster, self._dispatcher, self._rebalance_loop, request_stats, self._history)
        # A request passes the middleware from the last to the first: its id, then CORS, then its key.
        self._auth_middleware = AuthMiddleware(app, options.keys, options.max_in_flight)
        cors = CorsMiddleware(self._auth_middleware, options.web_pages, has_keys=bool(options.keys))
        self._listener = Listener(
            RequestIdMiddleware(cors, tracer, self._reporter.answered),
            listener,
            max_connections(options.max_in_flight),
            options.connections,
            options.certificate,
            options.key,
        )

    async def run(self, hurry: asyncio.Event) -> None:
        """Serve until cancelled. Then finish the answers under way, until the time is up or `hurry` is set."""
        jobs: dict[str, Callable[[], Awaitable[None]]] = {
            "Following the directory": lambda: self._feed.follow(self.cluster.mirror),
            "Watching the workers": lambda: self.cluster.watch(self._dispatcher.attempts),
            "Sizing the pools": self._rebalance_loop.run,
            "Sampling for the status page": self._history.run,
            "Reporting": lambda: repeat("Reporting", self._report, _REPORT_S),
        }
        # These go on to the very end, so that the last answers can still move to other workers.
        background = [asyncio.create_task(_keep_running(name, job)) for name, job in jobs.items()]
        http = asyncio.create_task(self._listener.run())
        try:
            await asyncio.shield(http)
        except asyncio.CancelledError:
            await self._finish_answers(hurry)
            raise
        finally:
            self._dispatcher.shut_down()
            await _cancel([http])
            await _cancel(background)
            await self.cluster.close()

    async def _report(self) -> None:
        self._reporter.flush()

    async def _finish_answers(self, hurry: asyncio.Event) -> None:
        self._auth_middleware.close()
        if self._auth_middleware.in_flight:
            log.info(
                "Stopping. Requests under way: %d. They have up to %g s; a second signal stops at once.",
                self._auth_middleware.in_flight,
                self._shutdown_s,
            )
        deadline = time.monotonic() + self._shutdown_s
        while self._auth_middleware.in_flight or self._listener.is_sending:
            if hurry.is_set() or time.monotonic() >= deadline:
                cause = "a second signal" if hurry.is_set() else "--shutdown-timeout"
                log.warning("Requests cut short by %s: %d.", cause, self._auth_middleware.in_flight)
                return
            await asyncio.sleep(_POLL_S)


async def _keep_running(name: str, job: Callable[[], Awaitable[None]]) -> None:
    """Run `job` until cancelled. If it fails, the answers under way go on and it is started again."""
    task = asyncio.current_task()
    assert task
    last_failure = None
    while True:
        try:
            await job()
        except (Exception, asyncio.CancelledError) as error:  # a cancelled gRPC call raises the second
            if task.cancelling():
                raise
            if repr(error) != last_failure:
                log.error("%s failed, and is started again: %r", name, error)
            last_failure = repr(error)
        await asyncio.sleep(_RESTART_S)


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
