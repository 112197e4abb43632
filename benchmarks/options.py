"""Each opt-in flag against a server without it.

python benchmarks/options.py [MODEL] [--only speculate|quantize|kv|offload]... [--split] [--rounds N]

The two servers run side by side and take turns, so that the machine's changing pace reaches both alike.
"""

import contextlib
import json
import random
import statistics
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics
from typing import Any

import httpx
import typer

from baton.settings import DEFAULT_MODEL
from harness.cluster import serving

Ask = dict[str, Any]
Pair = Callable[..., contextlib.AbstractContextManager[list[httpx.Client]]]

TOPICS = ["the sea", "a robot", "an old town", "bread", "a long winter", "two friends", "the moon", "a garden"]
PASSAGES = ["assert", "break", "continue", "del", "global", "import", "return", "while"]


def chat(text: str, **fields: Any) -> Ask:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 128, "temperature": 0} | fields


def quoting(n: int) -> Ask:
    """A passage of Python's reference, to be copied out. Its first words are given, as a small model needs."""
    passage = textwrap.shorten(topics[PASSAGES[n % len(PASSAGES)]].split("\n\n", 2)[2], 700, placeholder="")
    ask = chat(f"{passage}\n\nRepeat the text above word for word.", continue_final_message=True)
    ask["messages"].append({"role": "assistant", "content": " ".join(passage.split()[:4])})
    return ask | {"add_generation_prompt": False, "max_tokens": 96}


def story(n: int, temperature: float = 1.0) -> Ask:
    return chat(f"Write a story about {TOPICS[n % len(TOPICS)]}.", temperature=temperature, seed=n, ignore_eos=True)


def stream(client: httpx.Client, ask: Ask) -> tuple[list[int], float, float]:
    """Its tokens, and the times of the first and the last."""
    tokens, times_s = [], []
    with client.stream("POST", "/v1/chat/completions", json=ask | {"stream": True, "return_token_ids": True}) as reply:
        for line in reply.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                tokens += json.loads(line[6:])["choices"][0]["token_ids"]
                times_s.append(time.monotonic())
    return tokens, times_s[0], times_s[-1]


def compare(name: str, clients: Sequence[httpx.Client], rounds: Sequence[list[Ask]], *, same_tokens: bool) -> None:
    """Each round's requests go at once. A rate is from the round's first token to its last."""
    rates: list[list[float]] = [[], []]
    for number, asks in enumerate(rounds):
        answers = []
        for side in (0, 1) if number % 2 else (1, 0):
            with ThreadPoolExecutor(len(asks)) as pool:
                tokens, firsts, lasts = zip(*pool.map(stream, [clients[side]] * len(asks), asks), strict=True)
            rates[side].append((sum(map(len, tokens)) - 1) / (max(lasts) - min(firsts)))
            answers.append(tokens)
        if same_tokens and answers[0] != answers[1]:
            sys.exit(f"{name}: the tokens differ")
    ratios = [ours / plain for plain, ours in zip(*rates, strict=True)]
    print(
        f"{name}: {statistics.median(rates[0]):.0f} to {statistics.median(rates[1]):.0f} tokens/s; a median of "
        f"{statistics.median(ratios):.2f} times, from {min(ratios):.2f} to {max(ratios):.2f}"
    )


def guesses(client: httpx.Client) -> list[int]:
    workers = client.get("/cluster").json()["workers"]
    return [sum(worker[count] for worker in workers) for count in ("drafted_tokens", "accepted_tokens")]


def speculate(pair: Pair, rounds: int) -> None:
    with pair(["--speculate=ngram"]) as clients:
        for name, asks in {
            "Quoting": [[quoting(n)] for n in range(rounds)],
            "Stories, greedy": [[story(n, 0)] for n in range(rounds)],
            "Stories, sampled": [[story(n)] for n in range(rounds)],
            "Noise, at temperature 2": [[story(n, 2)] for n in range(rounds)],
            "4 stories at once": [[story(4 * n + i) | {"max_tokens": 64} for i in range(4)] for n in range(rounds)],
            "32 at once": [[story(32 * n + i) | {"max_tokens": 32} for i in range(32)] for n in range(rounds)],
        }.items():
            before = guesses(clients[1])
            compare(name, clients, asks, same_tokens=True)
            drafted, accepted = (now - then for now, then in zip(guesses(clients[1]), before, strict=True))
            print(f"  {accepted} of {drafted} drafts were right")


def quantize(pair: Pair, rounds: int) -> None:
    with pair(["--quantize=int8"]) as clients:
        compare("int8 weights, one stream", clients, [[story(n, 0)] for n in range(rounds)], same_tokens=False)


def kv(pair: Pair, rounds: int) -> None:
    with pair(["--kv-dtype=int8"]) as clients:
        compare("int8 KV, one stream", clients, [[story(n, 0)] for n in range(rounds)], same_tokens=False)
        plain, ours = (client.get("/cluster").json()["workers"][0]["block_bytes"] for client in clients)
        print(f"A block: {plain:,} to {ours:,} bytes, {ours / plain:.1%}")


def offload(pair: Pair, rounds: int) -> None:
    """The pool holds one of the two prompts, which take turns."""
    prompts = [random.Random(seed).choices(range(1000, 30000), k=1000) for seed in range(2)]
    with pair(["--kv-offload-gb=0.5"], both=["--kv-blocks=64"]) as clients:
        for name, client in zip(("Recomputed", "Offloaded"), clients, strict=True):
            times_ms, cached = [], []
            for turn in range(2 + rounds):
                start_s = time.monotonic()
                reply = client.post("/v1/completions", json={"prompt": prompts[turn % 2], "max_tokens": 1}).json()
                times_ms.append(1e3 * (time.monotonic() - start_s))
                cached.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
            print(
                f"{name}: {statistics.median(times_ms[2:]):.0f} ms for 1,000 tokens, {min(cached[2:])} of them cached"
            )


def main(
    model: str = typer.Argument(DEFAULT_MODEL), only: list[str] | None = None, split: bool = False, rounds: int = 8
) -> None:
    layout = ["--memory-fraction=0.1", "--split=always" if split else "--unified=1"]

    @contextlib.contextmanager
    def pair(flags: Sequence[str], both: Sequence[str] = ()) -> Iterator[list[httpx.Client]]:
        with serving(model, *layout, *both) as (plain, _), serving(model, *layout, *both, *flags) as (ours, _):
            yield [plain, ours]

    for part in (speculate, quantize, kv, offload):
        if not only or part.__name__ in only:
            part(pair, rounds)


if __name__ == "__main__":
    typer.run(main)
