"""A worker that is the real one, but for its model: each step sleeps out its period and gives random tokens."""

import random
import time

from harness.cluster import pop_flag


def idle_worker_flags(*, step_ms: float, streams: int, batch_tokens: int, max_model_len: int) -> list[str]:
    """For `serving_with_worker`. Prompts get a step's whole budget, even beside running streams."""
    return [
        f"--step-ms={step_ms}",
        "--load-format=dummy",
        f"--max-batch-size={streams}",
        f"--max-batch-tokens={batch_tokens}",
        f"--max-mixed-tokens={batch_tokens}",
        f"--max-model-len={max_model_len}",
    ]


def run_idle_worker() -> None:
    """Call it in the process that `serving_with_worker` started with `idle_worker_flags`."""
    # These import torch, which only the worker's process needs.
    from baton.cli.main import main as baton_main
    from model_engine.runners.cpu import CpuRunner
    from serving_core.scheduling.step import Step, StepOutput

    step_s = float(pop_flag("--step-ms")) / 1e3

    def run_nothing(runner: CpuRunner, step: Step) -> StepOutput:
        time.sleep(step_s - time.monotonic() % step_s)  # until the next period starts
        return StepOutput(random.choices(range(1000, 30000), k=step.num_samples))

    CpuRunner.run = run_nothing
    baton_main()
