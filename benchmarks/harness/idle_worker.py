"""A worker that is the real one, but for its model: each step sleeps out its period and gives random tokens."""

import random
import time
from collections.abc import Sequence

from harness.cluster import pop_flag


def run_idle_worker() -> None:
    """Call it in the process that `serving_with_worker` started, with `--step-ms=MS` among its flags."""
    # These import torch, which only the worker's process needs.
    from baton.cli.main import main as baton_main
    from model_engine.runners.cpu import CpuRunner
    from serving_core.sampling import Token
    from serving_core.scheduling.outputs import Chunk

    step_s = float(pop_flag("--step-ms")) / 1e3

    def run_nothing(runner: CpuRunner, chunks: Sequence[Chunk]) -> list[Token]:
        time.sleep(step_s - time.monotonic() % step_s)  # until the next period starts
        count = sum(chunk.num_samples for chunk in chunks)
        return [Token(random.randrange(1000, 30000)) for _ in range(count)]

    CpuRunner.run = run_nothing
    baton_main()
