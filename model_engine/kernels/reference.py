"""The kernels in plain PyTorch: slow and obvious, the oracle for every other back end."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from model_engine.kernels.interface import Pass, Routing, stacked, stacked_as_int8
from model_engine.kv_cache.gpu import GpuKVCache
from model_engine.kv_cache.spec import PagedKV
from model_engine.quantization.int8 import KV_SCALE, quantised
from model_engine.runners.batch import Batch
from model_engine.runners.gpu.batch import GpuBatch
from model_engine.sampling import gpu_logits, gpu_records
from model_engine.sampling.gpu_logits import LogitsState
from model_engine.sampling.rows import SampleRow
from model_engine.sampling.sampler import apply_logits_update, choose, sample_at
from serving_core.fingerprint import DEFAULT_ARITHMETIC
from serving_core.logits.processors import LogitsUpdate
from serving_core.sampling import SamplingParams

_MOST_SCORES = 1 << 24  # at once. A long prompt's would take gigabytes that the KV pool has been given.


@dataclass(frozen=True)
class PlainMatrix:
    weight: Tensor
    bias: Tensor | None
    gated: bool
    gelu: bool
    scales: Tensor | None = None  # of an int8 weight's rows

    def floats(self, rows: Tensor | slice = slice(None)) -> Tensor:
        return self.weight[rows].float() * (1 if self.scales is None else self.scales[rows, None])

    def expert(self, index: Tensor | int) -> "PlainMatrix":
        return replace(self, weight=self.weight[index], scales=None if self.scales is None else self.scales[index])


class ReferenceKernels:
    name, dtype = "reference", torch.float32
    arithmetic, parallel_programs = DEFAULT_ARITHMETIC, 1

    def __init__(self, device: torch.device | None = None, *, int8: bool = False) -> None:
        self.device, self._int8 = device or torch.device("cpu"), int8

    def reason(self) -> str:
        return "as asked"

    def pack(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        gelu: bool = False,
        exact: bool = False,
    ) -> PlainMatrix:
        placed = None if bias is None else bias.to(self.device, torch.float32, copy=True)
        own, scales = (
            quantised(weight.to(self.device)) if self._int8 and not exact else (weight.to(self.device, copy=True), None)
        )
        return PlainMatrix(own, placed, gated, gelu, scales)

    def pack_stack(
        self, weights: Iterable[Tensor], count: int, *, gated: bool = False, gelu: bool = False
    ) -> PlainMatrix:
        if not self._int8:
            return PlainMatrix(stacked(weights, count, self.device), None, gated, gelu)
        stack, scales = stacked_as_int8(weights, count, self.device)
        return PlainMatrix(stack, None, gated, gelu, scales)

    def embed(self, ids: Tensor, table: PlainMatrix, out: Tensor, scale: float = 1.0) -> None:
        out[:] = scale * table.floats(ids)

    def add(self, x: Tensor, out: Tensor) -> None:
        out += x

    def norm_heads(self, qkv: Tensor, weights: Tensor, eps: float) -> None:
        heads = qkv[:, : weights.numel()].unflatten(1, weights.shape)
        self.rms_norm(heads, weights, eps, heads)

    def fused_moe(self, x: Tensor, routing: Routing, gate_up: PlainMatrix, down: PlainMatrix) -> None:
        (shares, picks), total = routing.select_experts(), torch.zeros_like(x)
        for expert in picks.unique():
            rows, ranks = (picks == expert).nonzero(as_tuple=True)
            gated, result = x.new_empty(len(rows), down.weight.shape[2]), x[rows]
            self.linear(result, gate_up.expert(expert), gated)
            self.linear(gated, down.expert(expert), result)
            total[rows] += shares[rows, ranks, None] * result
        x[:] = total

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor, picks: Tensor | None = None) -> None:
        x = x if picks is None else x[picks]
        out[:] = weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps))

    def linear(self, x: Tensor, matrix: PlainMatrix, out: Tensor, *, add: bool = False) -> None:
        y = functional.linear(x, matrix.floats(), matrix.bias)
        if matrix.gated:
            gate, up = y.chunk(2, dim=-1)
            y = (functional.gelu(gate, approximate="tanh") if matrix.gelu else functional.silu(gate)) * up
        out[:] = out + y if add else y

    def add_and_norm(
        self, x: Tensor, matrix: PlainMatrix, residual: Tensor, weight: Tensor, eps: float, out: Tensor
    ) -> None:
        self.linear(x, matrix, residual, add=True)
        self.rms_norm(residual, weight, eps, out)

    def rope_and_store(self, qkv: Tensor, rope: Tensor, batch: Batch, cache: PagedKV, layer: int) -> None:
        shape, rows = cache.shape, batch.tokens
        heads = qkv[:rows].unflatten(1, (-1, shape.head_dim))
        positions = batch.positions[:rows]
        cos, sin = rope[positions, None].chunk(2, dim=-1)
        low, high = heads[:, : -shape.kv_heads].chunk(2, dim=-1)
        heads[:, : -shape.kv_heads] = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

        fresh = heads[:, -2 * shape.kv_heads :]
        blocks = batch.blocks_at(slice(rows), positions // shape.block_size)
        slots = positions % shape.block_size
        if shape.dtype == torch.int8:
            fresh, scales = quantised(fresh, KV_SCALE)
            for stored, own in zip(cache.scales(layer), scales.chunk(2, dim=1), strict=True):
                stored[blocks, :, slots] = own
        else:
            fresh = fresh.clamp(-torch.finfo(shape.dtype).max, torch.finfo(shape.dtype).max).to(shape.dtype)
        cache.keys(layer)[blocks, :, :, slots], cache.values(layer)[blocks, :, slots] = fresh.chunk(2, dim=1)

    def attend(
        self, qkv: Tensor, batch: Batch, cache: PagedKV, layer: int, out: Tensor, window: int | None = None
    ) -> None:
        shape, seq_index = cache.shape, batch.seq_index[: min(batch.tokens, len(qkv))]
        for owner in seq_index.unique():
            rows = (seq_index == owner).nonzero().flatten()
            positions = batch.positions[rows]
            seen = torch.arange(int(positions.max()) + 1, device=self.device)
            blocks, offsets = batch.blocks_at(rows[:1], seen // shape.block_size), seen % shape.block_size
            queries = qkv[rows, : out.shape[1]].view(len(rows), -1, shape.head_dim)
            keys, values = cache.keys(layer)[blocks, :, :, offsets], cache.values(layer)[blocks, :, offsets]
            if shape.dtype == torch.int8:
                key_scales, value_scales = (scales[blocks, :, offsets, None].float() for scales in cache.scales(layer))
                keys, values = keys * key_scales, values * value_scales
            q, k, v = (part.float().transpose(0, 1) for part in (queries, keys, values))  # [heads, tokens, head_dim]
            for some in torch.arange(len(rows), device=self.device).split(max(1, _MOST_SCORES // (len(q) * len(seen)))):
                behind = positions[some, None] - seen
                visible = (behind >= 0) & (behind < (window or len(seen)))
                attended = functional.scaled_dot_product_attention(q[:, some], k, v, visible, enable_gqa=True)
                out[rows[some]] = attended.transpose(0, 1).flatten(1)

    def sample_tokens(self, logits: Tensor, draws: Sequence[SampleRow]) -> list[int]:
        return [choose(row, draw.sampling, draw.uniform) for row, draw in zip(logits.numpy(), draws, strict=True)]

    def sample(self, logits: Tensor, batch: GpuBatch, state: LogitsState, picks: Tensor, *, masked: bool) -> None:
        for row, fields in enumerate(batch.sample_records[: batch.samples].tolist()):
            draw = gpu_records.SampleRecord(*fields)
            if bool(draw.masked) != masked:
                continue
            how = SamplingParams(
                1, draw.temperature, int(draw.top_k), draw.top_p, logprobs=int(draw.alternatives), min_p=draw.min_p
            )
            own = logits[row].float().cpu().numpy()
            adjusted = None if draw.state_row < 0 else apply_logits_update(own, _adjustment(draw, row, batch, state))
            token = sample_at(own, how, draw.uniform, adjusted, None if draw.given < 0 else int(draw.given))
            picks[row] = torch.tensor(gpu_records.result_record(token))

    def gather(self, cache: GpuKVCache, block_ids: Tensor, staging: Tensor) -> None:
        staging.view(cache.shape.dtype)[:] = cache.data[:, :, block_ids].movedim(2, 0).flatten()

    def scatter(self, cache: GpuKVCache, block_ids: Tensor, staging: Tensor) -> None:
        by_block = cache.data.movedim(2, 0)
        by_block[block_ids] = staging.view(cache.shape.dtype).view(-1, *by_block.shape[1:])

    def host_callback(self, run: Pass, rows: int) -> None:
        run(rows)

    def deferred(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def flush(self) -> None:
        """It puts nothing off."""

    def capture(self, run: Pass, max_rows: int) -> Pass:
        return run


def _adjustment(draw: gpu_records.SampleRecord, row: int, batch: GpuBatch, state: LogitsState) -> LogitsUpdate:
    """What the device's state stands for, as the host's sampler takes it."""
    token_counts = state.token_counts[int(draw.state_row)].cpu().numpy()
    end = int(batch.sample_rows[row]) + 1
    uncounted = batch.token_ids[end - int(draw.uncounted) : end].cpu().numpy()
    counts = token_counts // gpu_logits.IN_ANSWER + np.bincount(uncounted, minlength=len(token_counts))
    repeated = np.flatnonzero((counts > 0) | (token_counts & gpu_logits.IN_PROMPT > 0))
    penalties = draw.presence_penalty * (counts > 0) + draw.frequency_penalty * counts
    shifts = state.biases[int(draw.state_row)].cpu().numpy() - penalties.astype(np.float32)
    if draw.bars_stops:
        shifts[token_counts & gpu_logits.IS_STOP > 0] = -np.inf
    allowed = state.masks[row].cpu().numpy() if draw.masked else None
    return LogitsUpdate(repeated, draw.repetition_penalty, np.arange(len(shifts)), shifts, allowed)
