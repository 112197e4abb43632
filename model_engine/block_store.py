"""The KV block pool as transfers and offloading use it, from the event loop."""

import asyncio
import threading
from collections.abc import Sequence
from typing import cast

from serving_core.kv.block_hash import BlockHash
from serving_core.kv.block_pool import BlockTable, OffloadOp
from serving_core.kv.offload_pool import OffloadPool
from serving_core.scheduling.scheduler import Scheduler


class BlockStore:
    """Pins, reserves and publishes blocks for kv_transfer, whose protocols it implements.

    The pool belongs to the scheduler, which the engine's step thread is using too. So every method
    takes the engine's lock, and those that free blocks wake that thread.
    """

    def __init__(self, scheduler: Scheduler, lock: threading.Condition, cache_changed: asyncio.Event) -> None:
        self._scheduler = scheduler
        self._pool = scheduler.pool
        self._lock = lock
        self._cache_changed = cache_changed
        self._progress = asyncio.Event()  # pulsed when a block may have been filled or a hold ended
        self._offload_queued = asyncio.Event()

    async def pin(self, block_table: BlockTable, block_hashes: Sequence[BlockHash], hold_id: str) -> int:
        """Put the leading blocks of `block_hashes` that are ready into an empty table, and count them.

        With a `hold_id`, wait for the first block to be computed, and return 0 if the hold ends.
        Without one, wait only for blocks that are being read back from the offload store.
        """
        while True:
            with self._lock:
                count = self._try_pin(block_table, block_hashes, hold_id)
            if count is not None:
                return count
            self._wake_offloading()
            await self._progress.wait()

    def _try_pin(self, block_table: BlockTable, block_hashes: Sequence[BlockHash], hold_id: str) -> int | None:
        """The number of blocks pinned, or None if the caller should wait."""
        if hold_id:
            if not self.holds(hold_id):
                return 0
            return self._pool.acquire(block_table, block_hashes) or None
        if self._pool.prefetch(block_hashes):
            return None
        return self._pool.acquire(block_table, block_hashes) or 0

    def unpin(self, block_table: BlockTable) -> None:
        with self._lock:
            self._pool.release(block_table)
            self._lock.notify()

    def holds(self, hold_id: str) -> bool:
        """Whether the request with this id is still here, keeping its blocks for a peer."""
        with self._lock:
            return hold_id in self._scheduler.requests

    def reserve(self, block_table: BlockTable, block_hashes: Sequence[BlockHash]) -> int | None:
        """Fill an empty table with a block for each hash.

        Returns how many leading blocks are cached already, or None if there is no room.
        """
        with self._lock:
            hits = self._pool.acquire(block_table, block_hashes, len(block_hashes))
        self._wake_offloading()
        return hits

    async def until_writable(self, blocks: Sequence[int]) -> None:
        """Wait until the old contents of these blocks have been offloaded."""
        while True:
            with self._lock:
                if self._pool.is_writable(blocks):
                    return
            await self._progress.wait()

    def publish(
        self, block_table: BlockTable, block_hashes: Sequence[BlockHash], start: int, *, evict_first: bool
    ) -> None:
        """Enter the table's blocks from `start` on in the prefix cache.

        `evict_first` is for copies of another worker's blocks that are not worth keeping after use.
        """
        with self._lock:
            for index, block_hash in enumerate(block_hashes, start):
                self._pool.publish(block_table, index, block_hash)
            if evict_first:
                self._pool.mark_evict_first(block_table.blocks[start : start + len(block_hashes)])

    def expose(self, block_table: BlockTable, block_hashes: Sequence[BlockHash]) -> None:
        """Let a peer fetch the table's blocks by these hashes, but only while the table is held."""
        with self._lock:
            for index, block_hash in enumerate(block_hashes):
                self._pool.publish(block_table, index, block_hash, partial=True)

    async def next_offload_op(self) -> OffloadOp:
        """Wait for the next copy to or from the offload store."""
        pool = cast(OffloadPool, self._pool)
        while not pool.has_offload_ops:
            self._offload_queued.clear()
            await self._offload_queued.wait()
        with self._lock:
            return pool.take_offload_op()

    def finish_offload_op(self, op: OffloadOp, *, failed: bool = False) -> None:
        """After a failure, the pool goes on without its offload store."""
        pool = cast(OffloadPool, self._pool)
        with self._lock:
            if failed:
                pool.disable_offload(op)
            else:
                pool.finish_offload_op(op)
            self._lock.notify()
        self.wake_waiters()

    def wake_waiters(self, *, report_soon: bool = True) -> None:
        """Call this on the event loop after anything that may have changed the pool."""
        self._progress.set()
        self._progress.clear()
        self._wake_offloading()
        if report_soon and self._pool.has_changes:
            self._cache_changed.set()

    def _wake_offloading(self) -> None:
        if self._pool.has_offload_ops:
            self._offload_queued.set()
