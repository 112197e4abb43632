"""Block keys for requests that have no tokens. They are equal exactly where hashes of the tokens would be."""

from collections.abc import Sequence

import numpy as np

from pool_tuner.workloads.workload import Turn
from serving_core.kv.block_hash import BlockHash, BlockHasher


class ListedKeys(BlockHasher):
    def __init__(self, keys: list[BlockHash], tail: BlockHash, block_size: int) -> None:
        self._keys, self._tail, self._block_size = keys, tail, block_size

    def full_block_hashes(self, tokens: Sequence[int], length: int) -> list[BlockHash]:
        return self._keys[: length // self._block_size]

    def all_block_hashes(self, tokens: Sequence[int], length: int) -> list[BlockHash]:
        return self.full_block_hashes(tokens, length) + [self._tail] * bool(length % self._block_size)


class KeyMaker:
    """A block is named by its place, and by the chain of spans up to the one that has its last token."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._chains: dict[tuple[int, int, int], int] = {}  # by parent, start and name

    def of(self, call: Turn) -> ListedKeys:
        size, chain, start, keys, tail = self._block_size, 0, 0, list[BlockHash](), b""
        for span in (*call.prompt, call.answer):
            tail = b"tail %d %d" % (chain, start)  # in the end, the prompt's
            chain, end = self._chains.setdefault((chain, start, span.name), len(self._chains) + 1), start + span.length
            keys += np.arange((chain << 32) + start // size, (chain << 32) + end // size).view("V8").tolist()
            start = end
        return ListedKeys(keys, tail, size)
