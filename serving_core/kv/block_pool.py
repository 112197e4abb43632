"""Who holds which KV block. The pool deals in block numbers and never sees their bytes.

A block is in exactly one of three places: held by leases, cached (unheld but still named by its key, and evicted
least recently used first), or blank. A block gets its key only once it is filled, so a reservation gives no hit.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from serving_core.kv.block_hash import BlockHash


@dataclass(eq=False)
class BlockTable:
    """One holder's blocks, in the order of their positions. Only the pool changes the list."""

    blocks: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class OffloadOp:
    """Between blocks and the places of a second tier. See serving_core/kv/offload_pool.py."""

    blocks: list[int]
    offload_slots: list[int]
    block_hashes: Sequence[BlockHash] = ()  # of the blocks that it brings back
    block_table: BlockTable = field(default_factory=BlockTable)  # which holds them meanwhile

    @property
    def is_save(self) -> bool:
        return not self.block_hashes


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.restored = 0  # blocks that have come back from a second tier
        self._refs = [0] * size
        self._blank = list(reversed(range(size)))  # a stack, so that memory already touched is used first
        self._cached: OrderedDict[int, None] = OrderedDict()  # next to evict first
        self._block_of: dict[BlockHash, int] = {}
        self._key_of: dict[int, BlockHash] = {}
        self._partial: set[int] = set()
        self._copies: dict[int, int] = {}  # of a peer's blocks, with their hits here
        self._leases: set[BlockTable] = set()
        self._changes: dict[BlockHash, bool] = {}  # stored (True) or evicted, since `take_changes`

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._cached)

    @property
    def held(self) -> int:
        return self.size - self.free

    @property
    def has_changes(self) -> bool:
        return bool(self._changes)

    @property
    def offloaded(self) -> int:
        return 0

    @property
    def has_offload_ops(self) -> bool:
        return False

    def is_writable(self, blocks: Iterable[int]) -> bool:
        """False while what they last held is still to be saved."""
        return True

    def prefetch(self, keys: Sequence[BlockHash], total: int = 0) -> bool:
        """Whether to wait for more of `keys` to come back from a second tier. They come only if `total` blocks fit."""
        return False

    def acquire(self, block_table: BlockTable, keys: Sequence[BlockHash], total: int = 0) -> int | None:
        """Fill an empty lease with the longest stored run of `keys`, then with fresh blocks up to `total`.

        All or none: returns the number of hits, or None with nothing changed.
        """
        assert not block_table.blocks
        hits = []
        for key in keys:
            if (block := self._block_of.get(key)) is None:
                break
            hits.append(block)
        if total - len(hits) > self.free - sum(block in self._cached for block in hits):
            return None
        for block in hits:
            self._hold(block)
            if total and block in self._copies:  # without a total, it is only pinned for a peer to read
                self._copies[block] += 1
        block_table.blocks += hits
        self._leases.add(block_table)
        self.grow(block_table, total)
        return len(hits)

    def grow(self, block_table: BlockTable, total: int) -> bool:
        """Extend an acquired lease to `total` blocks, all or none."""
        missing = total - len(block_table.blocks)
        if missing > self.free:
            return False
        for _ in range(missing):
            if self._blank:
                block = self._blank.pop()
            else:
                self._evict(block := self._cached.popitem(last=False)[0])
            self._refs[block] = 1
            block_table.blocks.append(block)
        return True

    def publish(
        self,
        block_table: BlockTable,
        index: int,
        key: BlockHash,
        *,
        partial: bool = False,
        keep: BlockTable | None = None,
    ) -> None:
        """Name a filled block. If its twin is already stored, the lease moves to that one, and `keep` gets the old.

        A `partial` block ends a prompt: a peer can fetch it by name while it is held, but it is never cached.
        """
        block = block_table.blocks[index]
        twin = self._block_of.get(key)
        if twin is None:
            self._block_of[key], self._key_of[block] = block, key
            if partial:
                self._partial.add(block)
            else:
                self._note(key, stored=True)
        elif twin != block:
            self._hold(twin)
            block_table.blocks[index] = twin
            if keep is None:
                self._drop(block)
            else:
                keep.blocks.append(block)
                self._leases.add(keep)

    def mark_evict_first(self, blocks: Sequence[int]) -> None:
        """A peer has these too. Once they have served their one request they are evicted first, unless hit again."""
        self._copies.update(dict.fromkeys(blocks, 0))

    def release(self, block_table: BlockTable) -> None:
        """The one release path, safe to call twice. The tail goes first, so that a prefix outlives its endings."""
        while block_table.blocks:
            self._drop(block_table.blocks.pop())
        self._leases.discard(block_table)

    def stored_hashes(self) -> list[BlockHash]:
        return [key for key, block in self._block_of.items() if block not in self._partial]

    def take_changes(self) -> tuple[list[BlockHash], list[BlockHash]]:
        """The keys stored and the keys evicted since the last call."""
        changes, self._changes = self._changes, {}
        return [key for key in changes if changes[key]], [key for key in changes if not changes[key]]

    def check_invariants(self) -> None:
        holders = Counter(block for block_table in self._leases for block in block_table.blocks)
        assert self._refs == [holders[block] for block in range(self.size)]
        assert sorted([*holders, *self._cached, *self._blank]) == list(range(self.size))
        assert {block: key for key, block in self._block_of.items()} == self._key_of
        assert all(block in self._key_of for block in self._cached)
        assert not any(block in self._key_of for block in self._blank)
        assert all(count == 1 or block in self._key_of for block, count in holders.items()), (
            "a writable block is shared"
        )
        assert self._copies.keys() <= self._key_of.keys()
        assert self._partial <= holders.keys()

    def _hold(self, block: int) -> None:
        self._cached.pop(block, None)
        self._refs[block] += 1

    def _drop(self, block: int) -> None:
        self._refs[block] -= 1
        if self._refs[block]:
            return
        if block in self._partial:
            self._partial.remove(block)
            self._unname(block)
        if block in self._key_of:
            self._cached[block] = None
            if self._copies.get(block) == 1:
                self._cached.move_to_end(block, last=False)
        else:
            self._blank.append(block)

    def _evict(self, block: int) -> None:
        self._note(self._unname(block), stored=False)

    def _unname(self, block: int) -> BlockHash:
        self._copies.pop(block, None)
        key = self._key_of.pop(block)
        del self._block_of[key]
        return key

    def _note(self, key: BlockHash, *, stored: bool) -> None:
        # A change and its reverse cancel, which bounds the record at twice the pool's size.
        if self._changes.pop(key, None) is None:
            self._changes[key] = stored
