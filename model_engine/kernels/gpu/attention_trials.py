"""Made-up steps on which attention's candidates are checked and timed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from model_engine.kernels.gpu.cudnn import CudnnAttention
from model_engine.kernels.gpu.decode_attention import TritonDecodes
from model_engine.kernels.gpu.prompt_attention import PromptAttention, TritonPrompts
from model_engine.kernels.gpu.tuner import Trial
from model_engine.kv_cache.gpu import GpuKVCache
from model_engine.kv_cache.spec import BlockShape
from model_engine.runners.gpu.batch import GpuBatch
from model_engine.runners.gpu.decode_splits import SHORTEST_SEGMENT, DecodeSplitter
from serving_core.kv.block_hash import BlockHasher, blocks_for
from serving_core.request import Request
from serving_core.sampling import SamplingParams
from serving_core.scheduling.outputs import Chunk

_CONTEXT = 4 * SHORTEST_SEGMENT + 77  # of a decode
_MOST_CHECKED_ROWS = 512
_UNEVEN = 37  # keys, so that a chunk starts in the middle of a block and of a tile
_INT8_SCALE = 0.02


@dataclass(frozen=True)
class _Step:
    qkv: Tensor
    batch: GpuBatch
    cache: GpuKVCache
    out: Tensor
    arrivals: Tensor

    def prompts(self, kernel: PromptAttention) -> Tensor:
        kernel.prompts(self.qkv, self.batch, self.cache, 0, self.out, None)
        return self.out

    def decodes(self, kernel: TritonDecodes) -> Tensor:
        kernel.decodes(self.qkv, self.batch, self.cache, 0, self.out, None, self.arrivals)
        return self.out

    def afresh(self) -> "_Step":
        return replace(self, out=torch.zeros_like(self.out), arrivals=torch.zeros_like(self.arrivals))


@dataclass(frozen=True)
class Trials:
    """Each is for one layer, with random keys and values in shuffled blocks."""

    shape: BlockShape
    heads: int
    dtype: torch.dtype  # of the queries
    device: torch.device
    budget: int  # a step's most tokens
    parallel_items: int

    @property
    def name(self) -> str:
        shape, kind = self.shape, str(self.shape.dtype).removeprefix("torch.")
        return f"{self.heads} heads, {shape.kv_heads}x{shape.head_dim} {kind} KV in blocks of {shape.block_size}"

    def of_decodes(self, baseline: TritonPrompts, *, many: bool) -> Trial[TritonDecodes]:
        """A prompt's last rows must come out the same as decodes, both whole and split."""
        count, width = 2 * self.parallel_items if many else 1, blocks_for(_CONTEXT, self.shape.block_size)
        cache, tables = self._cache(count, width)
        timed = self._step(cache, [(_CONTEXT - 1, 1, table) for table in tables], self.parallel_items)

        # Rounding to 16 bits hides most small differences, so it takes some 100,000 numbers to show one.
        checked_rows = min(2 * self.parallel_items + 3, _MOST_CHECKED_ROWS)
        first = _CONTEXT - checked_rows
        prompt = self._step(cache, [(first, checked_rows, tables[0])])
        rows = [(position, 1, tables[0]) for position in range(first, _CONTEXT)]
        checked = [replace(self._step(cache, rows, items), qkv=prompt.qkv) for items in (1, 4 * checked_rows)]
        return Trial(
            result=lambda kernel: torch.cat([step.afresh().decodes(kernel) for step in checked]),
            expected=prompt.prompts(baseline).repeat(len(checked), 1),
            exact=baseline.deterministic,
            work=timed.decodes,
        )

    def of_prompts(self, baseline: TritonPrompts) -> Trial[PromptAttention]:
        """A long prompt's first chunk, and its second. The check also has cuDNN plan each shape that it will meet."""
        budget = self.budget
        cache, (table,) = self._cache(1, blocks_for(2 * budget + _UNEVEN + 1, self.shape.block_size))
        timed = [self._step(cache, [(cached, max(2, budget), table)]) for cached in (0, budget)]
        lengths = [max(2, size - 1) for size in CudnnAttention.sizes_for(budget)]
        checked = [self._step(cache, [(budget + _UNEVEN - 1, length, table)]) for length in lengths]

        def result(kernel: PromptAttention) -> Tensor:
            return torch.cat([step.afresh().prompts(kernel) for step in checked])

        return Trial(
            result=result,
            expected=result(baseline),
            exact=baseline.deterministic,
            work=lambda kernel: [step.prompts(kernel) for step in timed],
        )

    def _cache(self, requests: int, width: int) -> tuple[GpuKVCache, list[list[int]]]:
        cache = GpuKVCache(replace(self.shape, layers=1), requests * width, self.device)
        if self.shape.dtype == torch.int8:
            cache.data.random_(-127, 128)
            cache.scales(0).fill_(_INT8_SCALE)
        else:
            cache.data.normal_()
        return cache, torch.randperm(requests * width).view(requests, width).tolist()

    def _step(self, cache: GpuKVCache, spans: Sequence[tuple[int, int, list[int]]], parallel_items: int = 1) -> _Step:
        """A span is a chunk's first position, its tokens and its blocks."""
        shape, device = self.shape, self.device
        request = Request("", [], SamplingParams(1), BlockHasher(b"", "", shape.block_size))
        chunks = [Chunk(request, start, [0] * tokens, table, None) for start, tokens, table in spans]
        tokens, width = sum(len(chunk.tokens) for chunk in chunks), len(chunks[0].blocks)
        sizes = tokens, len(chunks), width, DecodeSplitter(parallel_items, width * shape.block_size)
        filled, batch = GpuBatch(*sizes, torch.device("cpu")), GpuBatch(*sizes, device)
        filled.fill(chunks)
        batch.upload(filled)
        qkv = torch.randn(tokens, (self.heads + 2 * shape.kv_heads) * shape.head_dim, dtype=self.dtype, device=device)
        arrivals = torch.zeros(len(chunks), shape.kv_heads, dtype=torch.int32, device=device)
        return _Step(qkv, batch, cache, qkv.new_zeros(tokens, self.heads * shape.head_dim), arrivals)
