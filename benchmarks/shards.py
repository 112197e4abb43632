"""The memory that each rank takes for its weights, as a share of the checkpoint.

python benchmarks/shards.py

The model is Llama 3.2 1B's shape with an untied output layer and random weights, saved as sharded safetensors. What a
process takes for a model of next to no weights is subtracted. It exits with 1 if a rank of two has over 55%.
"""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast
from transformers.utils import logging

from harness.cluster import list_workers, memory_bytes, serving

LARGE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 256}
FLAGS = ["--unified=1", "--device=cpu", "--kv-blocks=8", "--max-model-len=64", "--max-batch-tokens=16"]
MOST_SHARE_OF_TWO_RANKS = 0.55


@dataclass(frozen=True)
class RankMemory:
    """A rank's resident memory after a request, and the most that it ever had."""

    resident_bytes: int
    peak_bytes: int


def save_model(folder: Path, sizes: dict[str, int]) -> Path:
    config = LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.fill_(1e-3)
    model.save_pretrained(folder, max_shard_size="1GB")
    tokenizer = Tokenizer(models.BPE({"a": 0}, []))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def measure_ranks(folder: Path, parallel_flag: str) -> list[RankMemory]:
    with serving(folder, *FLAGS, parallel_flag) as (client, _):
        body = {"prompt": [1, 2], "max_tokens": 2}
        client.post("/v1/completions", json=body, timeout=300).raise_for_status()
        first_rank = psutil.Process(list_workers(client)[0]["pid"])
        pids = [rank.pid for rank in (first_rank, *first_rank.children())]
        return [RankMemory(memory_bytes(pid, "VmRSS"), memory_bytes(pid, "VmHWM")) for pid in pids]


def largest_share(large: Path, small: Path, parallel_flag: str, stored_bytes: int) -> float:
    """Prints each rank's share of the checkpoint."""
    loaded_ranks = measure_ranks(large, parallel_flag)
    empty_ranks = measure_ranks(small, parallel_flag)
    shares = []
    for rank, (loaded, empty) in enumerate(zip(loaded_ranks, empty_ranks, strict=True)):
        share = (loaded.resident_bytes - empty.resident_bytes) / stored_bytes
        peak_share = (loaded.peak_bytes - empty.resident_bytes) / stored_bytes
        print(f"{parallel_flag}, rank {rank}: {share:.1%} of it; while loading, {peak_share:.1%}")
        shares.append(share)
    return max(shares)


def main() -> None:
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as root:
        large = save_model(Path(root, "large"), LARGE)
        small = save_model(Path(root, "small"), SMALL)
        stored_bytes = sum(path.stat().st_size for path in large.glob("*.safetensors"))
        print(f"The checkpoint has {stored_bytes / 1e9:.2f} GB.")
        largest_share(large, small, "--unified-tp=1", stored_bytes)
        tensor_share = largest_share(large, small, "--unified-tp=2", stored_bytes)
        pipeline_share = largest_share(large, small, "--unified-pp=2", stored_bytes)
    if max(tensor_share, pipeline_share) > MOST_SHARE_OF_TWO_RANKS:
        sys.exit(1)


if __name__ == "__main__":
    main()
