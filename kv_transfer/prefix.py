"""Brings a prompt's prefix into this worker's cache from a peer that holds it."""

import asyncio
import logging
import weakref
from collections.abc import Sequence
from typing import Protocol

from kv_transfer.fetch import Fetcher
from kv_transfer.transports.base import STALL_S, TransferError
from serving_core.kv.block_hash import BlockHash
from serving_core.kv.block_pool import BlockTable
from serving_core.rpc import baton_pb2 as pb

log = logging.getLogger(__name__)

_DEADLINE_S = 60.0


class PrefixCache(Protocol):
    """What a `PrefixFetcher` needs of its worker's block pool."""

    def reserve(self, block_table: BlockTable, block_hashes: Sequence[BlockHash], /) -> int | None:
        """Fill an empty table with a block for each hash.

        Returns how many leading blocks are cached already, or None if there is no room.
        """

    def publish(
        self, block_table: BlockTable, block_hashes: Sequence[BlockHash], start: int, /, *, evict_first: bool
    ) -> None:
        """Enter the table's blocks from `start` on in the prefix cache, under these hashes."""

    def unpin(self, block_table: BlockTable) -> None: ...


class PrefixFetcher:
    """Fetches a prefix as a shortcut. If that fails, it gives up, and the prefix is computed."""

    def __init__(self, cache: PrefixCache, fetcher: Fetcher) -> None:
        self._cache = cache
        self._fetcher = fetcher
        # By the hash of a prefix's first block, so that a burst of requests fetches it only once.
        self._locks = weakref.WeakValueDictionary[BlockHash, asyncio.Lock]()

    async def fetch(self, peer: pb.Peer, block_hashes: Sequence[BlockHash], *, evict_first: bool = False) -> int:
        """Return how many blocks came. `evict_first` is for blocks not worth keeping after use."""
        if not peer.id or not block_hashes:
            return 0
        lock = self._locks.setdefault(block_hashes[0], asyncio.Lock())
        block_table = BlockTable()
        try:
            # The wait for the lock has a short deadline, and the fetch itself a longer one.
            async with asyncio.timeout(STALL_S) as deadline, lock:
                deadline.reschedule(asyncio.get_running_loop().time() + _DEADLINE_S)
                hits = self._cache.reserve(block_table, block_hashes)
                if hits is None or hits == len(block_hashes):
                    return 0
                missing = block_hashes[hits:]
                fetched = await self._fetcher.fetch(peer, missing, block_table.blocks[hits:], partial=True)
                self._cache.publish(block_table, missing[: fetched.blocks], hits, evict_first=evict_first)
                return fetched.blocks
        except (TransferError, TimeoutError) as error:
            self._fetcher.fallbacks["prefix"] += 1
            log.warning("No prefix came from %s (%s). Computing it here.", peer.id, str(error) or "timed out")
            return 0
        finally:
            self._cache.unpin(block_table)
