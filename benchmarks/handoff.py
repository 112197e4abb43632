"""`handoff_ms` between one prefill and one decode worker on this host.

python benchmarks/handoff.py [MODEL] [--length N]... [--requests N] [-- FLAGS FOR `baton up`]
"""

import random
import statistics
import sys
from typing import Annotated, Any

import httpx
import typer

from baton.settings import DEFAULT_MODEL
from harness.cluster import serving


def hand_off(client: httpx.Client, prompt: list[int]) -> dict[str, Any]:
    """Returns Baton's account of the request's route."""
    body = {"prompt": prompt, "max_tokens": 2, "ignore_eos": True}
    route = client.post("/v1/completions", json=body).json()["baton"]
    if route["transferred_tokens"] != len(prompt):
        sys.exit(f"A prompt of {len(prompt)} tokens was not handed off whole: {route}")
    return route


def main(
    model: str = typer.Argument(DEFAULT_MODEL),
    flags: Annotated[list[str] | None, typer.Argument()] = None,
    length: list[int] | None = None,
    requests: int = 7,
) -> None:
    rng = random.Random(0)
    with serving(model, "--split=always", "--transport=tcp", *(flags or [])) as (client, _):
        for tokens in length or [2000]:
            prompts = [rng.choices(range(1000, 30000), k=tokens) for _ in range(requests)]
            routes = [hand_off(client, prompt) for prompt in prompts]
            times_ms = [route["handoff_ms"] for route in routes]
            prefill_ms = statistics.median(route["prefill_ms"] for route in routes)
            print(
                f"{tokens} tokens: a median of {statistics.median(times_ms):.1f} ms, "
                f"from {min(times_ms):.1f} to {max(times_ms):.1f}, "
                f"after a prefill of {prefill_ms:.0f} ms"
            )


if __name__ == "__main__":
    typer.run(main)
