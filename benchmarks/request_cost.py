"""The proxy's CPU time for one request, in all its processes and threads, with a worker that computes nothing.

python benchmarks/request_cost.py [--tokens N] [--requests N] [--clients N] [--rate R] [--kind K] [--proxy-processes N]

Each client keeps one connection, and streams one answer of two tokens at a time. No two calls' prompts share a start,
so the time includes following the worker's cache as it takes their blocks in. --rate holds the clients to so many
requests a second. At the end, it prints the proxy's bottleneck verdict. The kinds of prompt are:

    ids    token ids
    text   random words, each of one token
    chat   a fifth turn of such words: the proxy has seen the first four, and the last answer and question are new
    prose  Python's language reference, as far as it goes
    code   Python's standard library
"""

import asyncio
import contextlib
import itertools
import math
import random
import sys
import sysconfig
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from typing import Any

import aiohttp
import orjson
import psutil
import typer
import uvloop
from tokenizers import Tokenizer

from harness.cluster import cpu_s, is_worker_process, serving_with_worker
from harness.idle_worker import idle_worker_flags, run_idle_worker
from harness.models import real_tokenizer_model

CHAT_MESSAGES = 10  # a system message, four questions with their answers, and a fifth question
TEMPLATE_TOKENS = 5  # that the template puts around a message
WARM_UP_SHARE = 0.1
STEP_MS = 10
_FIELDS = {"max_tokens": 2, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}


class Kind(StrEnum):
    """Each is a method of `Calls`."""

    IDS = "ids"
    TEXT = "text"
    CHAT = "chat"
    PROSE = "prose"
    CODE = "code"


@dataclass(frozen=True)
class Call:
    """A request to measure, and the one that its client has sent earlier, if any."""

    path: str
    body: bytes
    earlier_body: bytes | None = None


class Calls:
    """Makes the calls of each kind. The frequencies of the random words follow Zipf's law."""

    def __init__(self, model: Path, tokens: int) -> None:
        self._tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        self._tokens = tokens
        self._random = random.Random(0)
        vocab = self._tokenizer.get_vocab()
        self._word_ids = sorted(vocab[name] for name in vocab if name[0] == "Ġ" and _is_word(name[1:]))
        self._summed_weights = list(itertools.accumulate(1 / rank for rank in range(1, len(self._word_ids) + 1)))

    def ids(self, count: int) -> list[Call]:
        return [Call("/v1/completions", _body(prompt=self._ids(self._tokens))) for _ in range(count)]

    def text(self, count: int) -> list[Call]:
        return [Call("/v1/completions", _body(prompt=self._text(self._tokens))) for _ in range(count)]

    def chat(self, count: int) -> list[Call]:
        return [self._later_turn() for _ in range(count)]

    def prose(self, count: int) -> list[Call]:
        paragraphs = "\n\n".join(topics.values()).split("\n\n")
        distinct = dict.fromkeys(" ".join(paragraph.split()) for paragraph in paragraphs)
        return self._excerpts([f"{paragraph}\n\n" for paragraph in distinct], count)

    def code(self, count: int) -> list[Call]:
        paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        return self._excerpts((path.read_text() for path in paths), count)

    def _later_turn(self) -> Call:
        roles = ["system", *["user", "assistant"] * CHAT_MESSAGES][:CHAT_MESSAGES]
        length = self._tokens // CHAT_MESSAGES - TEMPLATE_TOKENS
        messages = [{"role": role, "content": self._text(length)} for role in roles]
        return Call("/v1/chat/completions", _body(messages=messages), _body(messages=messages[:-2]))

    def _excerpts(self, texts: Iterable[str], count: int) -> list[Call]:
        """Up to `count`, of which none repeats another."""
        all_ids = itertools.chain.from_iterable(self._tokenizer.encode(text).ids for text in texts)
        ids = list(itertools.islice(all_ids, count * self._tokens))
        starts = range(0, len(ids) - self._tokens + 1, self._tokens)
        prompts = [self._tokenizer.decode(ids[start : start + self._tokens]) for start in starts]
        return [Call("/v1/completions", _body(prompt=prompt)) for prompt in prompts]

    def _ids(self, length: int) -> list[int]:
        return self._random.choices(self._word_ids, cum_weights=self._summed_weights, k=length)

    def _text(self, length: int) -> str:
        return self._tokenizer.decode(self._ids(length))


