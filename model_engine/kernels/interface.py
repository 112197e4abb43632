"""What the model asks of a back end.

Activations are float32 and contiguous, one row a token. Every kernel writes into memory that its caller owns, so a
whole pass can be recorded once and replayed.
"""

from collections.abc import Callable
from typing import Protocol, TypeVar

from torch import Tensor

from model_engine.batch import Batch
from model_engine.kv_cache import KVCache

Matrix = TypeVar("Matrix")  # a linear layer in the back end's own layout

Pass = Callable[[int], None]  # runs kernels over this many leading rows of fixed buffers


class Kernels(Protocol[Matrix]):
    name: str

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        """Copy `weight` [out, in], keeping its dtype. A `gated` one is the gate's rows, then the up projection's."""

    def embed(self, ids: Tensor, table: Matrix, out: Tensor) -> None:
        """out = table[ids]"""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor, picks: Tensor | None = None) -> None:
        """Normalise each row of `x`, or of `x[picks]`."""

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, *, add: bool = False) -> None:
        """out = x Wᵀ + b, or out += that. For a gated matrix, the result is silu(gate) * up."""

    def rope_and_store(self, qkv: Tensor, rope: Tensor, batch: Batch, cache: KVCache, layer: int) -> None:
        """Rotate the queries in place, and write the rotated keys and the values to the cache.

        `qkv` is [rows, (heads + 2 * kv_heads) * head_dim]; `rope` is [positions, head_dim], cosines then sines.
        """

    def attend(self, qkv: Tensor, batch: Batch, cache: KVCache, layer: int, out: Tensor) -> None:
        """Causal attention of each row's queries over its request's cached positions, its own included."""

    def capture(self, run: Pass, max_rows: int) -> Pass:
        """A pass with the effect of `run`, for up to `max_rows` rows. It may have less overhead."""
