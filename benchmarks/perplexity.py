"""What int8 weights and int8 KV cost in perplexity.

python benchmarks/perplexity.py [MODEL] [--text FILE] [--windows N]

The default text is the language reference that comes with Python. Its windows are spread evenly over it.
"""

import math
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import torch
import typer
from tokenizers import Tokenizer

from baton.hardware import cpu as machine
from baton.settings import DEFAULT_MODEL
from model_engine.kernels.choose import choose_kernels
from model_engine.kv_cache.cpu import KVCache
from model_engine.kv_cache.spec import BlockShape
from model_engine.loading.checkpoint import Weights, read_config
from model_engine.loading.download import locate
from model_engine.models.config import NativeConfig
from model_engine.runners.cpu import CpuRunner
from serving_core.kv.block_hash import BlockHasher
from serving_core.request import Request
from serving_core.sampling import SamplingParams
from serving_core.scheduling.config import SchedulerConfig
from serving_core.scheduling.outputs import Chunk

WINDOW, BLOCK_SIZE = 1024, 16
SETTINGS = {
    "16 bits": (False, torch.float16),
    "--kv-dtype float32": (False, torch.float32),
    "--quantize int8": (True, torch.float16),
    "--kv-dtype int8": (False, torch.int8),
    "both": (True, torch.int8),
}


def losses(folder: Path, windows: list[list[int]], int8: bool, kv_dtype: torch.dtype) -> list[float]:
    """Each window's mean negative logprob."""
    config, blocks = read_config(folder), WINDOW // BLOCK_SIZE
    arch = NativeConfig.of(config)
    kernels = choose_kernels("cpu", len(machine.usable_cores()), int8=int8, kv_dtype=kv_dtype)
    cache = KVCache(BlockShape(arch.layers, arch.kv_heads, arch.head_dim, BLOCK_SIZE, kv_dtype), blocks)
    runner = CpuRunner(
        config, Weights(folder), kernels, cache, SchedulerConfig(BLOCK_SIZE, WINDOW, 64, WINDOW, 1, 1), WINDOW
    )
    request = Request("", [], SamplingParams(1, prompt_logprobs=0), BlockHasher(b"", "", BLOCK_SIZE))
    scores = (
        runner.run([Chunk(request, 0, ids[:-1], range(blocks), None, prompt_logprob_ids=ids[1:])]) for ids in windows
    )
    return [-statistics.mean(token.logprob for token in tokens) for tokens in scores]


def main(model: str = typer.Argument(DEFAULT_MODEL), text: Path | None = None, windows: int = 8) -> None:
    folder, words = locate(model), text.read_text() if text else "\n".join(topics.values())
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(words).ids
    if len(ids) < windows * WINDOW or windows < 2:
        raise typer.BadParameter(f"The text has {len(ids)} tokens, and at least two --windows of {WINDOW} must fit.")
    spread = [ids[start : start + WINDOW] for start in (n * (len(ids) // windows) for n in range(windows))]
    plain = None
    for name, setting in SETTINGS.items():
        own = losses(folder, spread, *setting)
        plain = plain or own
        changes = [ours - theirs for ours, theirs in zip(own, plain, strict=True)]
        change, error = math.expm1(statistics.mean(changes)), statistics.stdev(changes) / windows**0.5
        print(f"{name}: {math.exp(statistics.mean(own)):.3f}, {change:+.2%} with a standard error of {error:.2%}")


if __name__ == "__main__":
    typer.run(main)
