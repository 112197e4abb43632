"""Step times of the model alone, with no server around it.

python benchmarks/steps.py [MODEL] [--threads N] [--kernels cpu|reference] [--int8] [--kv-dtype TYPE]
"""

import statistics
import time

import torch
import typer
from rich.console import Console
from rich.table import Table

from baton.settings import DEFAULT_MODEL
from model_engine.kernels.choose import choose_kernels
from model_engine.kv_cache.cpu import KVCache
from model_engine.kv_cache.spec import BlockShape
from model_engine.loading.checkpoint import Weights, read_config
from model_engine.loading.download import locate, weight_files
from model_engine.models.config import NativeConfig
from model_engine.runners.cpu import CpuRunner
from serving_core.kv.block_hash import BlockHasher, blocks_for
from serving_core.request import Request
from serving_core.sampling import SamplingParams
from serving_core.scheduling.config import SchedulerConfig
from serving_core.scheduling.outputs import Chunk

BLOCK_SIZE, CONTEXT = 16, 2048
# (requests, new tokens each, tokens already cached)
STEPS = [(1, 1, 128), (4, 1, 128), (8, 1, 512), (32, 1, 192), (1, 32, 256), (1, 256, 0), (1, 256, 1280)]


def chunks_of(requests: int, tokens: int, cached: int) -> list[Chunk]:
    request = Request("", [], SamplingParams(1), BlockHasher(b"", "", BLOCK_SIZE))
    count = blocks_for(cached + tokens, BLOCK_SIZE)
    return [
        Chunk(request, cached, range(100 + i, 100 + i + tokens), range(i * count, (i + 1) * count), request.sampling)
        for i in range(requests)
    ]


def main(
    model: str = typer.Argument(DEFAULT_MODEL),
    threads: int = 1,
    kernels: str = "auto",
    int8: bool = False,
    kv_dtype: str = "float16",
) -> None:
    torch.set_num_threads(threads)
    folder = locate(model)
    config = read_config(folder)
    arch = NativeConfig.of(config)
    cache = KVCache(BlockShape(arch.layers, arch.kv_heads, arch.head_dim, BLOCK_SIZE, getattr(torch, kv_dtype)), 512)
    cache.by_head.fill(0x2E)  # untouched pages would all be one page of zeros, which is always in cache
    back_end = choose_kernels(kernels, threads, int8=int8, kv_dtype=cache.shape.dtype)
    runner = CpuRunner(
        config, Weights(folder), back_end, cache, SchedulerConfig(BLOCK_SIZE, 256, 32, 256, 1, 1), CONTEXT
    )
    weight_bytes = arch.weights if int8 else sum(path.stat().st_size for path in weight_files(folder))
    attention = arch.heads * arch.head_dim

    table = Table("requests", "new tokens", "cached", "ms", "GB/s", "GFLOP/s", title=f"{back_end.name}, {threads=}")
    for requests, tokens, cached in STEPS:
        chunks, times_s = chunks_of(requests, tokens, cached), []
        for _ in range(5 if tokens > 32 else 21):
            start = time.perf_counter()
            runner.run(chunks)
            times_s.append(time.perf_counter() - start)
        step_s = statistics.median(times_s)
        read_bytes = weight_bytes + requests * (cached + tokens) * cache.shape.size_bytes / BLOCK_SIZE
        per_token = arch.layers * (arch.layer_weights + 2 * attention * (cached + tokens / 2))
        flops = 2 * requests * (tokens * per_token + arch.hidden * arch.vocab_size)
        figures = (1e3 * step_s, read_bytes / step_s / 1e9, flops / step_s / 1e9)
        table.add_row(str(requests), str(tokens), str(cached), *(f"{figure:.1f}" for figure in figures))
    Console().print(table)


if __name__ == "__main__":
    typer.run(main)
