"""`--speculate draft` against a server without it, and the two ways for a decode worker to get the draft model's KV.

python benchmarks/draft_model.py [MODEL] [--draft MODEL] [--draft-quantize int8] [--only WORKLOAD|kv]... [--rounds N]

The two servers take turns. A rate is over all rounds, from each one's first token to its last, so it includes the time
in which the draft model computes the prompt, and every probe.
"""

import random
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import httpx
import typer

from baton.settings import DEFAULT_MODEL
from harness.cluster import serving, stream_events
from options import Body, quotation, run_round, story, total_of

FUNCTIONS = ["sorts a list by insertion", "tests whether a number is prime", "counts the words in a file"]
FLAGS = ["--memory-fraction=0.1"]


def code(number: int) -> Body:
    task = f"Write a Python function that {FUNCTIONS[number % len(FUNCTIONS)]}."
    return {"messages": [{"role": "user", "content": task}], "temperature": 0}


WORKLOADS: dict[str, Callable[[int], list[Body]]] = {
    "code": lambda number: [code(number)],
    "quoting": lambda number: [quotation(number)],
    "story": lambda number: [story(number, temperature=0)],
    "sampled": lambda number: [story(number, temperature=0.7)],
    "noise": lambda number: [story(number, temperature=2)],  # where nearly every draft misses
    "batch": lambda number: [story(16 * number + index, temperature=0.7) for index in range(16)],
}


def compare(name: str, plain: httpx.Client, drafting: httpx.Client, rounds: Sequence[list[Body]]) -> None:
    drafted_before = total_of(drafting, "drafted_tokens")
    accepted_before = total_of(drafting, "accepted_tokens")
    rates: dict[httpx.Client, list[float]] = {plain: [], drafting: []}
    for number, bodies in enumerate(rounds):
        order = (plain, drafting) if number % 2 else (drafting, plain)
        results = {client: run_round(client, bodies) for client in order}
        if results[plain].answers != results[drafting].answers:
            sys.exit(f"{name}: the tokens differ")
        for client, result in results.items():
            rates[client].append(result.tokens_per_s)

    plain_rate = statistics.harmonic_mean(rates[plain])
    rate = statistics.harmonic_mean(rates[drafting])
    ratios = [own / theirs for own, theirs in zip(rates[drafting], rates[plain], strict=True)]
    drafted = total_of(drafting, "drafted_tokens") - drafted_before
    accepted = total_of(drafting, "accepted_tokens") - accepted_before
    print(
        f"{name}: {plain_rate:.1f} to {rate:.1f} tokens/s, {rate / plain_rate:.3f} times "
        f"(rounds from {min(ratios):.2f} to {max(ratios):.2f}); {accepted} of {drafted} drafts were right",
        flush=True,
    )


def token_times_ms(client: httpx.Client, seed: int, prompt_tokens: int) -> list[float]:
    """When each token of a short answer to a new prompt comes. The prompt repeats itself, so drafts hit."""
    phrase = random.Random(seed).choices(range(1000, 30000), k=12)
    prompt = (phrase * prompt_tokens)[:prompt_tokens]
    body = {"prompt": prompt, "max_tokens": 6, "temperature": 0, "stream": True, "return_token_ids": True}
    start_s = time.monotonic()
    times_ms = []
    for event in stream_events(client, "/v1/completions", body | {"ignore_eos": True}):
        times_ms += [1e3 * (time.monotonic() - start_s)] * len(event["choices"][0]["token_ids"])
    return times_ms


def compare_kv_routes(model: str, draft: str, quantize: str, rounds: int, prompt_tokens: int) -> None:
    """Served split by itself, the draft model shows what its KV takes to compute, and what to hand off."""
    with serving(draft, *FLAGS, "--split=always", f"--quantize={quantize}") as (client, _):
        answers = [token_times_ms(client, seed, prompt_tokens) for seed in range(rounds)]
    compute_ms = statistics.median(times[0] for times in answers)
    transfer_ms = max(0.0, statistics.median((times[1] - times[0]) - (times[2] - times[1]) for times in answers))

    with serving(model, *FLAGS, "--split=always", *draft_flags(draft, quantize)) as (client, _):
        answers = [token_times_ms(client, seed, prompt_tokens) for seed in range(rounds)]
        accepted = total_of(client, "accepted_tokens")
    first_ms = statistics.median(times[0] for times in answers)
    print(f"{prompt_tokens} tokens: the target's first token comes after {first_ms:.0f} ms")
    print(f"Handed off, the draft model's KV would come {compute_ms:.0f} + {transfer_ms:.0f} ms after that")
    print(f"Rebuilt, it is there {first_ms - compute_ms:.0f} ms before that")
    print(f"{accepted} of the {4 * rounds} tokens that could be drafts were accepted ones")


def draft_flags(draft: str, quantize: str) -> list[str]:
    return ["--speculate=draft", f"--draft-model={draft}", f"--draft-quantize={quantize}"]


def main(
    model: str = typer.Argument("HuggingFaceTB/SmolLM2-1.7B-Instruct"),
    draft: str = DEFAULT_MODEL,
    draft_quantize: str = "none",
    only: list[str] | None = None,
    rounds: int = 6,
    answer_tokens: int = 64,
    prompt_tokens: int = 500,
) -> None:
    names = only or [*WORKLOADS, "kv"]
    for name in names:
        if name not in [*WORKLOADS, "kv"]:
            raise typer.BadParameter(f"--only {name} is none of {', '.join(WORKLOADS)}, kv.")
    workloads = [name for name in names if name in WORKLOADS]
    if workloads:
        with (
            serving(model, *FLAGS, "--unified=1") as (plain, _),
            serving(model, *FLAGS, "--unified=1", *draft_flags(draft, draft_quantize)) as (drafting, _),
        ):
            length = {"max_tokens": answer_tokens, "ignore_eos": True}
            for name in workloads:
                bodies = [[body | length for body in WORKLOADS[name](number)] for number in range(rounds)]
                compare(name, plain, drafting, bodies)
    if "kv" in names:
        compare_kv_routes(model, draft, draft_quantize, rounds, prompt_tokens)


if __name__ == "__main__":
    typer.run(main)
