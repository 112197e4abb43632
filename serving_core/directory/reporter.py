"""A worker's side of the directory: heartbeats that carry the changes to its cache."""

import asyncio
import contextlib
import logging
from typing import Protocol

from serving_core.directory.mirror import HEARTBEAT_S
from serving_core.kv.block_hash import BlockHash
from serving_core.rpc import baton_pb2 as pb

log = logging.getLogger(__name__)

_LEAST_GAP_S = 0.1  # changes are reported early, but no more often than this
_KEYS_A_REPORT = 20_000  # 0.7 MB. Redis drops a subscriber that is 32 MB behind, so more wait for the next reports.


class DirectoryDown(Exception):
    pass


class Publisher(Protocol):
    async def publish(self, report: pb.Report) -> bool:
        """False if the directory lacks the report before this one. Raises `DirectoryDown`."""

    async def close(self) -> None: ...


class Reportable(Protocol):
    cache_changed: asyncio.Event

    def report(self, *, snapshot: bool) -> pb.Report:
        """The load, and the cache's changes since the last call or else all of its keys."""


class Reporter:
    def __init__(self, info: pb.WorkerInfo, source: Reportable, publisher: Publisher) -> None:
        self._info, self._source, self._publisher = info, source, publisher
        self._sequence = 0
        self._unreported: dict[BlockHash, bool] = {}  # whether each is now stored
        self.registered = False  # once, at least: an outage does not stop a worker from serving

    async def run(self) -> None:
        """Report until cancelled, then sign off."""
        in_sequence, down = False, False
        try:
            while True:
                self._source.cache_changed.clear()
                try:
                    # While the directory is down, a plain heartbeat probes it more cheaply than a snapshot.
                    report = self._next_report(snapshot=not in_sequence and not down)
                    in_sequence = await self._publish(report) and not down
                    self.registered = True
                    if down:
                        log.warning("The directory is back.")
                    down = False
                except DirectoryDown as error:
                    if not down:
                        log.warning("The directory is out of reach (%s). Serving goes on; retrying.", error)
                    down = True
                    self._unreported.clear()  # a snapshot follows the outage
                await asyncio.sleep(_LEAST_GAP_S)
                if down or (in_sequence and not self._unreported):
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(HEARTBEAT_S - _LEAST_GAP_S):
                            await self._source.cache_changed.wait()
        finally:
            with contextlib.suppress(DirectoryDown):
                await self._publish(pb.Report(leaving=True))
            await self._publisher.close()

    def _next_report(self, *, snapshot: bool) -> pb.Report:
        """A snapshot that is too large for one report goes on in the next ones, as keys newly stored."""
        whole = self._source.report(snapshot=snapshot)
        if snapshot:
            self._unreported.clear()
        self._unreported.update(dict.fromkeys(whole.evicted, False))
        self._unreported.update(dict.fromkeys(whole.stored, True))
        changes = [self._unreported.popitem() for _ in range(min(len(self._unreported), _KEYS_A_REPORT))]
        stored = [key for key, is_stored in changes if is_stored]
        evicted = [key for key, is_stored in changes if not is_stored]
        return pb.Report(load=whole.load, snapshot=snapshot, stored=stored, evicted=evicted)

    async def _publish(self, report: pb.Report) -> bool:
        self._sequence += 1
        report.worker.CopyFrom(self._info)
        report.sequence = self._sequence
        return await self._publisher.publish(report)
