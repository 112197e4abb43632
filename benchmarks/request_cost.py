"""The proxy's CPU time for one request, in all its processes and threads, with a worker that computes nothing.

python benchmarks/request_cost.py [--tokens N] [--requests N] [--clients N] [--proxy-processes N]

Each client keeps one connection, and streams one answer of two tokens at a time. No two calls' prompts share a start,
so the time includes following the worker's cache as it takes their blocks in. The later turn is a chat's fifth: the
proxy has seen the first four, and the last answer and question are new.
"""

import asyncio
import contextlib
import itertools
import random
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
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


@dataclass(frozen=True)
class Call:
    """A request to measure, and the one that its client has sent earlier, if any."""

    path: str
    body: bytes
    earlier_body: bytes | None = None


class Calls:
    """Makes calls with prompts of random words. Each word is one token, and their frequencies follow Zipf's law."""

    def __init__(self, model: Path, tokens: int) -> None:
        self._tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        self._tokens = tokens
        self._random = random.Random(0)
        vocab = self._tokenizer.get_vocab()
        self._word_ids = sorted(vocab[name] for name in vocab if name[0] == "Ġ" and _is_word(name[1:]))
        self._summed_weights = list(itertools.accumulate(1 / rank for rank in range(1, len(self._word_ids) + 1)))

    def token_ids(self) -> Call:
        return Call("/v1/completions", _body(prompt=self._ids(self._tokens)))

    def text(self) -> Call:
        return Call("/v1/completions", _body(prompt=self._text(self._tokens)))

    def later_turn(self) -> Call:
        roles = ["system", *["user", "assistant"] * CHAT_MESSAGES][:CHAT_MESSAGES]
        length = self._tokens // CHAT_MESSAGES - TEMPLATE_TOKENS
        messages = [{"role": role, "content": self._text(length)} for role in roles]
        return Call("/v1/chat/completions", _body(messages=messages), _body(messages=messages[:-2]))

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


async def post_all(clients: Sequence[aiohttp.ClientSession], posts: Sequence[tuple[str, bytes]]) -> list[int]:
    """Deal the posts out to the clients, in the same way each time."""

    async def post_share(index: int) -> list[int]:
        return [await post(clients[index], path, body) for path, body in posts[index :: len(clients)]]

    shares = await asyncio.gather(*map(post_share, range(len(clients))))
    return [length for share in shares for length in share]


async def measure(clients: Sequence[aiohttp.ClientSession], proxy: psutil.Process, calls: Sequence[Call]) -> str:
    await post_all(clients, [(call.path, call.earlier_body) for call in calls if call.earlier_body])
    start_s = time.monotonic()
    start_cpu_s = cpu_s(proxy)
    start_own_cpu_s = cpu_s(proxy, with_children=False)
    lengths = await post_all(clients, [(call.path, call.body) for call in calls])
    each_ms = 1e3 * (cpu_s(proxy) - start_cpu_s) / len(calls)
    rate = len(calls) / (time.monotonic() - start_s)
    own_ms = 1e3 * (cpu_s(proxy, with_children=False) - start_own_cpu_s) / len(calls)
    shared = f", {own_ms:.2f} ms of it in the coordinator" if proxy.children() else ""
    return f"{each_ms:.2f} ms a request of {sum(lengths) / len(lengths):,.0f} tokens{shared}, at {rate:,.0f} a second"


async def measure_each_kind(url: str, proxy: psutil.Process, calls: Calls, requests: int, num_clients: int) -> None:
    kinds: dict[str, Callable[[], Call]] = {
        "Token ids": calls.token_ids,
        "Text": calls.text,
        "A chat's later turn": calls.later_turn,
    }
    async with contextlib.AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(aiohttp.ClientSession(url)) for _ in range(num_clients)]
        for name, make_call in kinds.items():
            await measure(clients, proxy, [make_call() for _ in range(1 + int(WARM_UP_SHARE * requests))])
            print(f"{name}: {await measure(clients, proxy, [make_call() for _ in range(requests)])}", flush=True)


def main(tokens: int = 1000, requests: int = 1000, clients: int = 16, proxy_processes: int = 1) -> None:
    flags = idle_worker_flags(
        step_ms=STEP_MS, streams=clients, batch_tokens=clients * tokens, max_model_len=tokens + 100
    )
    flags += ["--threads=1", f"--kv-blocks={max(clients * tokens // 8, 8192)}"]
    with (
        real_tokenizer_model() as model,
        serving_with_worker(__file__, model, *flags, proxy_processes=proxy_processes) as (client, proxy),
    ):
        uvloop.run(measure_each_kind(str(client.base_url), proxy, Calls(model, tokens), requests, clients))


if __name__ == "__main__":
    if is_worker_process():
        run_idle_worker()
    else:
        typer.run(main)
