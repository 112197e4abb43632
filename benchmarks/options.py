"""Each opt-in flag against a server without it.

python benchmarks/options.py [MODEL] [--only speculate|quantize|four-bit|kv|offload]... [--split] [--rounds N]

The two servers run side by side and take turns, so that the machine's changing pace reaches both alike.
"""

import contextlib
import random
import statistics
import sys
import textwrap
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import httpx
import typer

from baton.settings import DEFAULT_MODEL
from harness.cluster import list_workers, serving, stream_events
from model_engine.loading.download import locate

Body = dict[str, Any]

TOPICS = ["the sea", "a robot", "an old town", "bread", "a long winter", "two friends", "the moon", "a garden"]
PASSAGES = ["assert", "break", "continue", "del", "global", "import", "return", "while"]


@dataclass(frozen=True)
class Pair:
    """Clients of two servers that differ in one option."""

    plain: httpx.Client
    with_option: httpx.Client


@dataclass(frozen=True)
class Setup:
    """What every comparison shares."""

    model: str
    flags: Sequence[str]
    rounds: int

    def start_pair(self, option: str, *shared_flags: str) -> contextlib.AbstractContextManager[Pair]:
        return self.start_beside(self.model, [option], shared_flags)

    @contextlib.contextmanager
    def start_beside(self, model: str, options: Sequence[str] = (), shared_flags: Sequence[str] = ()) -> Iterator[Pair]:
        """The plain server, and one of this model with these options."""
        flags = [*self.flags, *shared_flags]
        with (
            serving(self.model, *flags) as (plain, _),
            serving(model, *flags, *options) as (with_option, _),
        ):
            yield Pair(plain, with_option)


@dataclass(frozen=True)
class RoundResult:
    """Each answer's tokens, and the rate from the round's first token to its last."""

    answers: list[list[int]]
    tokens_per_s: float


def quotation(number: int) -> Body:
    """A passage of Python's reference, to be copied out. Its first words are given, as a small model needs."""
    section = topics[PASSAGES[number % len(PASSAGES)]]
    after_heading = section.split("\n\n", 2)[2]
    passage = textwrap.shorten(after_heading, 700, placeholder="")
    return {
        "messages": [
            {"role": "user", "content": f"{passage}\n\nRepeat the text above word for word."},
            {"role": "assistant", "content": " ".join(passage.split()[:4])},
        ],
        "continue_final_message": True,
        "add_generation_prompt": False,
        "max_tokens": 96,
        "temperature": 0,
    }


def story(number: int, temperature: float = 1.0, max_tokens: int = 128) -> Body:
    topic = TOPICS[number % len(TOPICS)]
    return {
        "messages": [{"role": "user", "content": f"Write a story about {topic}."}],
        "max_tokens": max_tokens,
        "temperature": temperature,
        "seed": number,
        "ignore_eos": True,
    }


def story_rounds(rounds: int, *, at_once: int = 1, temperature: float = 1.0, max_tokens: int = 128) -> list[list[Body]]:
    bodies = [story(number, temperature, max_tokens) for number in range(rounds * at_once)]
    return [bodies[start : start + at_once] for start in range(0, len(bodies), at_once)]


def run_round(client: httpx.Client, bodies: Sequence[Body]) -> RoundResult:
    """Sends all the requests at once."""
    arrivals_s = []

    def read_answer(body: Body) -> list[int]:
        tokens = []
        streamed = body | {"stream": True, "return_token_ids": True}
        for event in stream_events(client, "/v1/chat/completions", streamed):
            tokens += event["choices"][0]["token_ids"]
            arrivals_s.append(time.monotonic())
        return tokens

    with ThreadPoolExecutor(len(bodies)) as pool:
        answers = list(pool.map(read_answer, bodies))
    tokens_after_first = sum(map(len, answers)) - 1
    return RoundResult(answers, tokens_after_first / (max(arrivals_s) - min(arrivals_s)))


def compare_rates(name: str, pair: Pair, rounds: Sequence[list[Body]], *, same_tokens: bool) -> None:
    plain_rates = []
    option_rates = []
    for number, bodies in enumerate(rounds):
        if number % 2:  # so that neither server always goes first
            plain = run_round(pair.plain, bodies)
            with_option = run_round(pair.with_option, bodies)
        else:
            with_option = run_round(pair.with_option, bodies)
            plain = run_round(pair.plain, bodies)
        if same_tokens and plain.answers != with_option.answers:
            sys.exit(f"{name}: the tokens differ")
        plain_rates.append(plain.tokens_per_s)
        option_rates.append(with_option.tokens_per_s)

    ratios = [rate / plain_rate for plain_rate, rate in zip(plain_rates, option_rates, strict=True)]
    print(
        f"{name}: {statistics.median(plain_rates):.0f} to {statistics.median(option_rates):.0f} tokens/s; "
        f"a median of {statistics.median(ratios):.2f} times, from {min(ratios):.2f} to {max(ratios):.2f}"
    )


