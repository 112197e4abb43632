"""The share of a decode step that a worker spends outside the model's kernels.

python benchmarks/overhead.py [MODEL] [--batch N] [--threads N]

Requests are streamed, with top-p. The model is the forward pass and the output layer; drawing tokens is outside it.
There are two figures, both against the time from step to step:

- An estimate of the step's time: that in which the stepping thread is not in the model, plus the CPU time of the event
  loop and gRPC, shared among the model's threads. It misses their waits for one that is set aside in mid-item.
- All CPU time outside the model, added up over the worker's threads. On several cores that is an upper bound.
"""

import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import typer

from baton.settings import DEFAULT_MODEL
from harness.cluster import serving_from
from options import story

STEPS = 100


def timed_worker() -> None:
    from baton.cli.main import main
    from model_engine.kernels.cpu import thread_pool
    from model_engine.kernels.cpu.backend import CpuKernels
    from model_engine.runners.cpu import CpuRunner
    from serving_core.scheduling.outputs import Chunk

    batch, marks = int(sys.argv.pop(sys.argv.index("--quiet") + 1)), []
    work, run, draw = thread_pool.compiled_work(), CpuRunner.run, CpuKernels.draw
    threads, drawing = int(sys.argv[-2].removeprefix("--threads=")), threading.Event()
    model_s, model_cpu_s, team_cpu_s = [0.0], [0.0] * threads, [0.0] * threads

    def timed_work(*arguments: Any) -> None:
        thread, start_s, start_cpu_s = arguments[2], time.monotonic(), time.thread_time()
        work(*arguments)
        team_cpu_s[thread] += (cpu_s := time.thread_time() - start_cpu_s)
        if not drawing.is_set():
            model_cpu_s[thread] += cpu_s
            model_s[0] += 0 if thread else time.monotonic() - start_s

    def untimed_draw(self: CpuKernels, *arguments: Any) -> list[int]:
        self.finish()
        drawing.set()
        tokens = draw(self, *arguments)
        drawing.clear()
        return tokens

    def marked_run(self: CpuRunner, chunks: Sequence[Chunk]) -> Any:
        if len(chunks) == batch and all(chunk.request.num_output_tokens for chunk in chunks):
            now_s, cpu_s = time.monotonic(), time.process_time()
            beside_s = cpu_s - time.thread_time() - sum(team_cpu_s[1:])
            marks.append((now_s, now_s - model_s[0] + beside_s / threads, cpu_s - sum(model_cpu_s)))
            if len(marks) == STEPS + 1:
                step_ms, *outside = (1e3 * (b - a) / STEPS for a, b in zip(marks[0], marks[-1], strict=True))
                for name, ms in zip(("The step's time, estimated", "All CPU time"), outside, strict=True):
                    print(f"{name}: {ms:.2f} ms of a step of {step_ms:.1f} ms, {ms / step_ms:.1%}", flush=True)
        return run(self, chunks)

    thread_pool.compiled_work, CpuRunner.run, CpuKernels.draw = lambda: timed_work, marked_run, untimed_draw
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
