"""Baton as it is deployed: `baton up`, asked over HTTP."""

import contextlib
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx

import launch
from gpu_parts.workload import Workload

_REPEATS = 5
_POLL_S = 0.025


@contextlib.contextmanager
def serving(work: Workload, folder: Path, *flags: str) -> Iterator[httpx.Client]:
    with launch.serving(folder, f"--device={work.device}", "--load-format=dummy", *flags) as (client, _):
        yield client


def ask(client: httpx.Client, prompt: list[int], count: int) -> dict[str, Any]:
    """Returns the route, with the worker's own times."""
    body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
    route = client.post("/v1/completions", json=body).raise_for_status().json()["baton"]
    if route["recomputed_tokens"]:
        raise RuntimeError(f"A request was recomputed, so its times are not the ones wanted: {route}")
    return route


def decode_step_s(client: httpx.Client, work: Workload, batch: int) -> float:
    """By the worker's count of steps, over the time in which the whole batch was running."""
    prompts, readings = work.decode_prompts(batch), []
    with ThreadPoolExecutor(batch) as pool:
        list(pool.map(lambda prompt: ask(client, prompt, 1), prompts))  # cached, they all start within a few steps
        answers = [pool.submit(ask, client, prompt, work.steps) for prompt in prompts]
        while not any(answer.done() for answer in answers):
            (worker,) = client.get("/cluster").json()["workers"]
            if worker["running"] == batch:
                readings.append((time.perf_counter(), worker["steps"]))
            time.sleep(_POLL_S)
    for answer in answers:
        answer.result()
    if len(readings) < 3:
        raise RuntimeError(f"The {batch} requests hardly ran together, so there is no step time to give.")
    (start_s, first), (end_s, last) = readings[1], readings[-1]
    return (end_s - start_s) / (last - first)


def unified(work: Workload, folder: Path) -> dict[str, Any]:
    with serving(work, folder, "--unified=1") as client:
        decode_s = {str(batch): decode_step_s(client, work, batch) for batch in work.batches}
        prefills_ms = [ask(client, work.tokens(work.prompt), 1)["prefill_ms"] for _ in range(_REPEATS)]
    return {"decode_s": decode_s, "prefill_s": statistics.median(prefills_ms) / 1e3}


def hand_off_s(work: Workload, folder: Path, transport: str) -> float:
    """On a GPU the prompt is one chunk, so none of its KV has crossed before the prefill ends."""
    with serving(work, folder, "--split=always", f"--transport={transport}") as client:
        for _ in range(_REPEATS):  # a cold start of NCCL can outlast a hand-off's deadline
            with contextlib.suppress(RuntimeError):
                ask(client, work.tokens(1), 2)
        return statistics.median(ask(client, work.tokens(work.prompt), 2)["handoff_ms"] for _ in range(_REPEATS)) / 1e3
