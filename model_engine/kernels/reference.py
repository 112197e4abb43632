"""The kernels in plain PyTorch: slow and obvious, the oracle for every other back end."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from model_engine.batch import Batch
from model_engine.device import records
from model_engine.device.batch import DeviceBatch
from model_engine.device.cache import DeviceCache
from model_engine.kernels.interface import Pass, Routing, stacked
from model_engine.kv_cache import PagedKV
from model_engine.sampler import sample_at
from serving_core.request import Sampling

_MOST_SCORES = 1 << 24  # at once. A long prompt's would take gigabytes that the KV pool has been given.


@dataclass(frozen=True)
class Plain:
    weight: Tensor
    bias: Tensor | None
    gated: bool
    gelu: bool


class ReferenceKernels:
    name, dtype = "reference", torch.float32

    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device or torch.device("cpu")

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False, gelu: bool = False) -> Plain:
        placed = None if bias is None else bias.to(self.device, torch.float32, copy=True)
        return Plain(weight.to(self.device, copy=True), placed, gated, gelu)

    def pack_stack(self, weights: Iterable[Tensor], count: int, *, gated: bool = False, gelu: bool = False) -> Plain:
        return Plain(stacked(weights, count, self.device), None, gated, gelu)

    def embed(self, ids: Tensor, table: Plain, out: Tensor, scale: float = 1.0) -> None:
        out[:] = scale * table.weight[ids].float()

    def add(self, x: Tensor, out: Tensor) -> None:
        out += x

    def norm_heads(self, qkv: Tensor, weights: Tensor, eps: float) -> None:
        heads = qkv[:, : weights.numel()].unflatten(1, weights.shape)
        self.rms_norm(heads, weights, eps, heads)

    def mix_experts(self, x: Tensor, routing: Routing, gate_up: Plain, down: Plain) -> None:
        (shares, picks), total = routing.decide(), torch.zeros_like(x)
        for expert in picks.unique():
            rows, ranks = (picks == expert).nonzero(as_tuple=True)
            gated, result = x.new_empty(len(rows), down.weight.shape[2]), x[rows]
            self.linear(result, replace(gate_up, weight=gate_up.weight[expert]), gated)
            self.linear(gated, replace(down, weight=down.weight[expert]), result)
            total[rows] += shares[rows, ranks, None] * result
        x[:] = total

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor, picks: Tensor | None = None) -> None:
        x = x if picks is None else x[picks]
        out[:] = weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps))

    def linear(self, x: Tensor, matrix: Plain, out: Tensor, *, add: bool = False) -> None:
        y = functional.linear(x, matrix.weight.float(), matrix.bias)
        if matrix.gated:
            gate, up = y.chunk(2, dim=-1)
            y = (functional.gelu(gate, approximate="tanh") if matrix.gelu else functional.silu(gate)) * up
        out[:] = out + y if add else y

    def add_and_norm(self, x: Tensor, matrix: Plain, residual: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        self.linear(x, matrix, residual, add=True)
        self.rms_norm(residual, weight, eps, out)

    def rope_and_store(self, qkv: Tensor, rope: Tensor, batch: Batch, cache: PagedKV, layer: int) -> None:
        shape, rows = cache.shape, batch.tokens
        heads = qkv[:rows].unflatten(1, (-1, shape.head_dim))
        positions = batch.positions[:rows]
        cos, sin = rope[positions, None].chunk(2, dim=-1)
        low, high = heads[:, : -shape.kv_heads].chunk(2, dim=-1)
        heads[:, : -shape.kv_heads] = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

        largest = torch.finfo(shape.dtype).max
        keys, values = heads[:, -2 * shape.kv_heads :].clamp(-largest, largest).to(shape.dtype).chunk(2, dim=1)
        blocks = batch.block_tables[batch.owners[:rows], positions // shape.block_size]
        cache.keys(layer)[blocks, :, :, positions % shape.block_size] = keys
        cache.values(layer)[blocks, :, positions % shape.block_size] = values

    def attend(
        self, qkv: Tensor, batch: Batch, cache: PagedKV, layer: int, out: Tensor, window: int | None = None
    ) -> None:
        shape, owners = cache.shape, batch.owners[: batch.tokens]
        for owner in owners.unique():
            rows = (owners == owner).nonzero().flatten()
            positions = batch.positions[rows]
            seen = torch.arange(int(positions.max()) + 1, device=self.device)
            blocks, offsets = batch.block_tables[owner, seen // shape.block_size], seen % shape.block_size
            queries = qkv[rows, : out.shape[1]].view(len(rows), -1, shape.head_dim)
            keys, values = cache.keys(layer)[blocks, :, :, offsets], cache.values(layer)[blocks, :, offsets]
            q, k, v = (part.float().transpose(0, 1) for part in (queries, keys, values))  # [heads, tokens, head_dim]
            for some in torch.arange(len(rows), device=self.device).split(max(1, _MOST_SCORES // (len(q) * len(seen)))):
                behind = positions[some, None] - seen
                visible = (behind >= 0) & (behind < (window or len(seen)))
                attended = functional.scaled_dot_product_attention(q[:, some], k, v, visible, enable_gqa=True)
                out[rows[some]] = attended.transpose(0, 1).flatten(1)

    def sample(self, logits: Tensor, batch: DeviceBatch, picks: Tensor, steered: Tensor | None = None) -> None:
        for row, draw in enumerate(batch.draws[: batch.samples].tolist()):
            temperature, top_k, top_p, min_p, point, given, alternatives = draw
            how = Sampling(1, temperature, int(top_k), top_p, logprobs=int(alternatives), min_p=min_p)
            own, other = logits[row].float().cpu().numpy(), None if steered is None else steered[row].cpu().numpy()
            token = sample_at(own, how, point, other, None if given < 0 else int(given))
            picks[row] = torch.tensor(records.pick_row(token))

    def gather(self, cache: DeviceCache, block_ids: Tensor, staging: Tensor) -> None:
        staging.view(cache.shape.dtype)[:] = cache.data[:, :, block_ids].movedim(2, 0).flatten()

    def scatter(self, cache: DeviceCache, block_ids: Tensor, staging: Tensor) -> None:
        by_block = cache.data.movedim(2, 0)
        by_block[block_ids] = staging.view(cache.shape.dtype).view(-1, *by_block.shape[1:])

    def between(self, run: Pass, rows: int) -> None:
        run(rows)

    def capture(self, run: Pass, max_rows: int) -> Pass:
        return run
