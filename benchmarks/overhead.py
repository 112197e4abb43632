"""The share of a decode step that a worker spends outside the model's kernels.

python benchmarks/overhead.py [MODEL] [--batch N] [--threads N]

It is the CPU time of all the worker's threads, gRPC's included, less that in the forward pass and the output layer,
against the time from step to step. So work that overlaps a kernel counts too. Requests are streamed, with top-p.
"""

import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import typer

from baton.settings import DEFAULT_MODEL
from launch import serving_from
from options import story

STEPS = 100


def timed_worker() -> None:
    from baton.cli import main
    from model_engine.kernels.cpu import team
    from model_engine.kernels.cpu.backend import CpuKernels
    from model_engine.runner import ModelRunner
    from serving_core.step import Chunk

    batch, kernels_s, marks = int(sys.argv.pop(sys.argv.index("--quiet") + 1)), [], []
    work, run, draw = team.compiled_work(), ModelRunner.run, CpuKernels.draw

    def timed_work(*arguments: Any) -> None:
        start_s = time.thread_time()
        work(*arguments)
        kernels_s.append(time.thread_time() - start_s)

    def untimed_draw(self: CpuKernels, *arguments: Any) -> list[int]:
        self.finish()
        count, tokens = len(kernels_s), draw(self, *arguments)
        del kernels_s[count:]
        return tokens

    def marked_run(self: ModelRunner, chunks: Sequence[Chunk]) -> Any:
        if len(chunks) == batch and all(chunk.request.generated for chunk in chunks):
            marks.append((time.monotonic(), time.process_time() - sum(kernels_s)))
            if len(marks) == STEPS + 1:
                step_ms, outside_ms = (1e3 * (b - a) / STEPS for a, b in zip(marks[0], marks[-1], strict=True))
                print(f"{outside_ms:.2f} ms of a step of {step_ms:.1f} ms: {outside_ms / step_ms:.1%}", flush=True)
        return run(self, chunks)

    team.compiled_work, ModelRunner.run, CpuKernels.draw = lambda: timed_work, marked_run, untimed_draw
    main()


def main(model: str = typer.Argument(DEFAULT_MODEL), batch: int = 32, threads: int = 2) -> None:
    asks = [story(seed) | {"top_p": 0.9, "max_tokens": STEPS + 28, "stream": True} for seed in range(batch)]
    with (
        serving_from(__file__, model, str(batch), f"--threads={threads}") as (client, _),
        ThreadPoolExecutor(batch) as pool,
    ):
        list(pool.map(lambda ask: client.post("/v1/chat/completions", json=ask).raise_for_status(), asks))


if __name__ == "__main__":
    timed_worker() if sys.argv[1:2] == ["unified"] else typer.run(main)
