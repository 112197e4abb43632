"""The KV cache on a GPU: [layer, keys or values, block, head, slot, head_dim].

A layer's blocks lie together, so one attention call touches few pages of memory. A block is therefore
not contiguous. It crosses to a peer by a gather and a scatter, as [layer, keys or values, head, slot,
head_dim].
"""

import torch
from torch import Tensor

from model_engine.kv_cache.host_memory import allocate_bytes
from model_engine.kv_cache.spec import BlockShape


class GpuKVCache:
    """The GPU runner's pool of KV blocks. It implements `PagedKV`."""

    layout = "keys by slot"

    def __init__(self, shape: BlockShape, blocks: int, device: torch.device, fp8_scales: Tensor | None = None) -> None:
        self.shape = shape
        self._device = device
        self._fp8_scales = shape.fp8_scales_by_layer(fp8_scales, device)
        self.resize(blocks)

    def resize(self, blocks: int) -> None:
        """Start afresh, at another address. It is zeroed, as flash-attn may multiply an unwritten slot by 0."""
        shape = self.shape
        size_bytes = blocks * shape.size_bytes
        if self._device.type == "cpu":
            raw = allocate_bytes(size_bytes)
        else:
            raw = torch.zeros(size_bytes, dtype=torch.uint8, device=self._device)
        self.blocks = blocks
        # In int8, a head's numbers are followed by their scales, and `data` is only a way to copy both.
        self.data = raw.view(shape.storage_dtype).view(shape.layers, 2, blocks, shape.kv_heads, shape.block_size, -1)
        numbers, self._scales = shape.split(raw.view(shape.layers, 2, blocks, shape.kv_heads, -1))
        numbers = numbers.unflatten(-1, (shape.block_size, shape.head_dim))
        self._layers = [(keys.transpose(-1, -2), values) for keys, values in numbers]

    def keys(self, layer: int) -> Tensor:
        return self._layers[layer][0]

    def values(self, layer: int) -> Tensor:
        return self._layers[layer][1]

    def scales(self, layer: int) -> Tensor:
        return self._scales[layer]

    def fp8_scales(self, layer: int) -> Tensor | None:
        return self._fp8_scales[layer]
