"""Step times of the model alone, with no server around it.

python benchmarks/steps.py [MODEL] [--threads N] [--kernels cpu|reference] [--int8] [--kv-dtype TYPE]
"""

import statistics
import time
from dataclasses import dataclass

import torch
import typer
from rich.console import Console
from rich.table import Table

from baton.settings import DEFAULT_MODEL
from harness.local_runner import BLOCK_SIZE, LocalRunner, blank_request
from model_engine.kv_cache.spec import KV_DTYPES
from model_engine.loading.download import locate, weight_files
from model_engine.models.config import NativeConfig
from serving_core.kv.block_hash import blocks_for
from serving_core.sampling import SamplingParams
from serving_core.scheduling.outputs import Chunk
from serving_core.scheduling.step import Step


@dataclass(frozen=True)
class StepShape:
    """A step in which each request has the same numbers of new and cached tokens."""

    requests: int
    new_tokens: int
    cached_tokens: int

    def chunks(self) -> list[Chunk]:
        request = blank_request(SamplingParams(max_tokens=1))
        blocks_each = blocks_for(self.cached_tokens + self.new_tokens, BLOCK_SIZE)
        chunks = []
        for index in range(self.requests):
            tokens = range(100 + index, 100 + index + self.new_tokens)
            blocks = range(index * blocks_each, (index + 1) * blocks_each)
            chunks.append(Chunk(request, self.cached_tokens, tokens, blocks, request.sampling))
        return chunks

    def kv_blocks_read(self) -> float:
        return self.requests * (self.cached_tokens + self.new_tokens) / BLOCK_SIZE

    def flops(self, config: NativeConfig) -> float:
        mean_context = self.cached_tokens + self.new_tokens / 2
        attention = 2 * config.heads * config.head_dim * mean_context
        per_token = config.layers * (config.layer_weights + attention)
        output_layer = config.hidden * config.vocab_size  # only a request's last token needs it
        multiply_adds = self.requests * (self.new_tokens * per_token + output_layer)
        return 2 * multiply_adds


SHAPES = [
    StepShape(requests=1, new_tokens=1, cached_tokens=128),
    StepShape(requests=4, new_tokens=1, cached_tokens=128),
    StepShape(requests=8, new_tokens=1, cached_tokens=512),
    StepShape(requests=32, new_tokens=1, cached_tokens=192),
    StepShape(requests=1, new_tokens=32, cached_tokens=256),
    StepShape(requests=1, new_tokens=256, cached_tokens=0),
    StepShape(requests=1, new_tokens=256, cached_tokens=1280),
]


def median_step_s(local: LocalRunner, shape: StepShape) -> float:
    chunks = shape.chunks()
    trials = 5 if shape.new_tokens > 32 else 21
    times_s = []
    for _ in range(trials):
        start_s = time.perf_counter()
        local.runner.run(Step(chunks))
        times_s.append(time.perf_counter() - start_s)
    return statistics.median(times_s)


def main(
    model: str = typer.Argument(DEFAULT_MODEL),
    threads: int = 1,
    kernels: str = "auto",
    int8: bool = False,
    kv_dtype: str = "float16",
) -> None:
    torch.set_num_threads(threads)
    folder = locate(model)
    local = LocalRunner(
        folder,
        kernels=kernels,
        threads=threads,
        quantize="int8" if int8 else "none",
        kv_dtype=KV_DTYPES[kv_dtype],
        blocks=512,
        step_tokens=256,
        step_requests=32,
        max_model_len=2048,
    )
    # Untouched pages would all be one page of zeros, which is always in the CPU's cache.
    local.cache.by_head.fill(0x2E)
    stored_bytes = sum(path.stat().st_size for path in weight_files(folder))
    weight_bytes = local.config.weights if int8 else stored_bytes

    title = f"{local.kernels.name}, {threads=}"
    table = Table("requests", "new tokens", "cached", "ms", "GB/s", "GFLOP/s", title=title)
    for shape in SHAPES:
        step_s = median_step_s(local, shape)
        read_bytes = weight_bytes + shape.kv_blocks_read() * local.cache.shape.size_bytes
        table.add_row(
            str(shape.requests),
            str(shape.new_tokens),
            str(shape.cached_tokens),
            f"{1e3 * step_s:.1f}",
            f"{read_bytes / step_s / 1e9:.1f}",
            f"{shape.flops(local.config) / step_s / 1e9:.1f}",
        )
    Console().print(table)


if __name__ == "__main__":
    typer.run(main)
