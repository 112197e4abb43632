"""Allocates KV blocks, keeps the prefix cache, and evicts from it.

The pool deals in block numbers and never sees their bytes. A block is always one of:

    held     in one or more block tables
    cached   in no table, but still found by its hash, until `_evict` takes it for another use
    empty    in no table, and with nothing of use in it

Cached blocks are evicted least recently used first, and only when no empty block is left. A block
gets its hash only once it is filled, so a block that is merely reserved gives no cache hit.
"""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from serving_core.kv.block_hash import BlockHash


@dataclass(eq=False, slots=True)
class BlockTable:
    """One holder's blocks, in the order of their positions. Only the pool changes them."""

    blocks: "array[int]" = field(default_factory=lambda: array("i"))  # as a device takes them
    packed: bytes = b""  # a copy of them, which steps share until they change; empty if there is none yet

    def pack(self) -> bytes:
        self.packed = self.blocks.tobytes()
        return self.packed


@dataclass(frozen=True)
class OffloadOp:
    """A copy from blocks to offload slots (a save), or back (a load). See offload_pool.py."""

    blocks: list[int]
    offload_slots: list[int]
    block_hashes: Sequence[BlockHash] = ()  # of the blocks that it loads
    block_table: BlockTable = field(default_factory=BlockTable)  # holds them during the load

    @property
    def is_save(self) -> bool:
        return not self.block_hashes