def total_of(client: httpx.Client, counter: str) -> int:
    return sum(worker[counter] for worker in list_workers(client))


def speculate(setup: Setup) -> None:
    workloads = {
        "Quoting": [[quotation(number)] for number in range(setup.rounds)],
        "Stories, greedy": story_rounds(setup.rounds, temperature=0),
        "Stories, sampled": story_rounds(setup.rounds),
        "Noise, at temperature 2": story_rounds(setup.rounds, temperature=2),
        "4 stories at once": story_rounds(setup.rounds, at_once=4, max_tokens=64),
        "32 at once": story_rounds(setup.rounds, at_once=32, max_tokens=32),
    }
    with setup.start_pair("--speculate=ngram") as pair:
        for name, rounds in workloads.items():
            drafted_before = total_of(pair.with_option, "drafted_tokens")
            accepted_before = total_of(pair.with_option, "accepted_tokens")
            compare_rates(name, pair, rounds, same_tokens=True)
            drafted = total_of(pair.with_option, "drafted_tokens") - drafted_before
            accepted = total_of(pair.with_option, "accepted_tokens") - accepted_before
            print(f"  {accepted} of {drafted} drafts were right")


def quantize(setup: Setup) -> None:
    rounds = story_rounds(setup.rounds, temperature=0)
    for code in ("fp8", "int8"):
        with setup.start_pair(f"--quantize={code}") as pair:
            compare_rates(f"{code} weights, one stream", pair, rounds, same_tokens=False)


def four_bit(setup: Setup) -> None:
    from harness.four_bit import four_bit_copy  # it imports torch, which no other comparison needs

    rounds = story_rounds(setup.rounds, temperature=0)
    with four_bit_copy(locate(setup.model)) as folder:
        for name, options in {"4-bit weights": [], "4-bit weights with an int8 head": ["--quantize=int8"]}.items():
            with setup.start_beside(str(folder), options) as pair:
                compare_rates(f"{name}, one stream", pair, rounds, same_tokens=False)


def eight_bit_kv(setup: Setup) -> None:
    rounds = story_rounds(setup.rounds, temperature=0)
    for kv_dtype in ("fp8", "int8"):
        with setup.start_pair(f"--kv-dtype={kv_dtype}") as pair:
            compare_rates(f"{kv_dtype} KV, one stream", pair, rounds, same_tokens=False)
            plain_bytes = list_workers(pair.plain)[0]["block_bytes"]
            small_bytes = list_workers(pair.with_option)[0]["block_bytes"]
            print(f"A block: {plain_bytes:,} to {small_bytes:,} bytes, {small_bytes / plain_bytes:.1%}")


def offload(setup: Setup) -> None:
    with setup.start_pair("--kv-offload-gb=0.5", "--kv-blocks=64") as pair:
        time_evicted_prompts("Recomputed", pair.plain, setup.rounds)
        time_evicted_prompts("Offloaded", pair.with_option, setup.rounds)


def time_evicted_prompts(name: str, client: httpx.Client, rounds: int) -> None:
    """Two prompts take turns. The pool holds only one, so each evicts the other."""
    prompts = [random.Random(seed).choices(range(1000, 30000), k=1000) for seed in range(2)]
    bodies = [{"prompt": prompt, "max_tokens": 1} for prompt in prompts]
    for body in bodies:
        client.post("/v1/completions", json=body).raise_for_status()

    times_ms = []
    cached_tokens = []
    for turn in range(rounds):
        start_s = time.monotonic()
        reply = client.post("/v1/completions", json=bodies[turn % 2]).json()
        times_ms.append(1e3 * (time.monotonic() - start_s))
        cached_tokens.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
    median_ms = statistics.median(times_ms)
    print(f"{name}: {median_ms:.0f} ms for 1,000 tokens, {min(cached_tokens)} of them cached")


COMPARISONS = {
    "speculate": speculate,
    "quantize": quantize,
    "four-bit": four_bit,
    "kv": eight_bit_kv,
    "offload": offload,
}


def main(
    model: str = typer.Argument(DEFAULT_MODEL),
    only: list[str] | None = None,
    split: bool = False,
    rounds: int = 8,
) -> None:
    for name in only or []:
        if name not in COMPARISONS:
            raise typer.BadParameter(f"--only {name} is none of {', '.join(COMPARISONS)}.")
    layout = "--split=always" if split else "--unified=1"
    setup = Setup(model, ["--memory-fraction=0.1", layout], rounds)
    for name, comparison in COMPARISONS.items():
        if not only or name in only:
            comparison(setup)


if __name__ == "__main__":
    typer.run(main)
