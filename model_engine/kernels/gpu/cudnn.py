"""A long prompt's chunk through cuDNN's attention, which comes with torch.

cuDNN takes no block table here, and builds a plan for each shape, which is too slow to do while serving. So the keys
are copied out of the cache, and the chunk is padded to one of a few sizes. It then attends to itself, and to each whole
*slab* of the keys before it. What is left of those goes through torch's flash attention, which takes any shape. The
parts are merged by the logs of their softmax totals.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.gpu.launch import launch
from model_engine.kernels.gpu.tuner import MOST_TUNED_TOKENS
from model_engine.kv_cache.spec import BlockShape, PagedKV
from model_engine.runners.gpu.batch import GpuBatch

# Queries, keys and values as [1, head, token, dim], and whether it is causal. Gives the result and the totals' logs.
Attend = Callable[[Tensor, Tensor, Tensor, bool], tuple[Tensor, Tensor]]

_MOST_PADDING = 1.25
_MOST_HEAD_DIM = 128
_LEAST_BUDGET = 1024  # smaller steps are mostly replayed as graphs


def by_cudnn(queries: Tensor, keys: Tensor, values: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    found = torch.ops.aten._scaled_dot_product_cudnn_attention(queries, keys, values, None, True, is_causal=causal)
    return found[0], found[1]


def by_torch_flash(queries: Tensor, keys: Tensor, values: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    found = torch.ops.aten._scaled_dot_product_flash_attention(queries, keys, values, is_causal=causal)
    return found[0], found[1]


class CudnnAttention:
    """It takes a step with one prompt and no window, if padding adds at most a quarter to the chunk."""

    def __init__(self, budget: int, fixed_shapes: Attend = by_cudnn, any_shape: Attend = by_torch_flash) -> None:
        self._sizes = self.sizes_for(budget)
        self._slab = self._sizes[-1]
        self._fixed_shapes, self._any_shape = fixed_shapes, any_shape
        # torch keeps cuDNN's plans by thread, and a worker warms up on another thread than it steps on.
        self._thread = ThreadPoolExecutor(1, "cudnn")

    def __str__(self) -> str:
        return "cuDNN"

    @staticmethod
    def sizes_for(budget: int) -> list[int]:
        """What a chunk is padded to."""
        most = min(budget, MOST_TUNED_TOKENS)
        return [most // 2, 3 * most // 4, most]

    @staticmethod
    def suits(shape: BlockShape, budget: int) -> bool:
        sixteen_bits = shape.dtype in (torch.float16, torch.bfloat16)
        return budget >= _LEAST_BUDGET and sixteen_bits and shape.head_dim % 8 == 0 and shape.head_dim <= _MOST_HEAD_DIM

    def takes(self, batch: GpuBatch, window: int | None) -> bool:
        lengths = batch.summary.prompt_lengths
        if window is not None or len(lengths) != 1:
            return False
        return any(lengths[0] <= size <= _MOST_PADDING * lengths[0] for size in self._sizes)

    def prompts(
        self, qkv: Tensor, batch: GpuBatch, cache: PagedKV, layer: int, out: Tensor, window: int | None
    ) -> None:
        stream = torch.cuda.current_stream() if qkv.is_cuda else None

        def on_that_stream() -> None:
            with torch.cuda.stream(stream):
                self._attend(qkv, batch, cache, layer, out)

        self._thread.submit(on_that_stream).result()

    def _padded(self, tokens: int) -> int:
        return next(size for size in self._sizes if size >= tokens)

    def _attend(self, qkv: Tensor, batch: GpuBatch, cache: PagedKV, layer: int, out: Tensor) -> None:
        (tokens,), (end,) = batch.summary.prompt_lengths, batch.summary.key_counts
        rows, size, cached = slice(batch.summary.decodes, batch.tokens), self._padded(tokens), end - tokens
        table, head_dim = batch.prompt_tables()[0], cache.shape.head_dim
        queries = qkv.new_empty(size, out.shape[1])
        queries[:tokens] = qkv[rows, : out.shape[1]]
        queries[tokens:] = 0
        queries = queries.view(1, size, -1, head_dim).transpose(1, 2)

        # The padding follows every real key, so the causal mask hides it.
        attended, logs = self._fixed_shapes(queries, *_copy_out(cache, layer, table, cached, end, size), True)
        result = out[rows].unflatten(1, (-1, head_dim))
        result.copy_(attended[0, :, :tokens].transpose(0, 1))
        logs = logs.reshape(-1, size)
        for start in range(0, cached, self._slab):
            stop = min(start + self._slab, cached)
            attend = self._fixed_shapes if stop - start == self._slab else self._any_shape
            more, more_logs = attend(queries, *_copy_out(cache, layer, table, start, stop, stop - start), False)
            logs = _merge_into(result, logs, more[0].transpose(0, 1), more_logs.reshape(-1, size))


def _copy_out(cache: PagedKV, layer: int, table: Tensor, start: int, stop: int, size: int) -> tuple[Tensor, Tensor]:
    """The keys and the values at [start, stop), each as [1, head, size, dim], with zeros after them."""
    shape = cache.shape
    copied = torch.empty(2, 1, size, shape.kv_heads, shape.head_dim, dtype=shape.dtype, device=table.device)
    launch(
        _copy_positions,
        (size,),
        *(cache.keys(layer), cache.values(layer), table, copied, start, stop),
        KV_HEADS=shape.kv_heads,
        HEAD_DIM=shape.head_dim,
        BLOCK_SIZE=shape.block_size,
        TILE=triton.next_power_of_2(shape.kv_heads * shape.head_dim),
    )
    return copied[0].transpose(1, 2), copied[1].transpose(1, 2)


def _merge_into(result: Tensor, logs: Tensor, more: Tensor, more_logs: Tensor) -> Tensor:
    """`result` and `more` are [token, head, dim], and the logs [head, padded token]. Returns the merged logs."""
    tokens, heads, head_dim = result.shape
    merged_logs = torch.logaddexp(logs, more_logs)
    shares = torch.exp(more_logs - merged_logs).contiguous()
    launch(
        _blend,
        (tokens,),
        *(result, more.contiguous(), shares, shares.shape[1]),
        WIDTH=heads * head_dim,
        HEAD_DIM=head_dim,
        TILE=triton.next_power_of_2(heads * head_dim),
        num_warps=8,
    )
    return merged_logs


@triton.jit(do_not_specialize=["start", "stop"], do_not_specialize_on_alignment=["table"])
def _copy_positions(
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    copied: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = KV_HEADS * HEAD_DIM
    position = start + tl.program_id(0)
    block = tl.load(table + position // BLOCK_SIZE, position < stop, 0).to(tl.int64)
    columns = tl.arange(0, TILE)
    places = ((block * KV_HEADS + columns // HEAD_DIM) * BLOCK_SIZE + position % BLOCK_SIZE) * HEAD_DIM
    places += columns % HEAD_DIM
    known = (columns < WIDTH) & (position < stop)
    copied += tl.program_id(0).to(tl.int64) * WIDTH + columns
    tl.store(copied, tl.load(keys + places, known, 0.0), columns < WIDTH)
    tl.store(copied + tl.num_programs(0).to(tl.int64) * WIDTH, tl.load(values + places, known, 0.0), columns < WIDTH)


@triton.jit(do_not_specialize=["size"])
def _blend(
    result: tl.tensor,
    more: tl.tensor,
    shares: tl.tensor,  # of `more`, as [head, padded token]
    size: tl.tensor,
    WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    columns = tl.arange(0, TILE)
    places, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    share = tl.load(shares + columns // HEAD_DIM * size + tl.program_id(0), inside, 0.0)
    before = tl.load(result + places, inside, 0.0).to(tl.float32)
    after = before + share * (tl.load(more + places, inside, 0.0).to(tl.float32) - before)
    tl.debug_barrier()  # a small tile is loaded by several warps, and only one of them stores it in place
    tl.store(result + places, after, inside)
