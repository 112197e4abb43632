"""The share of a decode step that a worker spends outside the model's kernels.

python benchmarks/overhead.py [MODEL] [--batch N] [--threads N]

Requests are streamed, with top-p. The model is the forward pass and the output layer; sampling is outside it.
There are two figures, both against the time from step to step:

- An estimate of the step's time: that in which the stepping thread is not in the model, plus the CPU time of the event
  loop and gRPC, shared among the model's threads. It misses their waits for one that is preempted in mid-item.
- All CPU time outside the model, added up over the worker's threads. On several cores that is an upper bound.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import typer

from baton.settings import DEFAULT_MODEL
from harness.cluster import is_worker_process, pop_flag, serving_with_worker
from options import story

MEASURED_STEPS = 100
SPARE_STEPS = 28  # for the first requests to decode while the last are still in prefill


@dataclass(frozen=True)
class Reading:
    """The running totals at the start of a step."""

    at_s: float
    estimated_outside_s: float
    outside_cpu_s: float


class StepTimer:
    """Adds up the time that each thread spends in the kernels. Thread 0 is the stepping thread."""

    def __init__(self, threads: int) -> None:
        self.is_sampling = False
        self._threads = threads
        self._model_s = 0.0  # of the stepping thread
        self._model_cpu_s = [0.0] * threads
        self._kernel_cpu_s = [0.0] * threads  # the model's, and that of sampling
        self._readings: list[Reading] = []

    def add_kernel_time(self, thread: int, elapsed_s: float, cpu_s: float, *, is_sampling: bool) -> None:
        self._kernel_cpu_s[thread] += cpu_s
        if is_sampling:
            return
        self._model_cpu_s[thread] += cpu_s
        if thread == 0:
            self._model_s += elapsed_s

    def start_step(self) -> None:
        """Call it on the stepping thread. It prints the figures once there are enough steps."""
        now_s = time.monotonic()
        cpu_s = time.process_time()
        event_loop_cpu_s = cpu_s - time.thread_time() - sum(self._kernel_cpu_s[1:])
        estimated_outside_s = now_s - self._model_s + event_loop_cpu_s / self._threads
        self._readings.append(Reading(now_s, estimated_outside_s, cpu_s - sum(self._model_cpu_s)))
        if len(self._readings) == MEASURED_STEPS + 1:
            self._print_figures(self._readings[0], self._readings[-1])

    def _print_figures(self, first: Reading, last: Reading) -> None:
        step_ms = 1e3 * (last.at_s - first.at_s) / MEASURED_STEPS
        totals_s = {
            "The step's time, estimated": last.estimated_outside_s - first.estimated_outside_s,
            "All CPU time": last.outside_cpu_s - first.outside_cpu_s,
        }
        for name, total_s in totals_s.items():
            outside_ms = 1e3 * total_s / MEASURED_STEPS
            share = outside_ms / step_ms
            print(f"{name}: {outside_ms:.2f} ms of a step of {step_ms:.1f} ms, {share:.1%}", flush=True)


def run_timed_worker() -> None:
    # These import torch, which only the worker's process needs.
    from baton.cli.main import main as baton_main
    from model_engine.kernels.cpu import thread_pool
    from model_engine.kernels.cpu.backend import CpuKernels
    from model_engine.runners.cpu import CpuRunner
    from serving_core.scheduling.step import Step

    batch = int(pop_flag("--batch"))
    threads = int(pop_flag("--threads"))
    sys.argv.append(f"--threads={threads}")  # Baton needs this one too
    timer = StepTimer(threads)
    real_work = thread_pool.compiled_work()
    real_sample = CpuKernels.sample_tokens
    real_run = CpuRunner.run

    def timed_work(ops: Any, row_counts: int, thread: int, *rest: int) -> None:
        is_sampling = timer.is_sampling  # now, as the stepping thread may go on before a helper returns
        start_s = time.monotonic()
        start_cpu_s = time.thread_time()
        real_work(ops, row_counts, thread, *rest)
        cpu_s = time.thread_time() - start_cpu_s
        timer.add_kernel_time(thread, time.monotonic() - start_s, cpu_s, is_sampling=is_sampling)

    def sample_outside_the_model(kernels: CpuKernels, *arguments: Any) -> list[int]:
        kernels.flush()  # what is still queued belongs to the model
        timer.is_sampling = True
        tokens = real_sample(kernels, *arguments)
        timer.is_sampling = False
        return tokens

    def timed_run(runner: CpuRunner, step: Step) -> Any:
        if len(step.decodes) == batch:
            timer.start_step()
        return real_run(runner, step)

    thread_pool.compiled_work = lambda: timed_work
    CpuKernels.sample_tokens = sample_outside_the_model
    CpuRunner.run = timed_run
    baton_main()


def main(model: str = typer.Argument(DEFAULT_MODEL), batch: int = 32, threads: int = 2) -> None:
    fields = {"top_p": 0.9, "max_tokens": MEASURED_STEPS + SPARE_STEPS, "stream": True}
    with serving_with_worker(__file__, model, f"--batch={batch}", f"--threads={threads}") as (client, _):

        def send(seed: int) -> None:
            client.post("/v1/chat/completions", json=story(seed) | fields).raise_for_status()

        with ThreadPoolExecutor(batch) as pool:
            list(pool.map(send, range(batch)))


if __name__ == "__main__":
    if is_worker_process():
        run_timed_worker()
    else:
        typer.run(main)
