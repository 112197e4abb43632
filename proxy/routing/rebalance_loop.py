"""Feeds the rebalancer from the directory, and makes its moves if this proxy is the one that decides."""

import asyncio
import logging
import time

from proxy.errors import ApiError
from proxy.periodic import repeat
from proxy.routing.rebalancer import LoadSample, Rebalancer
from proxy.routing.workers import Cluster
from serving_core.directory.mirror import HEARTBEAT_S, Feed
from serving_core.rpc.convert import step_work_from

log = logging.getLogger(__name__)


class RebalanceLoop:
    """Runs a `Rebalancer` in a proxy. Every proxy recommends sizes, and only the leader among them moves workers."""

    def __init__(self, cluster: Cluster, feed: Feed, rebalancer: Rebalancer) -> None:
        self.rebalancer = rebalancer
        self.is_leader = False
        self.moves = 0  # that this proxy has made
        self._cluster = cluster
        self._feed = feed

    async def run(self) -> None:
        """Until cancelled. Only a move waits for the directory, so recommendations go on through an outage."""
        async with asyncio.TaskGroup() as tasks:
            if self.rebalancer.policy.moves:
                tasks.create_task(repeat("Standing for leader", self._stand_for_leader, HEARTBEAT_S))
            await repeat("Sizing the pools", self._balance, self.rebalancer.policy.tick_s)

    async def _balance(self) -> None:
        moves = self.rebalancer.observe(self._samples(), time.monotonic())
        if moves and self.is_leader and await self._feed.lead(self._cluster.origin):
            await asyncio.gather(*(self._move(worker_id, role) for worker_id, role in moves))

    async def _stand_for_leader(self) -> None:
        self.is_leader = await self._feed.lead(self._cluster.origin)

    def _samples(self) -> list[LoadSample]:
        return [
            LoadSample(
                worker=self._cluster.costs_of(entry),
                done=step_work_from(entry.load.done),
                backlog_s=sum(share.backlog_s for share in entry.load.shares.values()),
                requests=entry.load.running + entry.load.waiting,
            )
            for entry in self._cluster.mirror.workers.values()
            if self._cluster.state(entry) == "ready"
        ]

    async def _move(self, worker_id: str, role: str) -> None:
        needs = " and ".join(f"{need:.1f} {pool}" for pool, need in self.rebalancer.needs.items())
        try:
            await self._cluster.change(worker_id, role=role)
        except ApiError as error:
            log.warning("Cannot move %s to the %s pool: %s", worker_id, role, error)
        else:
            self.moves += 1
            log.info("Moved %s to the %s pool, as the traffic needs %s workers.", worker_id, role, needs)
