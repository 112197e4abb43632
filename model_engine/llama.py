"""The Llama architecture, written once over the kernel interface."""

import functools
from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from model_engine.batch import Batch
from model_engine.checkpoint import WeightSource
from model_engine.kernels.interface import Kernels, Matrix
from model_engine.kv_cache import PagedKV
from serving_core.errors import SetupError

_FIXED_ROPES = ("default", "linear", "llama3", "yarn")  # others change with a request's length, and so cannot be cached


@dataclass(frozen=True)
class Architecture:
    """All of a config that the arithmetic depends on. It is part of the fingerprint."""

    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    max_positions: int
    norm_eps: float
    attention_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    rope: tuple[tuple[str, Any], ...]

    @property
    def layer_weights(self) -> int:
        """In one layer's matrices."""
        return self.hidden * (2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.intermediate)

    @property
    def weights(self) -> int:
        return self.layers * self.layer_weights + (1 if self.tied_embeddings else 2) * self.vocab_size * self.hidden

    @classmethod
    def of(cls, config: Any) -> "Architecture":
        if config.model_type != "llama":
            raise SetupError(f"This model's type is {config.model_type!r}. Baton runs models of type 'llama'.")
        if getattr(config, "quantization_config", None):
            raise SetupError("This model is quantised. Use its float32, float16 or bfloat16 checkpoint.")
        if config.hidden_act != "silu":
            raise SetupError(f"This model's hidden_act is {config.hidden_act!r}. Baton has 'silu'.")
        if (rope := config.rope_parameters["rope_type"]) not in _FIXED_ROPES:
            raise SetupError(f"This model's rope_type is {rope!r}. Baton has {', '.join(_FIXED_ROPES)}.")
        if config.num_attention_heads % config.num_key_value_heads:
            raise SetupError("This model's num_attention_heads is not a multiple of its num_key_value_heads.")
        return cls(
            layers=config.num_hidden_layers,
            hidden=config.hidden_size,
            intermediate=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            vocab_size=config.vocab_size,
            max_positions=config.max_position_embeddings,
            norm_eps=config.rms_norm_eps,
            attention_bias=config.attention_bias,
            mlp_bias=config.mlp_bias,
            tied_embeddings=config.tie_word_embeddings,
            rope=tuple(sorted(config.rope_parameters.items())),
        )


def rope_table(config: Any, positions: int) -> Tensor:
    """[positions, head_dim]: cosines, then sines. The angles are rounded to float32, as in training."""
    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
        frequencies, scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    table = torch.empty(positions, config.head_dim)
    for rows, indices in zip(table.split(4096), torch.arange(positions).split(4096), strict=True):
        angles = (indices[:, None].float() * frequencies).double()
        rows[:] = torch.cat([angles.cos(), angles.sin()], dim=1) * scale
    return table


@dataclass(frozen=True)
class Layer(Generic[Matrix]):
    attention_norm: Tensor
    qkv: Matrix
    output: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix


