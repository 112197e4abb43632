"""What the model asks of a back end.

Activations are contiguous, one row a token. Every kernel writes into memory that its caller owns, so a
whole pass can be recorded once and replayed.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from model_engine.kv_cache.gpu import GpuKVCache
from model_engine.kv_cache.spec import PagedKV
from model_engine.quantization.int8 import quantised
from model_engine.runners.batch import Batch
from model_engine.runners.gpu.batch import GpuBatch
from model_engine.sampling.gpu_logits import LogitsState
from model_engine.sampling.rows import SampleRow

Matrix = TypeVar("Matrix")  # a linear layer in the back end's own layout

Pass = Callable[[int], None]  # runs kernels over this many leading rows of fixed buffers


@dataclass(frozen=True)
class Routing:
    router_logits: Tensor  # [rows, experts]: the router's logits, which may be overwritten
    top_k: int
    renormalised: bool

    def select_experts(self) -> tuple[Tensor, Tensor]:
        """Each row's shares and experts, both [rows, chosen]."""
        shares, picks = self.router_logits.float().softmax(-1).topk(self.top_k)
        return shares / shares.sum(-1, keepdim=True) if self.renormalised else shares, picks


def stacked(weights: Iterable[Tensor], count: int, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """As `torch.stack`, with only one of them in memory beside the result."""
    for index, weight in enumerate(weights):
        if not index:
            stack = torch.empty(count, *weight.shape, device=device, dtype=dtype or weight.dtype)
        stack[index] = weight
    return stack


def stacked_as_int8(weights: Iterable[Tensor], count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The stack, and its rows' scales."""
    scales = []

    def integers(weight: Tensor) -> Tensor:
        own, own_scales = quantised(weight.to(device))
        scales.append(own_scales)
        return own

    return stacked(map(integers, weights), count, device), torch.stack(scales)


class Kernels(Protocol[Matrix]):
    name: str
    device: torch.device
    dtype: torch.dtype  # of activations. Norm weights and the RoPE table are float32.

    def pack(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        gelu: bool = False,
        exact: bool = False,
    ) -> Matrix:
        """Copy `weight` [out, in]. A `gated` one is the gate's rows, then the up projection's.

        A back end that was made for int8 quantises it, and one may round its input, unless it must be `exact`.
        """

    def pack_stack(self, weights: Iterable[Tensor], count: int, *, gated: bool = False, gelu: bool = False) -> Matrix:
        """The same, for a matrix of each expert."""

    def embed(self, ids: Tensor, table: Matrix, out: Tensor, scale: float = 1.0) -> None:
        """out = scale * table[ids]"""

    def add(self, x: Tensor, out: Tensor) -> None:
        """out += x"""

    def norm_heads(self, qkv: Tensor, weights: Tensor, eps: float) -> None:
        """Normalise each row's leading heads in place. `weights` is [those heads, head_dim]."""

    def fused_moe(self, x: Tensor, routing: Routing, gate_up: Matrix, down: Matrix) -> None:
        """Replace each row with the sum of its experts' results, each times its share."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor, picks: Tensor | None = None) -> None:
        """Normalise each row of `x`, or of `x[picks]`."""

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, *, add: bool = False) -> None:
        """out = x Wᵀ + b, or out += that. For a gated matrix, the result is silu(gate) * up, or with tanh GELU."""

    def add_and_norm(
        self, x: Tensor, matrix: Matrix, residual: Tensor, weight: Tensor, eps: float, out: Tensor
    ) -> None:
        """residual += x Wᵀ + b, and out = its norm."""

    def rope_and_store(self, qkv: Tensor, rope: Tensor, batch: Batch, cache: PagedKV, layer: int) -> None:
        """Rotate the queries in place, and write the rotated keys and the values to the cache.

        `qkv` is [rows, (heads + 2 * kv_heads) * head_dim]; `rope` is [positions, head_dim], cosines then sines.
        """

    def attend(
        self, qkv: Tensor, batch: Batch, cache: PagedKV, layer: int, out: Tensor, window: int | None = None
    ) -> None:
        """Causal attention of each row's queries over its request's cached positions, its own included.

        With a `window`, a row sees only that many positions, its own the last.
        """

    def host_callback(self, run: Pass, rows: int) -> None:
        """Call Python between two kernels, also in each replay of a captured pass, with that replay's rows."""

    def capture(self, run: Pass, max_rows: int) -> Pass:
        """A pass with the effect of `run`, for up to `max_rows` rows. It may have less overhead."""


class CpuRunnerKernels(Kernels[Matrix], Protocol[Matrix]):
    """What a runner on the CPU needs besides."""

    def sample_tokens(self, logits: Tensor, draws: Sequence[SampleRow]) -> list[int]:
        """A token for each row, by the rules of sampling/sampler.py; -1 where the logits are not numbers."""

    def deferred(self) -> AbstractContextManager[None]:
        """Within it, captured passes may be put off until any other call, or until its end."""

    def flush(self) -> None:
        """Run what has been put off."""


class GpuRunnerKernels(Kernels[Matrix], Protocol[Matrix]):
    """What a device's runner needs besides. Here `qkv` and `logits` may have padding rows, past the batch's own."""

    arithmetic: str  # for the fingerprint: DEFAULT_ARITHMETIC, or all that the bits of a result depend on
    parallel_programs: int  # of attention for decodes, that the device runs at once

    def reason(self) -> str:
        """Why these kernels run. It is known once a step has."""

    def sample(self, logits: Tensor, batch: GpuBatch, state: LogitsState, picks: Tensor, *, masked: bool) -> None:
        """Fill a row of `picks` for the batch's draws that have a grammar's mask, or else for those that have none.

        A draw with a row of `state` is made from adjusted logits, but its logprobs are the model's own.
        See model_engine/sampling/gpu_records.py.
        """

    def gather(self, cache: GpuKVCache, block_ids: Tensor, staging: Tensor) -> None:
        """Copy whole blocks into `staging`, which is flat bytes."""

    def scatter(self, cache: GpuKVCache, block_ids: Tensor, staging: Tensor) -> None: ...
