"""Names for KV blocks that are equal in every process.

A key is SHA-256 over its parent's key and the block's tokens, so it stands for the whole prefix. The first parent
covers the model and the tenant. Each field is tagged and carries its length, so no two inputs share their bytes.
"""

import copy
import hashlib
import struct
from collections.abc import Sequence

BlockHash = bytes


def hash_fields(**fields: bytes) -> bytes:
    digest = hashlib.sha256()
    for tag, value in fields.items():
        digest.update(b"%s:%d:%s" % (tag.encode(), len(value), value))
    return digest.digest()


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


class BlockHasher:
    """The keys of one growing token list, each computed once."""

    def __init__(self, model: bytes, tenant: str, block_size: int) -> None:
        self._block_size = block_size
        self._chain = [hash_fields(model=model, tenant=tenant.encode())]  # the root, then a key for each full block

    def copy(self) -> "BlockHasher":
        """For a token list that goes on differently from here."""
        twin = copy.copy(self)
        twin._chain = list(self._chain)
        return twin

    def full_block_hashes(self, tokens: Sequence[int], length: int) -> list[BlockHash]:
        """Keys of the whole blocks in `tokens[:length]`."""
        size, count = self._block_size, length // self._block_size
        for index in range(len(self._chain) - 1, count):
            self._chain.append(_link(self._chain[-1], tokens[index * size : (index + 1) * size]))
        return self._chain[1 : count + 1]

    def all_block_hashes(self, tokens: Sequence[int], length: int) -> list[BlockHash]:
        """As `full`, plus a key for the partly filled last block, if there is one."""
        keys = self.full_block_hashes(tokens, length)
        if tail := tokens[len(keys) * self._block_size : length]:
            keys.append(_link(self._chain[len(keys)], tail))
        return keys


def _link(parent: BlockHash, tokens: Sequence[int]) -> BlockHash:
    return hash_fields(parent=parent, tokens=struct.pack(f"<{len(tokens)}I", *tokens))
