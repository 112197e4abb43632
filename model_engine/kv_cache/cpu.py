"""The shape of a KV block, and the KV tensors in host memory.

A block is one contiguous run of bytes, [layer, keys or values, head, ...], so a transport can write straight into it.
A head's keys are [head_dim, slot] and its values [slot, head_dim]: both of attention's products then run along the
last axis, with no sum across a vector's lanes. In int8, each is followed by its slots' scales, which so go wherever
the block does.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from model_engine.kv_cache.host_memory import allocate_bytes
from model_engine.quantization.int8 import KV_SCALE

_SLACK_BYTES = 64  # a vector load that starts in the last block may end past it


@dataclass(frozen=True)
class BlockShape:
    layers: int
    kv_heads: int
    head_dim: int
    block_size: int
    dtype: torch.dtype

    @property
    def head_bytes(self) -> int:
        """Of one head's keys, or values."""
        scale_bytes = KV_SCALE.itemsize if self.dtype == torch.int8 else 0
        return self.block_size * (self.head_dim * self.dtype.itemsize + scale_bytes)

    @property
    def size_bytes(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_bytes

    def split(self, heads: Tensor) -> tuple[Tensor, Tensor]:
        """Heads' bytes, along the last axis, as their numbers and their scales."""
        count = self.block_size * self.head_dim
        return heads.view(self.dtype)[..., :count], heads.view(KV_SCALE)[..., count * self.dtype.itemsize // 2 :]


class PagedKV(Protocol):
    shape: BlockShape
    layout: str  # names the order of a block's bytes in a transfer, for the fingerprint

    def keys(self, layer: int) -> Tensor:
        """[block, head, head_dim, slot], with any strides"""

    def values(self, layer: int) -> Tensor:
        """[block, head, slot, head_dim], with any strides"""

    def scales(self, layer: int) -> Tensor:
        """[keys or values, block, head, slot], with any strides. Only int8 has any."""


class KVCache:
    layout = "keys by dimension"

    def __init__(self, shape: BlockShape, blocks: int) -> None:
        self.shape, self.blocks = shape, blocks
        raw = allocate_bytes(blocks * shape.size_bytes + _SLACK_BYTES)[:-_SLACK_BYTES]
        self._bytes = raw.numpy().data
        self.by_head = raw.numpy().reshape(blocks, shape.layers, 2, shape.kv_heads, -1)  # bytes
        self._data, self._scales = shape.split(raw.view(self.by_head.shape))

    def keys(self, layer: int) -> Tensor:
        return self._data[:, layer, 0].unflatten(-1, (self.shape.head_dim, self.shape.block_size))

    def values(self, layer: int) -> Tensor:
        return self._data[:, layer, 1].unflatten(-1, (self.shape.block_size, self.shape.head_dim))

    def scales(self, layer: int) -> Tensor:
        return self._scales[:, layer].transpose(0, 1)

    def block_bytes(self, block: int) -> memoryview:
        size = self.shape.size_bytes
        return self._bytes[block * size : (block + 1) * size]
