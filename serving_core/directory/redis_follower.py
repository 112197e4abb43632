"""Keeps a proxy's mirror current from Redis.

It applies reports as they come. After a gap in a worker's reports, it reads that worker's whole set
of block hashes.
"""

import asyncio
import functools
import time
from dataclasses import dataclass, field
from typing import Any

from serving_core.directory import redis_keys
from serving_core.directory.mirror import HEARTBEAT_S, LIFETIME_S, Entry, Mirror
from serving_core.directory.redis_link import TIMEOUT_S, RedisLink
from serving_core.directory.reporter import DirectoryDown
from serving_core.kv.block_hash import BlockHash
from serving_core.rpc import baton_pb2 as pb

_HASHES_PER_SCAN_CALL = 5000


@dataclass
class _Scan:
    """The reading of one worker's block hashes.

    Its reports are applied meanwhile, and are newer than what is read.
    """

    entry: Entry
    client: Any = None
    cursor: int = 0
    evicted: set[BlockHash] = field(default_factory=set)  # since the scan began


class Follower:
    """`listen` applies reports. Beside it, `scan` reads sets of block hashes a part at a time."""

    def __init__(self, link: RedisLink, mirror: Mirror) -> None:
        self.failure: DirectoryDown | None = None  # of the subscription, until one works again
        self._link = link
        self._mirror = mirror
        self._scans: dict[str, _Scan] = {}  # by worker
        self._scan_added = asyncio.Event()

    async def listen(self) -> None:
        """Subscribe to the reports until cancelled, and again after each failure."""
        while True:
            try:
                await self._listen_once()
            except DirectoryDown as error:
                self.failure = error
                await asyncio.sleep(HEARTBEAT_S / 4)

    async def scan(self) -> None:
        """Work through the pending scans until cancelled."""
        while True:
            await self._scan_added.wait()
            self._scan_added.clear()
            while self._scans:
                try:
                    await self._scan_part(next(iter(self._scans)))
                except DirectoryDown:
                    await asyncio.sleep(HEARTBEAT_S / 2)

    async def _listen_once(self) -> None:
        """Apply reports until the link has reconnected. Raises `DirectoryDown`.

        Any message renews the deadline, and when none comes, this publishes an empty one. That also
        detects a subscription to a server that a failover has replaced, which would still answer a
        ping.
        """
        channel = redis_keys.reports(self._link.database)
        async with self._link.client_with_deadline() as (client, deadline), client.pubsub() as reports:
            await reports.subscribe(channel)
            sweep_at = 0.0
            while client is self._link.client:
                message = await reports.get_message(timeout=HEARTBEAT_S)
                if message is None:
                    await client.publish(channel, b"")
                    continue
                _renew(deadline)
                if message["type"] == "message" and message["data"]:
                    self._apply(pb.Report.FromString(message["data"]))
                if time.monotonic() > sweep_at:
                    await self._sweep(client, deadline)
                    sweep_at = time.monotonic() + LIFETIME_S
                self.failure = None

    def _apply(self, report: pb.Report) -> None:
        entry = self._mirror.workers.get(report.worker.id)
        # A sweep may already have read a later heartbeat.
        is_overtaken = entry is not None and report.sequence <= entry.sequence
        if not self._mirror.apply(report, time.monotonic()):
            self._resynchronise(report)
        elif is_overtaken:
            return
        elif report.snapshot or report.leaving:
            self._scans.pop(report.worker.id, None)
        elif scan := self._scans.get(report.worker.id):
            scan.evicted.update(report.evicted)

    def _resynchronise(self, report: pb.Report) -> None:
        """Go on from this report, and read from Redis all that came before it."""
        report.snapshot = True
        self._mirror.apply(report, time.monotonic())
        self._scans[report.worker.id] = _Scan(self._mirror.workers[report.worker.id])
        self._scan_added.set()

    async def _sweep(self, client: Any, deadline: asyncio.Timeout) -> None:
        """Add the workers that the mirror lacks, and clear dead workers' ids from the registry."""
        for worker_id in map(bytes.decode, await client.smembers(redis_keys.WORKERS)):
            if worker_id in self._mirror.workers:
                continue
            if heartbeat := await client.get(redis_keys.worker(worker_id)):
                self._resynchronise(pb.Report.FromString(heartbeat))
            else:
                await client.srem(redis_keys.WORKERS, worker_id)
            _renew(deadline)

    async def _scan_part(self, worker_id: str) -> None:
        scan = self._scans[worker_id]
        cursor, block_hashes = await self._link.call(functools.partial(_read_hashes, worker_id, scan))
        if self._scans.get(worker_id) is not scan:  # a snapshot or another gap has overtaken it
            return
        is_present = self._mirror.workers.get(worker_id) is scan.entry
        if is_present:
            self._mirror.index(
                scan.entry, [block_hash for block_hash in block_hashes if block_hash not in scan.evicted], []
            )
        scan.cursor = cursor
        if not cursor or not is_present:
            del self._scans[worker_id]


async def _read_hashes(worker_id: str, scan: _Scan, client: Any) -> Any:
    if scan.client is not client:  # it may lead to another server, to which the cursor means nothing
        scan.client = client
        scan.cursor = 0
    return await client.sscan(redis_keys.blocks(worker_id), scan.cursor, count=_HASHES_PER_SCAN_CALL)


def _renew(deadline: asyncio.Timeout) -> None:
    deadline.reschedule(asyncio.get_running_loop().time() + TIMEOUT_S)
