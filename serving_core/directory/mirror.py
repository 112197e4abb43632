"""A proxy's in-memory copy of the directory: the workers, the release, and who holds each block."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

from serving_core.directory.release import ReleaseRecord
from serving_core.kv.block_hash import BlockHash
from serving_core.rpc import baton_pb2 as pb

HEARTBEAT_S = 1.0
LIFETIME_S = 6.0  # of a heartbeat


@dataclass(eq=False)
class Entry:
    """What the directory knows of one worker."""

    info: pb.WorkerInfo
    bit: int  # this worker's bit in the index's sets of holders
    load: pb.Load = field(default_factory=pb.Load)
    sequence: int = 0  # of the last report applied with none missing before it
    heard_at: float = 0.0
    block_hashes: set[BlockHash] = field(default_factory=set)


class Mirror:
    """Applies workers' reports, and answers which workers have a prompt's prefix cached."""

    def __init__(self, record: ReleaseRecord | None = None, on_revision: Callable[[], None] = lambda: None) -> None:
        """`on_revision` is called when a worker has come, gone, or changed its role or state."""
        self.workers: dict[str, Entry] = {}  # in the order of their arrival
        self.changed: set[str] = set()  # ids of workers with news. Its reader empties it.
        self.record = record or ReleaseRecord()
        self._on_revision = on_revision
        self._holders: dict[BlockHash, int] = {}  # a bit mask of workers
        self._by_bit: dict[int, str] = {}  # worker ids

    def apply(self, report: pb.Report, now: float) -> bool:
        """Apply a report. Returns False if an earlier one was missed, so a snapshot is needed."""
        if report.leaving:
            self.remove(report.worker.id)
            return True
        entry = self.workers.get(report.worker.id) or self._add(report.worker)
        entry.heard_at = now
        self.revise(report.worker)
        if report.sequence <= entry.sequence:  # a snapshot has overtaken it
            return True
        entry.load = copy(report.load)  # a part of a message would keep the whole alive
        if not report.snapshot and report.sequence != entry.sequence + 1:
            return False
        entry.sequence = report.sequence
        evicted = list(entry.block_hashes) if report.snapshot else report.evicted
        self.index(entry, report.stored, evicted)
        return True

    def index(self, entry: Entry, stored: Iterable[BlockHash], evicted: Iterable[BlockHash]) -> None:
        self._evict(entry, evicted)
        for block_hash in stored:
            entry.block_hashes.add(block_hash)
            self._holders[block_hash] = self._holders.get(block_hash, 0) | entry.bit

    def revise(self, info: pb.WorkerInfo) -> None:
        """Take in a change of a known worker's role or state."""
        entry = self.workers.get(info.id)
        if entry is None:
            return
        self.changed.add(info.id)
        if info.revision > entry.info.revision:
            # Only these fields can change, so the rest stays as it was when it was checked.
            for name in ("revision", "role", "mixed_tokens", "draining", "migrating"):
                setattr(entry.info, name, getattr(info, name))
            self._on_revision()

    def silent(self, now: float) -> list[Entry]:
        """Workers that are gone, or else cut off from the directory: only asking them can tell."""
        return [entry for entry in self.workers.values() if now - entry.heard_at > LIFETIME_S]

    def remove(self, worker_id: str) -> None:
        if entry := self.workers.pop(worker_id, None):
            self._evict(entry, list(entry.block_hashes))
            del self._by_bit[entry.bit]
            self.changed.add(worker_id)
            self._on_revision()

    def prefix_lengths(self, block_hashes: Sequence[BlockHash]) -> dict[str, int]:
        """How many leading blocks each worker holds, in one pass however many workers there are."""
        lengths = dict.fromkeys(self.workers, 0)
        matching = self._holders.get(block_hashes[0], 0) if block_hashes else 0
        for depth, block_hash in enumerate([*block_hashes, b""]):  # nobody holds the last one
            still_matching = matching & self._holders.get(block_hash, 0)
            if still_matching != matching:
                for bit in _bits(matching ^ still_matching):
                    lengths[self._by_bit[bit]] = depth
            if not still_matching:
                break
            matching = still_matching
        return lengths

    def check_invariants(self) -> None:
        expected: dict[BlockHash, int] = {}
        for entry in self.workers.values():
            for block_hash in entry.block_hashes:
                expected[block_hash] = expected.get(block_hash, 0) | entry.bit
        assert expected == self._holders
        assert len({entry.bit for entry in self.workers.values()}) == len(self.workers)

    def _add(self, info: pb.WorkerInfo) -> Entry:
        bit = next(1 << n for n in count() if 1 << n not in self._by_bit)
        self._by_bit[bit] = info.id
        self.workers[info.id] = Entry(copy(info), bit)
        self._on_revision()
        return self.workers[info.id]

    def _evict(self, entry: Entry, block_hashes: Iterable[BlockHash]) -> None:
        for block_hash in block_hashes:
            entry.block_hashes.discard(block_hash)
            holders = self._holders.pop(block_hash, 0) & ~entry.bit
            if holders:
                self._holders[block_hash] = holders


class Feed(Protocol):
    """A proxy's end of the directory, in Redis or embedded."""

    async def follow(self, mirror: Mirror) -> None:
        """Keep `mirror` current until cancelled."""

    async def lead(self, proxy_id: str) -> bool:
        """Become or stay the leader among the proxies, for `LIFETIME_S`.

        Returns False if another proxy is the leader, or may be.
        """

    async def close(self) -> None: ...


def _bits(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest
        mask ^= lowest