def _is_word(text: str) -> bool:
    return text.isascii() and text.isalpha()


def _body(**fields: Any) -> bytes:
    return orjson.dumps(fields | _FIELDS)


async def post(client: aiohttp.ClientSession, path: str, body: bytes) -> int:
    """Returns the prompt's length, as the proxy has counted it."""
    async with client.post(path, data=body) as response:
        reply = await response.read()
    if b'"finish_reason":"length"' not in reply:
        sys.exit(f"A request failed: {reply[:500]!r}")
    usage_event = reply.split(b"data: ")[-2]
    return int(orjson.loads(usage_event)["usage"]["prompt_tokens"])


async def post_all(
    clients: Sequence[aiohttp.ClientSession], posts: Sequence[tuple[str, bytes]], rate: float = math.inf
) -> list[int]:
    """Deal the posts out to the clients, in the same way each time."""
    start_s = time.monotonic()
    lengths = []

    async def post_share(first: int) -> None:
        for index in range(first, len(posts), len(clients)):
            wait_s = start_s + index / rate - time.monotonic()
            if wait_s > 0:
                await asyncio.sleep(wait_s)
            lengths.append(await post(clients[first], *posts[index]))

    await asyncio.gather(*map(post_share, range(len(clients))))
    return lengths


async def measure(
    clients: Sequence[aiohttp.ClientSession], proxy: psutil.Process, calls: Sequence[Call], rate: float
) -> str:
    await post_all(clients, [(call.path, call.earlier_body) for call in calls if call.earlier_body])
    start_s = time.monotonic()
    start_cpu_s = cpu_s(proxy)
    start_own_cpu_s = cpu_s(proxy, with_children=False)
    lengths = await post_all(clients, [(call.path, call.body) for call in calls], rate)
    each_ms = 1e3 * (cpu_s(proxy) - start_cpu_s) / len(calls)
    reached = len(calls) / (time.monotonic() - start_s)
    own_ms = 1e3 * (cpu_s(proxy, with_children=False) - start_own_cpu_s) / len(calls)
    shared = f", {own_ms:.2f} ms of it in the coordinator" if proxy.children() else ""
    return f"{each_ms:.2f} ms a request of {fmean(lengths):,.0f} tokens{shared}, at {reached:,.0f} a second"


async def measure_each_kind(
    url: str, proxy: psutil.Process, calls_by_kind: dict[str, list[Call]], num_clients: int, rate: float
) -> None:
    async with contextlib.AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(aiohttp.ClientSession(url)) for _ in range(num_clients)]
        for kind, calls in calls_by_kind.items():
            num_warm_ups = 1 + int(WARM_UP_SHARE * len(calls))
            await measure(clients, proxy, calls[:num_warm_ups], rate)
            print(f"{kind}: {await measure(clients, proxy, calls[num_warm_ups:], rate)}", flush=True)


def main(
    tokens: int = 1000,
    requests: int = 1000,
    clients: int = 16,
    rate: float = math.inf,
    kind: Kind | None = None,
    proxy_processes: int = 1,
) -> None:
    flags = idle_worker_flags(
        step_ms=STEP_MS, streams=clients, batch_tokens=clients * tokens, max_model_len=tokens + 100
    )
    flags += ["--threads=1", f"--kv-blocks={max(clients * tokens // 8, 8192)}"]
    with (
        real_tokenizer_model() as model,
        serving_with_worker(__file__, model, *flags, proxy_processes=proxy_processes) as (client, proxy),
    ):
        calls = Calls(model, tokens)
        count = round(requests / (1 - WARM_UP_SHARE))
        calls_by_kind = {each.value: getattr(calls, each.value)(count) for each in ([kind] if kind else Kind)}
        uvloop.run(measure_each_kind(str(client.base_url), proxy, calls_by_kind, clients, rate))
        verdict = client.get("/cluster").json()["bottleneck"]
        print(f"The verdict, from {verdict['requests']:,} requests, is {verdict['cause']!r}: {verdict['text']}")


if __name__ == "__main__":
    if is_worker_process():
        run_idle_worker()
    else:
        typer.run(main)
