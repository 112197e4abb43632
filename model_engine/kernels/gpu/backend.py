"""The `triton` back end: cuBLAS for the matrix products, and Triton for all between them.

Weights, activations and KV have one type, but for those that are int8.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from model_engine.batch import Batch
from model_engine.device.batch import DeviceBatch
from model_engine.device.cache import DeviceCache
from model_engine.int8 import quantised
from model_engine.kernels.gpu import blocks, experts, int8, rows, sampling
from model_engine.kernels.gpu.attention import Gpu, PromptAttention, TritonAttention
from model_engine.kernels.gpu.flash import FlashAttention
from model_engine.kernels.interface import Pass, Routing, stacked, stacked_as_int8
from model_engine.kv_cache import PagedKV


@dataclass(frozen=True)
class Dense:
    weight: Tensor
    bias: Tensor | None
    gated: bool
    gelu: bool
    scales: Tensor | None = None  # of an int8 weight's rows

    def product(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if self.scales is not None:
            return int8.product(x, self.weight, self.scales, self.bias, out)
        if self.bias is None:
            return torch.mm(x, self.weight.T, out=out)
        return torch.addmm(self.bias, x, self.weight.T, out=out)


class TritonKernels:
    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        gpu: Gpu,
        flash: FlashAttention | None = None,
        *,
        int8: bool = False,
    ) -> None:
        self.name = f"triton + flash-attn {flash.version}" if flash else "triton"
        self.device, self.dtype, self._int8 = device, dtype, int8
        self._attention = TritonAttention(gpu)
        self._prompt_attention: PromptAttention = flash or self._attention

    def pack(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        gelu: bool = False,
        exact: bool = False,
    ) -> Dense:
        placed = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        if exact or not self._int8:
            return Dense(weight.to(self.device, self.dtype, copy=True), placed, gated, gelu)
        integers, scales = quantised(weight.to(self.device))
        return Dense(integers, placed, gated, gelu, scales)

    def pack_stack(self, weights: Iterable[Tensor], count: int, *, gated: bool = False, gelu: bool = False) -> Dense:
        if not self._int8:
            return Dense(stacked(weights, count, self.device, self.dtype), None, gated, gelu)
        stack, scales = stacked_as_int8(weights, count, self.device)
        return Dense(stack, None, gated, gelu, scales)

    def embed(self, ids: Tensor, table: Dense, out: Tensor, scale: float = 1.0) -> None:
        if table.scales is None:
            torch.index_select(table.weight, 0, ids, out=out)
        else:
            torch.mul(table.weight.index_select(0, ids), table.scales.index_select(0, ids)[:, None], out=out)
        if scale != 1:
            out *= scale

    def add(self, x: Tensor, out: Tensor) -> None:
        out += x

    def norm_heads(self, qkv: Tensor, weights: Tensor, eps: float) -> None:
        rows.norm_heads(qkv, weights, eps)

    def mix_experts(self, x: Tensor, routing: Routing, gate_up: Dense, down: Dense) -> None:
        shares, picks = routing.decide()
        order = experts.sort_picks(picks, len(down.weight))
        gated = x.new_empty(picks.numel(), down.weight.shape[2])
        rows.gate_and_multiply(experts.product(x, gate_up.weight, *order, gate_up.scales), gated, gate_up.gelu)
        results = experts.product(gated, down.weight, *order, down.scales).view(*picks.shape, -1)
        torch.bmm(shares.to(x.dtype)[:, None], results, out=x[:, None])

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor, picks: Tensor | None = None) -> None:
        rows.add_rms_norm(x, None, weight, eps, out, picks)

    def linear(self, x: Tensor, matrix: Dense, out: Tensor, *, add: bool = False) -> None:
        assert not (add and matrix.gated)
        if matrix.gated:
            rows.gate_and_multiply(matrix.product(x), out, matrix.gelu)
        elif add:
            out += matrix.product(x)
        else:
            matrix.product(x, out)

    def add_and_norm(self, x: Tensor, matrix: Dense, residual: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        rows.add_rms_norm(residual, matrix.product(x), weight, eps, out)

    def rope_and_store(self, qkv: Tensor, rope: Tensor, batch: Batch, cache: PagedKV, layer: int) -> None:
        assert isinstance(batch, DeviceBatch) and isinstance(cache, DeviceCache)
        rows.rope_and_store(qkv, rope, batch, cache, layer)

    def attend(
        self, qkv: Tensor, batch: Batch, cache: PagedKV, layer: int, out: Tensor, window: int | None = None
    ) -> None:
        assert isinstance(batch, DeviceBatch) and isinstance(cache, DeviceCache)
        if batch.extent.decodes:
            self._attention.decodes(qkv, batch, cache, layer, out, window)
        if batch.extent.prompts:  # flash-attn's launch depends on each prompt's length, so it cannot be in a graph
            attention: PromptAttention = self._attention if batch.extent.padded else self._prompt_attention
            attention.prompts(qkv, batch, cache, layer, out, window)

    def sample(self, logits: Tensor, batch: DeviceBatch, picks: Tensor, steered: Tensor | None = None) -> None:
        sampling.sample(logits, batch, picks, steered)

    def gather(self, cache: DeviceCache, block_ids: Tensor, staging: Tensor) -> None:
        blocks.copy_blocks(cache, block_ids, staging, to_pool=False)

    def scatter(self, cache: DeviceCache, block_ids: Tensor, staging: Tensor) -> None:
        blocks.copy_blocks(cache, block_ids, staging, to_pool=True)

    def between(self, run: Pass, rows: int) -> None:
        run(rows)

    def capture(self, run: Pass, max_rows: int) -> Pass:
        return run  # the runner's graphs hold a whole step, sampling included
