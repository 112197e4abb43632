"""The shape of a KV block, and what kernels may ask of any KV cache."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from model_engine.quantization.int8 import KV_SCALE


@dataclass(frozen=True)
class BlockShape:
    """The size and type of one block: the keys and values of `block_size` tokens, in every layer.

    In int8, a head's keys (or values) are followed by one scale for each slot, so the scales go
    wherever the block does.
    """

    layers: int
    kv_heads: int
    head_dim: int
    block_size: int
    dtype: torch.dtype

    @property
    def head_bytes(self) -> int:
        """The size of one head's keys, or of its values, in one layer."""
        scale_bytes = KV_SCALE.itemsize if self.dtype == torch.int8 else 0
        return self.block_size * (self.head_dim * self.dtype.itemsize + scale_bytes)

    @property
    def size_bytes(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_bytes

    def split(self, heads: Tensor) -> tuple[Tensor, Tensor]:
        """View bytes of shape [..., head_bytes] as each head's numbers and its scales."""
        count = self.block_size * self.head_dim
        scales_start = count * self.dtype.itemsize // KV_SCALE.itemsize
        return heads.view(self.dtype)[..., :count], heads.view(KV_SCALE)[..., scales_start:]


class PagedKV(Protocol):
    """A pool of KV blocks, seen one layer at a time."""

    shape: BlockShape
    layout: str  # names the order of a block's bytes in a transfer, for the fingerprint

    def keys(self, layer: int) -> Tensor:
        """[block, head, head_dim, slot], with any strides."""

    def values(self, layer: int) -> Tensor:
        """[block, head, slot, head_dim], with any strides."""

    def scales(self, layer: int) -> Tensor:
        """[keys or values, block, head, slot], with any strides. Only an int8 cache has any."""
