"""The memory that each rank takes for its weights, as a share of the checkpoint.

python benchmarks/shards.py

The model is Llama 3.2 1B's shape with an untied output layer and random weights, saved as sharded safetensors. What a
process takes for a model of next to no weights is subtracted. It exits with 1 if a rank of two has over 55%.
"""

import tempfile
from pathlib import Path

import httpx
import psutil
import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast
from transformers.utils import logging

from baton.cli.tuning.trial_cluster import trial_cluster

LARGE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 256}
FLAGS = ["--unified=1", "--device=cpu", "--kv-blocks=8", "--max-model-len=64", "--max-batch-tokens=16"]


def save(folder: Path, sizes: dict[str, int]) -> Path:
    with torch.device("meta"):
        config = LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.fill_(1e-3)
    model.save_pretrained(folder, max_shard_size="1GB")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE({"a": 0}, []))).save_pretrained(folder)
    return folder


def measure(folder: Path, degree: str) -> list[tuple[int, int]]:
    """Each rank's resident bytes after a request, and the most that it ever had."""
    with trial_cluster(str(folder), [*FLAGS, degree]) as cluster, httpx.Client(trust_env=False, timeout=300) as client:
        client.post(f"{cluster.url}/v1/completions", json={"prompt": [1, 2], "max_tokens": 2}).raise_for_status()
        first = psutil.Process(client.get(f"{cluster.url}/cluster").json()["workers"][0]["pid"])
        pages = [Path(f"/proc/{rank.pid}/status").read_text().split() for rank in (first, *first.children())]
    return [
        (1024 * int(words[words.index("VmRSS:") + 1]), 1024 * int(words[words.index("VmHWM:") + 1])) for words in pages
    ]


def main() -> None:
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as root:
        large, small = save(Path(root, "large"), LARGE), save(Path(root, "small"), SMALL)
        stored, shares = sum(path.stat().st_size for path in large.glob("*.safetensors")), []
        print(f"The checkpoint has {stored / 1e9:.2f} GB.")
        for degree in ("--unified-tp=1", "--unified-tp=2", "--unified-pp=2"):
            pairs = zip(measure(large, degree), measure(small, degree), strict=True)
            for rank, ((held, peak), (base, _)) in enumerate(pairs):
                shares.append((held - base) / stored)
                print(f"{degree}, rank {rank}: {shares[-1]:.1%} of it; while loading, {(peak - base) / stored:.1%}")
    if max(shares[1:]) > 0.55:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
