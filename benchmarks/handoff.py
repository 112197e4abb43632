"""`handoff_ms` between one prefill and one decode worker on this host.

python benchmarks/handoff.py [MODEL] [--length N]... [--requests N] [-- FLAGS FOR `baton up`]
"""

import random
import statistics
from typing import Annotated

import typer

from baton.settings import DEFAULT_MODEL
from harness.cluster import serving


def main(
    model: str = typer.Argument(DEFAULT_MODEL),
    flags: Annotated[list[str] | None, typer.Argument()] = None,
    length: list[int] | None = None,
    requests: int = 7,
) -> None:
    rng = random.Random(0)
    with serving(model, "--split=always", "--transport=tcp", *flags or []) as (client, _):
        for tokens in length or [2000]:
            asks = [{"prompt": rng.choices(range(1000, 30000), k=tokens), "max_tokens": 2} for _ in range(requests)]
            routes = [client.post("/v1/completions", json=ask | {"ignore_eos": True}).json()["baton"] for ask in asks]
            assert all(route["transferred_tokens"] == tokens for route in routes)
            times_ms = [route["handoff_ms"] for route in routes]
            prefill_ms = statistics.median(route["prefill_ms"] for route in routes)
            print(
                f"{tokens} tokens: a median of {statistics.median(times_ms):.1f} ms, from {min(times_ms):.1f} to "
                f"{max(times_ms):.1f}, after a prefill of {prefill_ms:.0f} ms"
            )


if __name__ == "__main__":
    typer.run(main)