class BlockPool:
    """A worker's KV blocks, with reference counts and a prefix cache."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.restored = 0  # blocks that have been loaded back from the offload store
        self._ref_counts = [0] * size
        self._empty = list(reversed(range(size)))  # a stack, so that touched memory is reused first
        self._cached: OrderedDict[int, None] = OrderedDict()  # the next to be evicted first
        self._block_of: dict[BlockHash, int] = {}
        self._hash_of: dict[int, BlockHash] = {}
        self._partial: set[int] = set()
        self._evict_first: dict[int, int] = {}  # such blocks, and how many requests each has served
        self._tables: set[BlockTable] = set()
        self._changes: dict[BlockHash, bool] = {}  # stored (True) or evicted, since `take_changes`

    @property
    def free(self) -> int:
        """The number of blocks that no table holds: the empty and the cached ones."""
        return len(self._empty) + len(self._cached)

    @property
    def held(self) -> int:
        return self.size - self.free

    def has_block(self, block_hash: BlockHash) -> bool:
        return block_hash in self._block_of

    def acquire(self, block_table: BlockTable, block_hashes: Sequence[BlockHash], total: int = 0) -> int | None:
        """Fill an empty table with the longest stored prefix, then with new blocks up to `total`.

        Returns the number of cache hits. If there is no room, it returns None and changes nothing.
        """
        assert not block_table.blocks
        hits = self._longest_prefix(block_hashes)
        free_after_hits = self.free - sum(block in self._cached for block in hits)
        if total - len(hits) > free_after_hits:
            return None
        for block in hits:
            self._add_ref(block)
            if total and block in self._evict_first:  # with no total, a peer only reads it
                self._evict_first[block] += 1
        block_table.blocks.extend(hits)
        self._tables.add(block_table)
        self.grow(block_table, total)
        return len(hits)

    def grow(self, block_table: BlockTable, total: int) -> bool:
        """Extend an acquired table to `total` blocks. If there is no room, change nothing."""
        missing = total - len(block_table.blocks)
        if missing > self.free:
            return False
        for _ in range(missing):
            if self._empty:
                block = self._empty.pop()
            else:
                block, _ = self._cached.popitem(last=False)
                self._evict(block)
            self._ref_counts[block] = 1
            block_table.blocks.append(block)
            block_table.packed = b""
        return True

    def publish(
        self,
        block_table: BlockTable,
        index: int,
        block_hash: BlockHash,
        *,
        partial: bool = False,
        keep: BlockTable | None = None,
    ) -> None:
        """Give a filled block its hash, so that others can find it.

        If another block has that hash already, the table changes over to that one. The duplicate
        is freed, or moved to `keep` if something still reads it.

        A `partial` block ends a prompt. It can be found while it is held, but is never cached.
        """
        block = block_table.blocks[index]
        existing = self._block_of.get(block_hash)
        if existing is None:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash
            if partial:
                self._partial.add(block)
            else:
                self._record_change(block_hash, stored=True)
        elif existing != block:
            self._add_ref(existing)
            block_table.blocks[index] = existing
            block_table.packed = b""
            if keep is None:
                self._drop_ref(block)
            else:
                keep.blocks.append(block)
                self._tables.add(keep)

    def mark_evict_first(self, blocks: Sequence[int]) -> None:
        """For blocks that a peer has too: evict them first, unless a second request hits them."""
        self._evict_first.update(dict.fromkeys(blocks, 0))

    def release(self, block_table: BlockTable) -> None:
        """Give a table's blocks back. This is the only way to do so, and is safe to call twice.

        The last block goes first, so that a prefix stays cached for longer than what follows it.
        """
        while block_table.blocks:
            self._drop_ref(block_table.blocks.pop())
        block_table.packed = b""
        self._tables.discard(block_table)

    # What a worker reports to the directory

    def stored_hashes(self) -> list[BlockHash]:
        return [block_hash for block_hash, block in self._block_of.items() if block not in self._partial]

    @property
    def has_changes(self) -> bool:
        return bool(self._changes)

    def take_changes(self) -> tuple[list[BlockHash], list[BlockHash]]:
        """Return the hashes stored and the hashes evicted since the last call."""
        stored = [block_hash for block_hash, is_stored in self._changes.items() if is_stored]
        evicted = [block_hash for block_hash, is_stored in self._changes.items() if not is_stored]
        self._changes = {}
        return stored, evicted

    # Offloading, which only `OffloadPool` does

    @property
    def offloaded(self) -> int:
        """The number of blocks in the offload store."""
        return 0

    @property
    def has_offload_ops(self) -> bool:
        return False

    def is_writable(self, blocks: Iterable[int]) -> bool:
        """False while the old contents of any of these blocks are still to be saved."""
        return True

    def is_loading(self, block_hashes: Iterable[BlockHash]) -> bool:
        """Whether any of these blocks is on its way back from the offload store."""
        return False

    def prefetch(self, block_hashes: Sequence[BlockHash], total: int = 0) -> bool:
        """Start loading more of this prefix from the offload store, if `total` blocks fit.

        Returns whether the caller should wait for such a load.
        """
        return False

    def check_invariants(self) -> None:
        """For tests: assert what must hold between any two calls."""
        holders = Counter(block for block_table in self._tables for block in block_table.blocks)
        assert self._ref_counts == [holders[block] for block in range(self.size)]
        assert all(table.packed in (b"", table.blocks.tobytes()) for table in self._tables)
        assert sorted([*holders, *self._cached, *self._empty]) == list(range(self.size))
        assert {block: block_hash for block_hash, block in self._block_of.items()} == self._hash_of
        assert self._cached.keys() <= self._hash_of.keys()
        assert self._hash_of.keys().isdisjoint(self._empty)
        shared = {block for block, count in holders.items() if count > 1}
        assert shared <= self._hash_of.keys(), "a writable block is shared"
        assert self._evict_first.keys() <= self._hash_of.keys()
        assert self._partial <= holders.keys()

    def _longest_prefix(self, block_hashes: Sequence[BlockHash]) -> list[int]:
        blocks = []
        for block_hash in block_hashes:
            block = self._block_of.get(block_hash)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def _add_ref(self, block: int) -> None:
        self._cached.pop(block, None)
        self._ref_counts[block] += 1

    def _drop_ref(self, block: int) -> None:
        self._ref_counts[block] -= 1
        if self._ref_counts[block]:
            return
        if block in self._partial:
            self._partial.remove(block)
            self._forget_hash(block)
        if block not in self._hash_of:
            self._empty.append(block)
            return
        self._cached[block] = None
        if self._evict_first.get(block) == 1:
            self._cached.move_to_end(block, last=False)

    def _evict(self, block: int) -> None:
        """Drop a block from the prefix cache, as it is about to be overwritten."""
        self._record_change(self._forget_hash(block), stored=False)

    def _forget_hash(self, block: int) -> BlockHash:
        self._evict_first.pop(block, None)
        block_hash = self._hash_of.pop(block)
        del self._block_of[block_hash]
        return block_hash

    def _record_change(self, block_hash: BlockHash, *, stored: bool) -> None:
        # A change and its reverse cancel out, which bounds the record at twice the pool's size.
        if block_hash in self._changes:
            del self._changes[block_hash]
        else:
            self._changes[block_hash] = stored