class Llama(Generic[Matrix]):
    def __init__(
        self,
        arch: Architecture,
        weights: WeightSource,
        rope: Tensor,
        kernels: Kernels[Matrix],
        batch: Batch,
        cache: PagedKV,
    ) -> None:
        self._arch, self._kernels, self._batch, self._cache = arch, kernels, batch, cache
        self._rope = rope.to(kernels.device)
        # The largest first: a tensor is in memory twice while it is packed.
        self._embedding = self._head = kernels.pack(
            weights.get("model.embed_tokens.weight", arch.vocab_size, arch.hidden)
        )
        if not arch.tied_embeddings:
            self._head = kernels.pack(weights.get("lm_head.weight", arch.vocab_size, arch.hidden))
        self._layers = [self._load_layer(weights, f"model.layers.{index}") for index in range(arch.layers)]
        self._norm = self._load_norm(weights, "model.norm")

        tokens, samples = len(batch.token_ids), len(batch.sample_rows)
        buffer = functools.partial(torch.empty, dtype=kernels.dtype, device=kernels.device)
        self._x, self._normed = buffer(tokens, arch.hidden), buffer(tokens, arch.hidden)
        self._qkv = buffer(tokens, (arch.heads + 2 * arch.kv_heads) * arch.head_dim)
        self._attended = buffer(tokens, arch.heads * arch.head_dim)
        self._gated = buffer(tokens, arch.intermediate)
        self._logits = buffer(samples, arch.vocab_size)
        self._run_layers = kernels.capture(self._pass_layers, tokens)
        self._run_head = kernels.capture(self._pass_head, samples)

    def forward(self, rows: int) -> None:
        """Compute the batch into the cache."""
        self._run_layers(rows)

    def logits(self, samples: int) -> Tensor:
        """[samples, vocab], for the batch's `sample_rows`. They last until the next call."""
        self._run_head(samples)
        return self.last_logits(samples)

    def last_logits(self, samples: int) -> Tensor:
        return self._logits[:samples]

    def _pass_layers(self, rows: int) -> None:
        kernels, batch, cache, eps = self._kernels, self._batch, self._cache, self._arch.norm_eps
        x, normed, qkv = self._x[:rows], self._normed[:rows], self._qkv[:rows]
        attended, gated = self._attended[:rows], self._gated[:rows]
        kernels.embed(batch.token_ids[:rows], self._embedding, x)
        kernels.rms_norm(x, self._layers[0].attention_norm, eps, normed)
        for index, layer in enumerate(self._layers):
            kernels.linear(normed, layer.qkv, qkv)
            kernels.rope_and_store(qkv, self._rope, batch, cache, index)
            kernels.attend(qkv, batch, cache, index, attended)
            kernels.add_and_norm(attended, layer.output, x, layer.mlp_norm, eps, normed)
            kernels.linear(normed, layer.gate_up, gated)
            if index + 1 < len(self._layers):
                kernels.add_and_norm(gated, layer.down, x, self._layers[index + 1].attention_norm, eps, normed)
            else:  # the head normalises only the rows that are sampled
                kernels.linear(gated, layer.down, x, add=True)

    def _pass_head(self, rows: int) -> None:
        normed = self._normed[:rows]
        self._kernels.rms_norm(self._x, self._norm, self._arch.norm_eps, normed, self._batch.sample_rows[:rows])
        self._kernels.linear(normed, self._head, self._logits[:rows])

    def _load_norm(self, weights: WeightSource, name: str) -> Tensor:
        return weights.get(f"{name}.weight", self._arch.hidden).to(self._kernels.device, torch.float32, copy=True)

    def _load_layer(self, weights: WeightSource, prefix: str) -> Layer[Matrix]:
        arch = self._arch
        queries, keys = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim

        def fuse(module: str, depth: int, **widths: int) -> Matrix:
            """Projections of one input become one matrix."""
            names = {f"{prefix}.{module}.{name}_proj": width for name, width in widths.items()}
            weight = torch.cat([weights.get(f"{name}.weight", width, depth) for name, width in names.items()])
            bias = None
            if arch.mlp_bias if module == "mlp" else arch.attention_bias:
                bias = torch.cat([weights.get(f"{name}.bias", width) for name, width in names.items()])
            return self._kernels.pack(weight, bias, gated="gate" in widths)

        return Layer(
            attention_norm=self._load_norm(weights, f"{prefix}.input_layernorm"),
            qkv=fuse("self_attn", arch.hidden, q=queries, k=keys, v=keys),
            output=fuse("self_attn", queries, o=arch.hidden),
            mlp_norm=self._load_norm(weights, f"{prefix}.post_attention_layernorm"),
            gate_up=fuse("mlp", arch.hidden, gate=arch.intermediate, up=arch.intermediate),
            down=fuse("mlp", arch.intermediate, down=arch.hidden),
        )
