"""Runs a proxy: the HTTP server, and the tasks that keep its view of the cluster current."""

import asyncio
import contextlib
import math
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import uvicorn

from proxy.app import make_app
from proxy.balancing import Balancing
from proxy.cluster import Cluster
from proxy.gate import Gate, Keys
from proxy.journey import Journeys
from proxy.ledger import Ledger
from proxy.operator_routes import add_operator_routes
from proxy.pulse import Pulse
from proxy.rebalancer import Policy, Rebalancer
from proxy.router import Router, Targets
from proxy.served_model import Presentation
from proxy.tagging import Tagging
from serving_core.directory.mirror import Feed, Mirror
from serving_core.telemetry.tracing import Tracer
from serving_core.trust import Trust

_KEEP_ALIVE_S = 75  # longer than clients' pools keep a connection, so that they close it first


@dataclass(frozen=True)
class Options:
    always_split: bool
    targets: Targets
    rebalancing: Policy
    presentation: Presentation
    keys: Keys
    max_in_flight: int
    shutdown_s: float  # for answers under way
    certificate: Path | None  # for HTTPS
    key: Path | None


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # signals belong to whoever runs the proxy


class Proxy:
    def __init__(self, listener: socket.socket, feed: Feed, options: Options, trust: Trust, tracer: Tracer) -> None:
        self.cluster = Cluster(
            Mirror(), Router(always_split=options.always_split, targets=options.targets), trust, options.presentation
        )
        self._listener, self._feed, self._shutdown_s = listener, feed, options.shutdown_s
        self._journeys = Journeys(self.cluster)
        self._balancing = Balancing(self.cluster, feed, Rebalancer(options.rebalancing, options.targets.gap_s))
        ledger = Ledger(options.targets)
        self._pulse = Pulse(self.cluster, ledger, self._balancing.rebalancer)
        app = make_app(self.cluster, self._journeys, ledger)
        add_operator_routes(app, self.cluster, self._journeys, self._balancing, ledger, self._pulse)
        self._server = _Server(
            uvicorn.Config(
                Tagging(Gate(app, options.keys, options.max_in_flight), tracer, ledger.answered),
                ssl_certfile=options.certificate,
                ssl_keyfile=options.key,
                lifespan="off",
                ws="none",
                log_config=None,
                log_level="warning",
                access_log=False,
                timeout_keep_alive=_KEEP_ALIVE_S,
                timeout_graceful_shutdown=math.ceil(options.shutdown_s) + 1,  # for clients that do not read
            )
        )

    async def run(self) -> None:
        """Serve until cancelled, then give the answers under way a moment to finish."""
        http = asyncio.create_task(self._server.serve([self._listener]))
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._feed.follow(self.cluster.mirror))
                tasks.create_task(self.cluster.watch())
                tasks.create_task(self._balancing.run())
                tasks.create_task(self._pulse.run())
                await asyncio.shield(http)
        finally:
            self._server.should_exit = True
            await asyncio.wait([http], timeout=self._shutdown_s)
            self._journeys.end_all()
            await http
            await self.cluster.close()
