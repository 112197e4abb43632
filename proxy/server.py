"""Runs a proxy: the HTTP server, and the tasks that keep its view of the cluster current."""

import asyncio
import contextlib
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
from proxy.rebalancer import Policy, Rebalancer
from proxy.router import Router, Targets
from proxy.served_model import Presentation
from serving_core.directory.mirror import Feed, Mirror
from serving_core.trust import Trust

_KEEP_ALIVE_S = 75  # longer than clients' pools keep a connection, so that they close it first
_GRACE_S = 5  # for answers under way at shutdown


@dataclass(frozen=True)
class Options:
    always_split: bool
    targets: Targets
    rebalancing: Policy
    presentation: Presentation
    keys: Keys
    max_in_flight: int
    certificate: Path | None  # for HTTPS
    key: Path | None


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # signals belong to whoever runs the proxy


class Proxy:
    def __init__(self, listener: socket.socket, feed: Feed, options: Options, trust: Trust) -> None:
        self.cluster = Cluster(
            Mirror(), Router(always_split=options.always_split, targets=options.targets), trust, options.presentation
        )
        self._listener, self._feed = listener, feed
        self._journeys = Journeys(self.cluster)
        self._balancing = Balancing(self.cluster, feed, Rebalancer(options.rebalancing, options.targets.gap_s))
        self._server = _Server(
            uvicorn.Config(
                Gate(make_app(self.cluster, self._journeys, self._balancing), options.keys, options.max_in_flight),
                ssl_certfile=options.certificate,
                ssl_keyfile=options.key,
                lifespan="off",
                ws="none",
                log_config=None,
                log_level="warning",
                access_log=False,
                timeout_keep_alive=_KEEP_ALIVE_S,
                timeout_graceful_shutdown=_GRACE_S + 1,  # for clients that do not read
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
                await asyncio.shield(http)
        finally:
            self._server.should_exit = True
            await asyncio.wait([http], timeout=_GRACE_S)
            self._journeys.end_all()
            await http
            await self.cluster.close()
