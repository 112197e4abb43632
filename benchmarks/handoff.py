"""`handoff_ms` between one prefill and one decode worker on this host, and what it costs their event loops.

An event loop's CPU time is all that it does for a request, of which the transfer is a part. It needs Linux.

python benchmarks/handoff.py [MODEL | --wide-kv] [--length N]... [--requests N] [-- FLAGS FOR `baton up`]
"""

import contextlib
import random
import statistics
import sys
from pathlib import Path
from typing import Annotated, Any

import httpx
import typer

from baton.settings import DEFAULT_MODEL
from harness.cluster import list_workers, serving
from harness.models import wide_kv_model


def hand_off(client: httpx.Client, prompt: list[int]) -> dict[str, Any]:
    """Returns Baton's account of the request's route."""
    body = {"prompt": prompt, "max_tokens": 2, "ignore_eos": True}
    route = client.post("/v1/completions", json=body).json()["baton"]
    if route["transferred_tokens"] != len(prompt):
        sys.exit(f"A prompt of {len(prompt)} tokens was not handed off whole: {route}")
    return route


def loop_cpu_ms(pid: int) -> float:
    """The CPU time so far of a worker's main thread, which runs its event loop."""
    running_ns = Path(f"/proc/{pid}/task/{pid}/schedstat").read_text().split()[0]
    return int(running_ns) / 1e6


def measure(client: httpx.Client, pids: dict[str, int], prompt: list[int]) -> dict[str, float]:
    """The times of one request: Baton's own, and under each role its event loop's CPU time."""
    before_ms = {role: loop_cpu_ms(pid) for role, pid in pids.items()}
    route = hand_off(client, prompt)
    loops_ms = {role: loop_cpu_ms(pid) - before_ms[role] for role, pid in pids.items()}
    return {"handoff_ms": route["handoff_ms"], "prefill_ms": route["prefill_ms"], **loops_ms}


def main(
    model: str = typer.Argument(DEFAULT_MODEL),
    flags: Annotated[list[str] | None, typer.Argument()] = None,
    length: list[int] | None = None,
    requests: int = 7,
    wide_kv: Annotated[bool, typer.Option(help="Serve a model of next to no weights, with an 8B model's KV.")] = False,
) -> None:
    rng = random.Random(0)
    flags = ["--split=always", "--transport=tcp", *(flags or [])]
    with contextlib.ExitStack() as stack:
        if wide_kv:
            model = str(stack.enter_context(wide_kv_model()))
            flags.append("--load-format=dummy")
        client, _ = stack.enter_context(serving(model, *flags))
        pids = {worker["role"]: worker["pid"] for worker in list_workers(client)}
        for tokens in length or [2000]:
            prompts = [rng.choices(range(1000, 30000), k=tokens) for _ in range(requests)]
            samples = [measure(client, pids, prompt) for prompt in prompts]
            medians = {name: statistics.median(sample[name] for sample in samples) for name in samples[0]}
            times_ms = [sample["handoff_ms"] for sample in samples]
            print(
                f"{tokens} tokens: a median of {medians['handoff_ms']:.1f} ms, "
                f"from {min(times_ms):.1f} to {max(times_ms):.1f}, "
                f"after a prefill of {medians['prefill_ms']:.0f} ms. "
                f"Event loops' CPU time: {medians['prefill']:.1f} ms to send, {medians['decode']:.1f} ms to receive"
            )


if __name__ == "__main__":
    typer.run(main)
