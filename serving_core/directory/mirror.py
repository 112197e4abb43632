"""A proxy's in-memory copy of the directory: the registry, the release, and the index from block key to holders."""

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
    info: pb.WorkerInfo
    bit: int  # this worker's bit in the index's sets of holders
    load: pb.Load = field(default_factory=pb.Load)
    sequence: int = 0  # of the last report applied with none missing before it
    heard_at: float = 0.0
    block_hashes: set[BlockHash] = field(default_factory=set)


class Mirror:
    def __init__(self) -> None:
        self.workers: dict[str, Entry] = {}  # in the order of their arrival
        self.changed: set[str] = set()  # workers with news; its reader empties it
        self.record = ReleaseRecord()
        self.on_revision: Callable[[], None] = lambda: None  # a worker has come, gone, or changed its role or state
        self._holders: dict[BlockHash, int] = {}
        self._by_bit: dict[int, str] = {}

    def apply(self, report: pb.Report, now: float) -> bool:
        """Take a report in. False if an earlier one was missed, so that the worker's keys need a snapshot."""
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
        self.index(entry, report.stored, list(entry.block_hashes) if report.snapshot else report.evicted)
        return True

    def index(self, entry: Entry, stored: Iterable[BlockHash], evicted: Iterable[BlockHash]) -> None:
        self._evict(entry, evicted)
        for key in stored:
            entry.block_hashes.add(key)
            self._holders[key] = self._holders.get(key, 0) | entry.bit

    def revise(self, info: pb.WorkerInfo) -> None:
        if entry := self.workers.get(info.id):
            self.changed.add(info.id)
            if info.revision > entry.info.revision:  # only these change, so the rest stays as it was checked
                for name in ("revision", "role", "mixed_tokens", "draining", "migrating"):
                    setattr(entry.info, name, getattr(info, name))
                self.on_revision()

    def silent(self, now: float) -> list[Entry]:
        """Workers that are gone, or else cut off from the directory: only asking them can tell."""
        return [entry for entry in self.workers.values() if now - entry.heard_at > LIFETIME_S]

    def remove(self, worker_id: str) -> None:
        if entry := self.workers.pop(worker_id, None):
            self._evict(entry, list(entry.block_hashes))
            del self._by_bit[entry.bit]
            self.changed.add(worker_id)
            self.on_revision()

    def prefix_lengths(self, keys: Sequence[BlockHash]) -> dict[str, int]:
        """How many leading `keys` each worker holds, in one walk however many workers there are."""
        lengths, left = dict.fromkeys(self.workers, 0), self._holders.get(keys[0], 0) if keys else 0
        for depth, key in enumerate([*keys, b""]):
            if (still := left & self._holders.get(key, 0)) != left:
                for bit in _bits(left ^ still):
                    lengths[self._by_bit[bit]] = depth
            if not (left := still):
                break
        return lengths

    def check_invariants(self) -> None:
        expected: dict[BlockHash, int] = {}
        for entry in self.workers.values():
            for key in entry.block_hashes:
                expected[key] = expected.get(key, 0) | entry.bit
        assert expected == self._holders
        assert len({entry.bit for entry in self.workers.values()}) == len(self.workers)

    def _add(self, info: pb.WorkerInfo) -> Entry:
        bit = next(1 << n for n in count() if 1 << n not in self._by_bit)
        self._by_bit[bit] = info.id
        self.workers[info.id] = Entry(copy(info), bit)
        self.on_revision()
        return self.workers[info.id]

    def _evict(self, entry: Entry, keys: Iterable[BlockHash]) -> None:
        for key in keys:
            entry.block_hashes.discard(key)
            if holders := self._holders.pop(key, 0) & ~entry.bit:
                self._holders[key] = holders


class Feed(Protocol):
    async def follow(self, mirror: Mirror) -> None:
        """Keep `mirror` current until cancelled."""

    async def lead(self, proxy_id: str) -> bool:
        """Take or renew the lead among the proxies, for `LIFETIME_S`. False if another has it, or may have."""

    async def close(self) -> None: ...


def _bits(mask: int) -> Iterator[int]:
    while mask:
        yield (lowest := mask & -mask)
        mask ^= lowest
