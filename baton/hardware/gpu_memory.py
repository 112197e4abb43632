"""Fits a worker into its share of a GPU: load the model, run the largest step, and give the pool what is left."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from baton.hardware.cpu import gigabytes
from baton.hardware.gpus import DEFAULT_FRACTION
from baton.settings import EngineSettings
from model_engine.runners.gpu.runner import GpuRunner
from serving_core.errors import SetupError

CONTEXT_BYTES = 1_000_000_000  # allowed for what torch does not count: the CUDA context, loaded kernels, NCCL, UCX
LEFT_FREE_BYTES = 500_000_000  # for what of that comes only once serving has begun

_OUT_OF_MEMORY = re.compile("out of memory|ALLOC_FAILED", re.IGNORECASE)  # torch, Triton, the driver; cuBLAS


@dataclass(frozen=True)
class MemoryReading:
    total_bytes: int
    free_bytes: int  # other processes change this, workers that start beside this one too
    held_bytes: int  # by this process's torch, with the cache that its largest step left

    def spare_bytes(self, fraction: float) -> int:
        share = int(fraction * self.total_bytes) - CONTEXT_BYTES - self.held_bytes
        return max(0, min(share, self.free_bytes - LEFT_FREE_BYTES))


def read_gpu() -> MemoryReading:
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    return MemoryReading(total_bytes, free_bytes, torch.cuda.memory_reserved())


def fit_on_gpu(
    build: Callable[[], GpuRunner],
    settings: EngineSettings,
    *,
    weight_bytes: int,
    block_bytes: int,
    most_blocks: int,
    read: Callable[[], MemoryReading] = read_gpu,
    agree: Callable[[int], int] = int,
) -> tuple[GpuRunner, int]:
    """`build` gives a runner with a pool of one block. Returns it ready to serve, and the size of its pool.

    `agree` gives the least of what the worker's ranks could each hold.
    """
    fraction = settings.gpu_memory_fraction or DEFAULT_FRACTION
    with out_of_memory("for this process to start", "End another program on it"):
        before = read()
    share = f"--gpu-memory-fraction {fraction:g} of {gigabytes(before.total_bytes)}"
    if weight_bytes >= before.spare_bytes(fraction):
        raise SetupError(
            f"Too little GPU memory: the weights need {gigabytes(weight_bytes)}, and {share}, with "
            f"{gigabytes(before.free_bytes)} free, leaves {gigabytes(before.spare_bytes(fraction))}. "
            "Raise it, run fewer workers on this GPU, or use a smaller model."
        )
    with out_of_memory("for the largest step", "Lower --max-batch-tokens or --max-batch-size"):
        runner = build()
        runner.warm_up(all_graphs=False)
    after = read()
    fitting = agree(after.spare_bytes(fraction) // block_bytes)
    if not fitting:
        raise SetupError(
            f"Too little GPU memory: the model and its largest step take {gigabytes(after.held_bytes)}, which leaves "
            f"no KV block in {share}. Lower --max-batch-tokens or --max-batch-size, or raise the fraction."
        )
    blocks = settings.kv_blocks or min(fitting, most_blocks)
    if blocks > fitting:
        raise SetupError(
            f"Too little GPU memory: --kv-blocks {blocks} needs {gigabytes(blocks * block_bytes)}, and {share} "
            f"leaves {gigabytes(fitting * block_bytes)}. Lower it to {fitting} or less."
        )
    flag = "--kv-blocks" if settings.kv_blocks else "--gpu-memory-fraction"
    with out_of_memory(f"for a KV pool of {gigabytes(blocks * block_bytes)}", f"Lower {flag}"):
        runner.resize_pool(blocks)
        runner.warm_up()
    return runner, blocks


@contextlib.contextmanager
def out_of_memory(purpose: str, advice: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not _OUT_OF_MEMORY.search(str(error)):
            raise
        raise SetupError(f"The GPU has too little memory {purpose}. {advice}.") from None
