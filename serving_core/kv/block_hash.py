"""Block hashes, which name the contents of KV blocks and are equal in every process.

A block's hash is SHA-256 over the hash of the block before it and its own tokens, so it stands for
the whole prefix. The chain starts from a hash of the model and the tenant.
"""

import copy
import hashlib
import struct
from collections.abc import Sequence

BlockHash = bytes


def hash_fields(**fields: bytes) -> bytes:
    """SHA-256 of named fields. Each has its name and length, so no two inputs share their bytes."""
    digest = hashlib.sha256()
    for tag, value in fields.items():
        digest.update(b"%s:%d:%s" % (tag.encode(), len(value), value))
    return digest.digest()


def blocks_for(tokens: int, block_size: int) -> int:
    """The number of blocks that hold this many tokens."""
    return (tokens + block_size - 1) // block_size


class BlockHasher:
    """Computes the block hashes of one growing token list, each only once."""

    def __init__(self, model: bytes, tenant: str, block_size: int) -> None:
        self._block_size = block_size
        # The root, then the hash of each full block.
        self._chain = [hash_fields(model=model, tenant=tenant.encode())]

    def copy(self) -> "BlockHasher":
        """A hasher for a token list that continues differently from here."""
        clone = copy.copy(self)
        clone._chain = list(self._chain)
        return clone

    def full_block_hashes(self, tokens: Sequence[int], length: int) -> list[BlockHash]:
        """The hashes of the full blocks in `tokens[:length]`."""
        size = self._block_size
        count = length // size
        for index in range(len(self._chain) - 1, count):
            block_tokens = tokens[index * size : (index + 1) * size]
            self._chain.append(_hash_block(self._chain[-1], block_tokens))
        return self._chain[1 : count + 1]

    def all_block_hashes(self, tokens: Sequence[int], length: int) -> list[BlockHash]:
        """As `full_block_hashes`, plus a hash for the partial last block if there is one."""
        block_hashes = self.full_block_hashes(tokens, length)
        tail = tokens[len(block_hashes) * self._block_size : length]
        if tail:
            block_hashes.append(_hash_block(self._chain[len(block_hashes)], tail))
        return block_hashes


def _hash_block(parent: BlockHash, tokens: Sequence[int]) -> BlockHash:
    return hash_fields(parent=parent, tokens=struct.pack(f"<{len(tokens)}I", *tokens))
