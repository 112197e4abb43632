"""A block pool whose evicted blocks go to a second tier, and come back when a request or a peer wants them.

Like the pool, it never sees bytes. It queues *moves* between its blocks and the tier's numbered places, which someone
else carries out, one at a time and in order. So a place can be given away as soon as the move that reads it is queued.
An evicted block has a new holder at once, who must wait until it `is_writable`.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Sequence
from itertools import islice, takewhile

from serving_core.kv.block_hash import BlockHash
from serving_core.kv.block_pool import BlockPool, BlockTable, OffloadOp

_MOST_SAVED = 64  # blocks in one move, whose new holders all wait for its end


class OffloadPool(BlockPool):
    def __init__(self, size: int, offload_slots: int, ahead: int = 0) -> None:
        """It saves the next `ahead` blocks before they are evicted, so that their holders seldom have to wait."""
        super().__init__(size)
        self._ahead = min(ahead, offload_slots // 4)
        self._vacant = list(reversed(range(offload_slots)))
        self._place_of: OrderedDict[BlockHash, int] = OrderedDict()  # next to be dropped first
        self._moves = deque[OffloadOp]()  # not yet begun
        self._unread = Counter[int]()  # blocks that a move is still to save
        self._recalled: set[BlockHash] = set()  # that a move is still to bring back

    @property
    def offloaded(self) -> int:
        return len(self._place_of)

    @property
    def has_offload_ops(self) -> bool:
        return bool(self._moves)

    def is_writable(self, blocks: Iterable[int]) -> bool:
        return not self._unread or self._unread.keys().isdisjoint(blocks)

    def grow(self, block_table: BlockTable, total: int) -> bool:
        takes_any = total > len(block_table.blocks)
        if (grown := super().grow(block_table, total)) and takes_any:
            for block in islice(self._cached, max(0, self._ahead - len(self._blank))):
                self._save(block)
        return grown

    def prefetch(self, keys: Sequence[BlockHash], total: int = 0) -> bool:
        hits = sum(1 for _ in takewhile(self._block_of.__contains__, keys))
        run = list(takewhile(lambda key: key in self._place_of and key not in self._block_of, keys[hits:]))
        if not run or not self._recalled.isdisjoint(run):
            return bool(run)
        self._recalled.update(run)
        for key in run:  # the evictions that make room for them must drop others first
            self._place_of.move_to_end(key)
        if self.acquire(block_table := BlockTable(), keys[:hits], max(total, hits + len(run))) is None:
            self._recalled.difference_update(run)
            return False
        offload_slots = [self._place_of[key] for key in run]
        self._moves.append(OffloadOp(block_table.blocks[hits : hits + len(run)], offload_slots, run, block_table))
        return True

    def take_offload_op(self) -> OffloadOp:
        return self._moves.popleft()

    def finish_offload_op(self, move: OffloadOp) -> None:
        if move.is_save:
            self._unread -= Counter(move.blocks)
            return
        for index, key in enumerate(move.block_hashes, move.block_table.blocks.index(move.blocks[0])):
            self.publish(move.block_table, index, key)
            self._place_of.move_to_end(key, last=False)  # it is now in both tiers
        self._recalled.difference_update(move.block_hashes)
        self.restored += len(move.block_hashes)
        self.release(move.block_table)

    def disable_offload(self, failed: OffloadOp) -> None:
        """After a move has failed, nothing there can be vouched for. The pool goes on alone."""
        for move in (failed, *self._moves):
            self.release(move.block_table)
        while self._place_of:
            self._drop_oldest()
        for record in (self._vacant, self._moves, self._unread, self._recalled):
            record.clear()

    def stored_hashes(self) -> list[BlockHash]:
        return list(dict.fromkeys([*super().stored_hashes(), *self._place_of]))

    def check_invariants(self) -> None:
        super().check_invariants()
        offload_slots = [*self._vacant, *self._place_of.values()]
        assert sorted(offload_slots) == list(range(len(offload_slots)))
        assert self._recalled <= self._place_of.keys()

    def _evict(self, block: int) -> None:
        self._save(block)
        super()._evict(block)

    def _save(self, block: int) -> None:
        if (key := self._key_of[block]) in self._place_of:
            self._place_of.move_to_end(key)
            return
        if not self._vacant:
            if not self._place_of or next(iter(self._place_of)) in self._recalled:
                return
            self._vacant.append(self._drop_oldest())
        if not self._moves or not self._moves[-1].is_save or len(self._moves[-1].blocks) == _MOST_SAVED:
            self._moves.append(OffloadOp([], []))
        self._place_of[key] = self._vacant.pop()
        self._moves[-1].blocks.append(block)
        self._moves[-1].offload_slots.append(self._place_of[key])
        self._unread[block] += 1

    def _drop_oldest(self) -> int:
        key, place = self._place_of.popitem(last=False)
        if key not in self._block_of:
            self._note(key, stored=False)
        return place

    def _note(self, key: BlockHash, *, stored: bool) -> None:
        if key not in self._place_of:  # else the index has it, and keeps it
            super()._note(key, stored=stored)
