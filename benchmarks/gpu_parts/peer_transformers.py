"""transformers' `generate`, with its defaults."""

import itertools
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from gpu_parts.workload import Workload, run_as_part

_STEPS = 24


class Clock:
    """A streamer. It is given the prompt, and then each step's tokens once they are on the host."""

    def __init__(self) -> None:
        self.times_s: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times_s.append(time.perf_counter())

    def end(self) -> None:
        pass


def measure(work: Workload, folder: Path) -> dict[str, Any]:
    with torch.device(work.device):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16).eval()

    def gaps_s(batch: int, length: int, count: int) -> list[float]:
        """The prefill, then each decode step."""
        ids, clock = torch.tensor([work.tokens(length) for _ in range(batch)], device=work.device), Clock()
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, streamer=clock, **lengths)
        return [after - before for before, after in itertools.pairwise(clock.times_s)]

    length = work.context - _STEPS // 2
    return {
        "decode_s": {batch: statistics.median(gaps_s(batch, length, _STEPS + 1)[1:]) for batch in work.batches},
        "prefill_s": statistics.median(gaps_s(1, work.prompt, 1)[0] for _ in range(5)),
    }


if __name__ == "__main__":
    run_as_part(measure)
