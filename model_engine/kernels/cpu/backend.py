"""The `cpu` back end: packs weights, and turns kernel calls into ops for the team."""

from array import array
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from model_engine.kernels.cpu import attention, dense, emit, op, sampling
from model_engine.kernels.cpu.host import QUICK_PAIRS, SHAPE
from model_engine.kernels.cpu.op_graph import OpGraph
from model_engine.kernels.cpu.thread_pool import ThreadPool
from model_engine.kernels.cpu.vectors import WIDTH
from model_engine.kernels.interface import Pass, Routing
from model_engine.kv_cache.cpu import CpuKVCache
from model_engine.kv_cache.host_memory import Arena
from model_engine.kv_cache.spec import PagedKV
from model_engine.quantization.int8 import quantised
from model_engine.runners.batch import Batch
from model_engine.sampling.rows import SampleRow
from model_engine.sampling.sampler import GREEDY_BELOW

_STORED_AS = {
    torch.float32: emit.FLOAT32,
    torch.float16: emit.FLOAT16,
    torch.bfloat16: emit.BFLOAT16,
    torch.int8: emit.INT8,
}


@dataclass(frozen=True)
class Packed:
    panels: Tensor  # [panel, depth, column], in the checkpoint's dtype or int8, in whole strips; expert by expert
    bias: Tensor | None  # float32, in the strips' order of columns
    width: int
    gated: bool
    gelu: bool = False
    scales: Tensor | None = None  # of int8 panels, ordered as `bias`; expert by expert
    rounds: bool = False  # its input, to bfloat16
    in_pairs: bool = False


