"""Runs prompts through a real scheduler and model, with no server.

As a program, it prints what this process's CPU kernels answer for each model folder given.
"""

import json
import sys
from pathlib import Path

import torch

from model_engine.kernels.choose import choose_cpu_kernels
from model_engine.kv_cache.cpu import CpuKVCache
from model_engine.kv_cache.spec import BlockShape
from model_engine.loading.checkpoint import Weights, read_config
from model_engine.models.config import model_shape_of
from model_engine.runners.cpu import CpuRunner
from serving_core.kv.block_hash import BlockHasher
from serving_core.kv.block_pool import BlockPool
from serving_core.logits.processors import LogitsProcessor
from serving_core.request import Request
from serving_core.sampling import SamplingParams
from serving_core.scheduling.config import SchedulerConfig
from serving_core.scheduling.outputs import Sampled
from serving_core.scheduling.scheduler import Scheduler

PROMPTS = [[(7 * i + length) % 256 for i in range(length)] for length in (1, 2, 15, 33, 70, 150)]


def generate(folder, kernels, prompts=PROMPTS, count=6, kv_dtype=torch.float32, budget=32, blocks=64, **sampling):
    """[(tokens, logprobs)], and the scheduler that gave them."""
    config = read_config(folder)
    arch, limits = model_shape_of(config), SchedulerConfig(16, budget, 8, budget, 99, 1)
    cache = CpuKVCache(BlockShape(arch.layers, arch.kv_heads, arch.head_dim, 16, kv_dtype), blocks)
    runner = CpuRunner(config, Weights(folder), kernels, cache, limits, 512)
    return generate_with(runner, Scheduler(BlockPool(blocks), limits), prompts, count, **sampling)


def generate_with(runner, scheduler, prompts, count, **sampling):
    answers = [([], []) for _ in prompts]
    for index, prompt in enumerate(prompts):
        how, keys = SamplingParams(count, logprobs=0, **sampling), BlockHasher(b"", "", scheduler.config.block_size)
        scheduler.add(Request(str(index), list(prompt), how, keys, logits_processor=LogitsProcessor.of(how, prompt)))
    finish(runner, scheduler)
    for event in scheduler.take_events():
        if isinstance(event, Sampled):
            tokens, logprobs = answers[int(event.request.id)]
            tokens.append(event.token.id)
            logprobs.append(event.token.logprob)
    assert scheduler.pool.held == 0 and all(len(tokens) == count for tokens, _ in answers)
    return answers, scheduler


def finish(runner, scheduler):
    """Steps as the engine does, until nothing is left."""
    under_way = []
    while (chunks := scheduler.schedule(0)) or under_way:
        if chunks:
            under_way.append((chunks, runner.launch(chunks)))
        if not chunks or len(under_way) > runner.runs_ahead:
            chunks, collect = under_way.pop(0)
            scheduler.commit(chunks, collect(), 0)


def answers_in_every_type(folders):
    kernels, dtypes = (
        choose_cpu_kernels("cpu", 2, kv_dtype=torch.float16),
        (torch.float16, torch.bfloat16, torch.float32),
    )
    answers = [
        generate(Path(folder), kernels, kv_dtype=dtype)[0] for folder, dtype in zip(folders, dtypes, strict=True)
    ]
    quantised = choose_cpu_kernels("cpu", 2, int8=True)
    answers.append(generate(Path(folders[0]), quantised, kv_dtype=torch.int8, temperature=1.0, top_p=0.9)[0])
    return json.dumps({"kernels": kernels.name, "answers": answers})


if __name__ == "__main__":
    print(answers_in_every_type(sys.argv[1:]))
