"""Runs a proxy: the HTTP server, and the tasks that keep its view of the cluster current."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator

import uvicorn

from proxy.app import make_app
from proxy.cluster import Cluster
from proxy.journey import Journeys
from proxy.router import Router
from serving_core.directory.mirror import Feed, Mirror

_KEEP_ALIVE_S = 75  # longer than clients' pools keep a connection, so that they close it first
_GRACE_S = 5  # for answers under way at shutdown


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # signals belong to whoever runs the proxy


class Proxy:
    def __init__(self, listener: socket.socket, feed: Feed, *, always_split: bool) -> None:
        self.cluster = Cluster(Mirror())
        self._listener, self._feed = listener, feed
        self._journeys = Journeys(self.cluster, Router(always_split=always_split))
        self._server = _Server(
            uvicorn.Config(
                make_app(self.cluster, self._journeys),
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
                await asyncio.shield(http)
        finally:
            self._server.should_exit = True
            await asyncio.wait([http], timeout=_GRACE_S)
            self._journeys.end_all()
            await http
            await self.cluster.channels.close()