class CpuKernels:
    name = f"cpu ({SHAPE.name})"
    device, dtype = torch.device("cpu"), torch.float32

    def __init__(self, threads: int, *, int8: bool = False, rounds: bool = False) -> None:
        """With `rounds`, a bfloat16 matrix takes its input in bfloat16 too. The sums are float32 either way."""
        self._rounds, self._rounded = rounds, torch.empty(0)
        self._programs, self._arena, self._int8 = OpGraph(ThreadPool(threads)), Arena(), int8
        self._issue = self._programs.issue
        self._drawing: _Drawing | None = None
        self._expert_scratch: tuple[object, list[Tensor]] = None, []

    def pack(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        gelu: bool = False,
        exact: bool = False,
    ) -> Packed:
        if bias is not None:
            bias = _in_strips(bias[:, None], gated).to(torch.float32, copy=True)
        return replace(self._pack([weight], 1, gated, exact), bias=bias, gelu=gelu)

    def pack_stack(self, weights: Iterable[Tensor], count: int, *, gated: bool = False, gelu: bool = False) -> Packed:
        return replace(self._pack(weights, count, gated, False), gelu=gelu)

    def _pack(self, weights: Iterable[Tensor], count: int, gated: bool, exact: bool) -> Packed:
        scales, int8 = [], self._int8 and not exact
        for index, weight in enumerate(weights):
            if int8:
                weight, own = quantised(weight)
                scales.append(_in_strips(own[:, None], gated))
            rounds = self._rounds and not exact and weight.dtype == torch.bfloat16
            in_pairs = rounds and QUICK_PAIRS and weight.shape[1] % 2 == 0
            source = _in_panels(_in_strips(weight, gated), in_pairs)
            if not index:
                panels = self._arena.take(count * source.numel(), weight.dtype).view(count, *source.shape)
            panels[index] = source
        joined = torch.cat(scales) if int8 else None
        panels = panels.view(-1, weight.shape[1], SHAPE.panel)
        return Packed(panels, None, len(weight) >> gated, gated, scales=joined, rounds=rounds, in_pairs=in_pairs)

    def embed(self, ids: Tensor, table: Packed, out: Tensor, scale: float = 1.0) -> None:
        assert ids.dtype == torch.int32 and out.shape == (len(ids), table.panels.shape[1])
        fields = _matrix(table) | {"x": ids, "scale": scale}
        self._issue(op.EMBED, len(out), dense.scratch_bytes(out.shape[1]), fields | _output(out))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor, picks: Tensor | None = None) -> None:
        assert weight.dtype == torch.float32 and x.shape[1] == out.shape[1] == len(weight)
        self._issue(op.RMS_NORM, len(out), 0, _input(x) | _output(out) | {"weight": weight, "picks": picks, "eps": eps})

    def linear(self, x: Tensor, matrix: Packed, out: Tensor, *, add: bool = False) -> None:
        assert x.shape[1] == matrix.panels.shape[1] and out.shape == (len(x), matrix.width)
        self._multiply(len(x), x, matrix, out, {"add": add})

    def _multiply(self, rows: int, x: Tensor, matrix: Packed, out: Tensor, fields: dict[str, Any]) -> None:
        fields = fields | _matrix(matrix) | _input(x)
        if matrix.rounds:
            if len(self._rounded) < x.numel() + WIDTH:
                self._rounded = torch.empty(x.numel() + WIDTH)
            self._issue(op.ROUND, rows, 0, fields | {"out": self._rounded})
            fields["x"] = self._rounded
        if matrix.in_pairs:  # each of which counts as one number
            fields |= {"depth": x.shape[1] // 2, "item_bytes": 4}
        self._issue(op.LINEAR, rows, dense.scratch_bytes(0), fields | _output(out))

    def add(self, x: Tensor, out: Tensor) -> None:
        assert x.shape == out.shape
        self._issue(op.ADD, len(x), 0, _input(x) | _output(out))

    def norm_heads(self, qkv: Tensor, weights: Tensor, eps: float) -> None:
        assert weights.dtype == torch.float32 and weights.is_contiguous()
        fields = {"weight": weights, "width": weights.numel(), "head_dim": weights.shape[1], "eps": eps}
        self._issue(op.NORM_HEADS, len(qkv), 0, _input(qkv) | fields)

    def fused_moe(self, x: Tensor, routing: Routing, gate_up: Packed, down: Packed) -> None:
        (rows, count), picked = routing.router_logits.shape, len(x) * routing.top_k
        sizes = picked, count, x.shape[1], gate_up.width
        if self._expert_scratch[0] != sizes:  # all layers share it
            floats = [torch.empty(picked, width) for width in (1, x.shape[1], gate_up.width)]
            self._expert_scratch = sizes, [*floats, *(torch.empty(size, dtype=torch.int32) for size in (picked, count))]
        shares, by_expert, gated, picks, ends = self._expert_scratch[1]
        common = {"experts": count, "chosen": routing.top_k, "picks": picks, "ends": ends, "weight": shares}
        self._issue(op.CHOOSE, rows, 0, common | _input(routing.router_logits) | {"renormalised": routing.renormalised})
        self._issue(op.SORT, rows, 0, common)
        self._issue(op.SPREAD, rows, 0, common | _input(x) | _output(by_expert))
        self._multiply(rows, by_expert, gate_up, gated, common)
        self._multiply(rows, gated, down, by_expert, common)
        self._issue(op.COMBINE, rows, 0, common | _input(by_expert) | _output(x))

    def add_and_norm(
        self, x: Tensor, matrix: Packed, residual: Tensor, weight: Tensor, eps: float, out: Tensor
    ) -> None:
        self.linear(x, matrix, residual, add=True)
        self.rms_norm(residual, weight, eps, out)

    def rope_and_store(self, qkv: Tensor, rope: Tensor, batch: Batch, cache: PagedKV, layer: int) -> None:
        fields = _paged(qkv, batch, cache, layer) | {"weight": rope}
        self._issue(op.ROPE_AND_STORE, len(qkv), dense.scratch_bytes(cache.shape.head_dim), fields)

    def attend(
        self, qkv: Tensor, batch: Batch, cache: PagedKV, layer: int, out: Tensor, window: int | None = None
    ) -> None:
        fields = _paged(qkv, batch, cache, layer) | _output(out) | {"window": window or 0}
        positions = fields["table_width"] * fields["block_size"]
        self._issue(
            op.ATTEND, len(qkv), attention.scratch_bytes(fields["group"], fields["head_dim"], positions), fields
        )

    def sample_tokens(self, logits: Tensor, draws: Sequence[SampleRow]) -> list[int]:
        if self._drawing is None or not self._drawing.fits(logits):
            self._drawing = _Drawing(self._programs, logits)
        return self._drawing.draw(draws)

    def host_callback(self, run: Pass, rows: int) -> None:
        self._programs.host_callback(run, rows)

    def capture(self, run: Pass, max_rows: int) -> Pass:
        return self._programs.capture(run, max_rows)

    def deferred(self) -> AbstractContextManager[None]:
        return self._programs.deferred()

    def flush(self) -> None:
        self._programs.flush()


class _Drawing:
    """A captured draw from one buffer of logits."""

    def __init__(self, programs: OpGraph, logits: Tensor) -> None:
        settings = torch.empty(len(logits) * sampling.SETTINGS, dtype=torch.float64)
        picks = torch.empty(len(logits), dtype=torch.int32)
        fields, scratch_bytes = (
            _input(logits) | {"weight": settings, "picks": picks},
            sampling.scratch_bytes(logits.shape[1]),
        )
        self._run = programs.capture(lambda rows: programs.issue(op.DRAW, rows, scratch_bytes, fields), len(logits))
        self._programs, self._settings, self._picks = programs, settings.numpy().data, picks.numpy().data
        self._source = logits.data_ptr(), logits.shape[1]

    def fits(self, logits: Tensor) -> bool:
        return (logits.data_ptr(), logits.shape[1]) == self._source and len(logits) <= len(self._picks)

    def draw(self, draws: Sequence[SampleRow]) -> list[int]:
        settings: list[float] = []
        for draw in draws:
            how = draw.sampling
            temperature = how.temperature if how.temperature >= GREEDY_BELOW else 0
            settings += temperature, how.top_k, how.top_p, how.min_p, draw.uniform
        self._settings[: len(settings)] = array("d", settings)
        self._run(len(draws))
        self._programs.flush()
        picks: list[int] = self._picks[: len(draws)].tolist()
        return picks


def _in_strips(weight: Tensor, gated: bool) -> Tensor:
    """Pad the output columns to whole strips. In a gated matrix, put each gate column in its partner's strip."""
    parts = weight.reshape(1 + gated, -1, weight.shape[1])
    columns = SHAPE.strip // len(parts)
    if missing := -parts.shape[1] % columns:
        parts = torch.nn.functional.pad(parts, (0, 0, 0, missing))
    return parts.unflatten(1, (-1, columns)).transpose(0, 1).flatten(0, 2).contiguous()


def _in_panels(weight: Tensor, in_pairs: bool) -> Tensor:
    """In the order that the tile reads: panel by panel, and in each along the depth."""
    depth = weight.shape[1]
    if in_pairs:
        return weight.view(-1, SHAPE.panel, depth // 2, 2).transpose(1, 2).flip(3)
    halves = weight.view(-1, 2, SHAPE.lanes, depth)
    return halves.permute(0, 3, 2, 1) if weight.dtype == torch.bfloat16 else halves.permute(0, 3, 1, 2)


def _matrix(matrix: Packed) -> dict[str, Any]:
    fields = {"weight": matrix.panels, "bias": matrix.bias, "gated": matrix.gated, "gelu": matrix.gelu}
    stored = _storage(matrix.panels.dtype) | ({"stored_as": emit.PAIRS} if matrix.in_pairs else {})
    return fields | stored | {"scales": matrix.scales}


def _input(x: Tensor) -> dict[str, Any]:
    assert x.dtype == torch.float32 and x.is_contiguous()
    return {"x": x, "depth": x.shape[1]}


def _output(out: Tensor) -> dict[str, Any]:
    assert out.dtype == torch.float32 and out.is_contiguous()
    return {"out": out, "width": out.shape[1]}


def _storage(dtype: torch.dtype) -> dict[str, Any]:
    return {"stored_as": _STORED_AS[dtype], "item_bytes": dtype.itemsize}


def _paged(qkv: Tensor, batch: Batch, cache: PagedKV, layer: int) -> dict[str, Any]:
    assert isinstance(cache, CpuKVCache)
    shape = cache.shape
    return {
        **_input(qkv),
        **_storage(shape.dtype),
        "keys": cache.keys(layer),
        "values": cache.values(layer),
        "block_bytes": shape.size_bytes,
        "head_bytes": shape.head_bytes,
        "block_size": shape.block_size,
        "kv_heads": shape.kv_heads,
        "group": qkv.shape[1] // (shape.head_dim * shape.kv_heads) - 2,
        "head_dim": shape.head_dim,
        "positions": batch.positions,
        "seq_index": batch.seq_index,
        "block_tables": batch.block_tables,
        "table_width": batch.block_tables.shape[1],
    }
