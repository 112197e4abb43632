"""The hardware's limits, and the time that a decode step takes the device when it never waits for the host."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from baton.assembly import draw_up
from baton.loading import load
from baton.settings import EngineSettings
from gpu_parts.workload import Workload, run_as_part
from model_engine.device.runner import DeviceRunner
from serving_core.block_keys import KeyChain, blocks_for
from serving_core.request import Request, Sampling
from serving_core.step import Chunk


def seconds_each(work: Callable[[], object], times: int = 20) -> float:
    """All the calls are queued, and only then waited for."""
    for count in (3, times):
        start = time.perf_counter()
        for _ in range(count):
            work()
        for index in range(min(2, torch.cuda.device_count())):
            torch.cuda.synchronize(index)
    return (time.perf_counter() - start) / times


def limits(device: str) -> dict[str, float]:
    size_bytes, side = (2 << 30, 8192) if device == "cuda" else (1 << 20, 64)
    source, target = torch.randint(256, (2, size_bytes), dtype=torch.uint8, device=device)
    copy_s = link_s = seconds_each(lambda: target.copy_(source))
    if device == "cuda" and torch.cuda.device_count() > 1:  # `baton up` then gives each worker its own
        far = target.to("cuda:1")
        link_s = seconds_each(lambda: far.copy_(source))
    left, right = torch.randn(2, side, side, dtype=torch.bfloat16, device=device)
    return {
        "copy_bytes_s": 2 * size_bytes / copy_s,
        "link_bytes_s": size_bytes / link_s,
        "matmul_flops_s": 2 * side**3 / seconds_each(lambda: left @ right.T),
    }


def measure(work: Workload, folder: Path) -> dict[str, Any]:
    figures: dict[str, Any] = limits(work.device)
    torch.cuda.empty_cache()
    settings = EngineSettings(device="cuda" if work.device == "cuda" else "cpu", load_format="dummy")
    loaded = load(draw_up(folder, "unified", settings, 1), 1, spare_bytes=1 << 28)
    runner, size, decode_s = loaded.runner, settings.block_size, {}
    request, width = Request("", [], Sampling(1), KeyChain(b"", "", size)), blocks_for(work.context, size)
    if loaded.blocks < max(work.batches) * blocks_for(work.context + work.steps // 2, size):
        raise SystemExit(
            f"This GPU holds {loaded.blocks * size:,} tokens of KV, too few for batch {max(work.batches)}."
        )
    for batch in work.batches:
        tables = [range(index * width, (index + 1) * width) for index in range(batch)]
        chunks = [Chunk(request, work.context - 1, work.tokens(1), table, request.sampling) for table in tables]
        (step := runner.launch(chunks))()
        if isinstance(runner, DeviceRunner):  # its buffers still hold that step
            (graph,) = (g for bucket, g in runner.graphs.items() if bucket.rows == batch and not bucket.extent.prompts)
            with runner.stream.current():
                decode_s[batch] = seconds_each(graph)
        else:
            decode_s[batch] = seconds_each(step)
    name = torch.cuda.get_device_name() if work.device == "cuda" else "CPU (a rehearsal: the figures mean nothing)"
    return figures | {"name": name, "kernels": f"{loaded.kernels}: {loaded.kernels_reason}", "decode_s": decode_s}


if __name__ == "__main__":
    run_as_part(measure)
