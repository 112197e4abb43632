"""The model and the requests that every part measures. It imports only the standard library, for vLLM's Python."""

import dataclasses
import json
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_ITEM_BYTES = 2


@dataclass(frozen=True)
class Workload:
    device: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocab: int
    batches: tuple[int, ...]
    context: int  # a decode's mean; its `steps` lie evenly around it
    steps: int
    prompt: int

    @property
    def token_bytes(self) -> int:
        return self.layers * 2 * self.kv_heads * (self.hidden // self.heads) * _ITEM_BYTES

    @property
    def layer_weights(self) -> int:
        return self.hidden * (2 * (self.heads + self.kv_heads) * (self.hidden // self.heads) + 3 * self.intermediate)

    def decode_bytes(self, batch: int) -> int:
        """What a step must read: each matrix but the embedding once, and each request's KV."""
        weights = self.layers * self.layer_weights + self.vocab * self.hidden
        return weights * _ITEM_BYTES + batch * self.context * self.token_bytes

    def prefill_flops(self) -> int:
        """The layers' products and causal attention."""
        return 2 * self.layers * self.prompt * (self.layer_weights + self.hidden * self.prompt)

    def tokens(self, count: int) -> list[int]:
        return random.choices(range(self.vocab), k=count)

    def decode_prompts(self, batch: int) -> list[list[int]]:
        return [self.tokens(self.context - self.steps // 2) for _ in range(batch)]

    def write(self, folder: Path) -> None:
        config = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "dtype": "bfloat16",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocab,
            "max_position_embeddings": 8192,
            "rope_theta": 500000.0,
        }
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "workload.json").write_text(json.dumps(dataclasses.asdict(self)))


FULL = Workload("cuda", 32, 4096, 14336, 32, 8, 128256, batches=(1, 32, 128), context=1024, steps=256, prompt=4096)
REHEARSAL = Workload("cpu", 2, 128, 256, 2, 1, 512, batches=(1, 3), context=1600, steps=3000, prompt=200)


def run_as_part(measure: Callable[[Workload, Path], dict[str, Any]]) -> None:
    folder = Path(sys.argv[1])
    figures = measure(Workload(**json.loads((folder / "workload.json").read_text())), folder)
    (folder / "figures.json").write_text(json.dumps(figures))
