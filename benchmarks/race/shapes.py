"""The models that are raced, as configs for random weights, and the least work that each needs of a card."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from baton.common_quantizations import QUANTIZATIONS, quantization_config
from baton.settings import DEFAULT_MODEL

CONTEXT = 40960
_ITEM_BYTES = 2
_CLASSES = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM", "qwen3_moe": "Qwen3MoeForCausalLM"}


@dataclass(frozen=True)
class Shape:
    """A decoder's sizes. A dense model is one whose layers have a single expert."""

    model_type: str
    layers: int
    hidden: int
    intermediate: int  # of one expert
    heads: int
    kv_heads: int
    vocab: int
    head_dim: int = 128
    experts: int = 1
    experts_per_token: int = 1
    tied_embeddings: bool = False
    quantization: str | None = None  # of the layers' matrices

    @property
    def kv_token_bytes(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_dim * _ITEM_BYTES

    def layer_weights(self, experts: float) -> float:
        """The weights in a layer's matrices, counting so many of its experts."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim * self.hidden
        router = self.experts * self.hidden if self.experts > 1 else 0
        return attention + router + experts * 3 * self.intermediate * self.hidden

    def decode_bytes(self, streams: int, context: float) -> float:
        """What a step must read: the layers, the output matrix and each stream's KV. Experts are taken at random."""
        share_unused = (1 - self.experts_per_token / self.experts) ** streams
        layer_weights = self.layers * self.layer_weights(self.experts * (1 - share_unused))
        layer_bytes = layer_weights * (QUANTIZATIONS[self.quantization] if self.quantization else _ITEM_BYTES)
        return layer_bytes + self.vocab * self.hidden * _ITEM_BYTES + streams * context * self.kv_token_bytes

    def prefill_flops(self, tokens: int) -> float:
        """The layers' products and causal attention."""
        products = 2 * tokens * self.layer_weights(self.experts_per_token)
        attention = 2 * tokens**2 * self.heads * self.head_dim
        return self.layers * (products + attention)

    def config(self) -> dict[str, Any]:
        config = {
            "architectures": [_CLASSES[self.model_type]],
            "model_type": self.model_type,
            "dtype": "bfloat16",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "vocab_size": self.vocab,
            "tie_word_embeddings": self.tied_embeddings,
            "max_position_embeddings": CONTEXT,
            "rope_theta": 500000.0,
            "bos_token_id": 1,
            "eos_token_id": 2,
        }
        if self.experts > 1:
            config["num_experts"] = self.experts
            config["num_experts_per_tok"] = self.experts_per_token
            config["moe_intermediate_size"] = self.intermediate
            config["norm_topk_prob"] = True
        if self.quantization:
            routers = [f"model.layers.{layer}.mlp.gate" for layer in range(self.layers) if self.experts > 1]
            config["quantization_config"] = quantization_config(self.quantization, routers)
        return config

    def write(self, folder: Path) -> None:
        """The tokenizer is the default model's, with words added up to the vocabulary, so that every token has text."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config(), indent=2))
        shutil.copyfile(hf_hub_download(DEFAULT_MODEL, "tokenizer_config.json"), folder / "tokenizer_config.json")
        tokenizer = json.loads(Path(hf_hub_download(DEFAULT_MODEL, "tokenizer.json")).read_bytes())
        ids_by_word = tokenizer["model"]["vocab"]
        for token in range(len(ids_by_word), self.vocab):
            ids_by_word[f"\u0120word{token}"] = token  # a byte-level tokenizer writes a space as U+0120
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


SHAPES = {
    "llama-8b": Shape("llama", layers=32, hidden=4096, intermediate=14336, heads=32, kv_heads=8, vocab=128256),
    "qwen3-0.6b": Shape(
        "qwen3", layers=28, hidden=1024, intermediate=3072, heads=16, kv_heads=8, vocab=151936, tied_embeddings=True
    ),
    "qwen3-30b-a3b": Shape(
        "qwen3_moe",
        layers=48,
        hidden=2048,
        intermediate=768,
        heads=32,
        kv_heads=4,
        vocab=151936,
        experts=128,
        experts_per_token=8,
    ),
}


def miniature(shape: Shape) -> Shape:
    """A model of the same family that a CPU runs at once."""
    return Shape(
        shape.model_type,
        layers=2,
        hidden=128,  # a whole group of quantized weights
        intermediate=128,
        heads=2,
        kv_heads=1,
        vocab=50176,
        head_dim=64,
        experts=min(shape.experts, 4),
        experts_per_token=min(shape.experts_per_token, 2),
        tied_embeddings=shape.tied_embeddings,
    )
