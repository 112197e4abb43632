"""A worker's side of the directory: heartbeats that carry the changes to its cache."""

import asyncio
import contextlib
import logging
from typing import Protocol

from serving_core.directory.mirror import HEARTBEAT_S
from serving_core.kv.block_hash import BlockHash
from serving_core.rpc import baton_pb2 as pb

log = logging.getLogger(__name__)

_MIN_INTERVAL_S = 0.1  # changes are reported early, but no more often than this
# That is 0.7 MB. Redis drops a subscriber that is 32 MB behind, so more wait for later reports.
_MAX_HASHES_PER_REPORT = 20_000


class DirectoryDown(Exception):
    """The directory cannot be reached just now."""


class Publisher(Protocol):
    """A worker's end of the directory, in Redis or embedded."""

    async def publish(self, report: pb.Report) -> bool:
        """False if the directory lacks the report before this one. Raises `DirectoryDown`."""

    async def close(self) -> None: ...


class Reportable(Protocol):
    """What a reporter needs of an engine."""

    cache_changed: asyncio.Event

    def report(self, *, snapshot: bool) -> pb.Report:
        """The load, and the cache's changes since the last call or else all of its block hashes."""


class Reporter:
    """Publishes a worker's heartbeats, and a snapshot of its cache whenever one has been missed."""

    def __init__(self, info: pb.WorkerInfo, source: Reportable, publisher: Publisher) -> None:
        self._info = info
        self._source = source
        self._publisher = publisher
        self._sequence = 0
        self._unreported: dict[BlockHash, bool] = {}  # whether each is now stored
        self._in_sequence = False  # the directory has every report since the last snapshot
        self._directory_down = False
        self.registered = False  # at least once: an outage does not stop a worker from serving

    async def run(self) -> None:
        """Report until cancelled, then tell the directory that this worker is leaving."""
        try:
            while True:
                self._source.cache_changed.clear()
                await self._report()
                await self._wait_for_next_report()
        finally:
            with contextlib.suppress(DirectoryDown):
                await self._publish(pb.Report(leaving=True))
            await self._publisher.close()

    async def _report(self) -> None:
        was_down = self._directory_down
        # While the directory is down, a plain heartbeat probes it more cheaply than a snapshot.
        report = self._next_report(snapshot=not self._in_sequence and not was_down)
        try:
            in_sequence = await self._publish(report)
        except DirectoryDown as error:
            if not was_down:
                log.warning("The directory is out of reach (%s). Serving goes on; retrying.", error)
            self._directory_down = True
            self._unreported.clear()  # a snapshot follows the outage
            return
        if was_down:
            log.warning("The directory is back.")
        self._directory_down = False
        self._in_sequence = in_sequence and not was_down
        self.registered = True

    async def _wait_for_next_report(self) -> None:
        await asyncio.sleep(_MIN_INTERVAL_S)
        is_up_to_date = self._in_sequence and not self._unreported
        if self._directory_down or is_up_to_date:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S - _MIN_INTERVAL_S):
                    await self._source.cache_changed.wait()

    def _next_report(self, *, snapshot: bool) -> pb.Report:
        """A snapshot that is too large for one report continues in the next, as newly stored blocks."""
        whole = self._source.report(snapshot=snapshot)
        if snapshot:
            self._unreported.clear()
        self._unreported.update(dict.fromkeys(whole.evicted, False))
        self._unreported.update(dict.fromkeys(whole.stored, True))
        count = min(len(self._unreported), _MAX_HASHES_PER_REPORT)
        changes = [self._unreported.popitem() for _ in range(count)]
        stored = [block_hash for block_hash, is_stored in changes if is_stored]
        evicted = [block_hash for block_hash, is_stored in changes if not is_stored]
        return pb.Report(load=whole.load, snapshot=snapshot, stored=stored, evicted=evicted)

    async def _publish(self, report: pb.Report) -> bool:
        self._sequence += 1
        report.worker.CopyFrom(self._info)
        report.sequence = self._sequence
        return await self._publisher.publish(report)
