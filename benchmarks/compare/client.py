"""Sends a streamed completion to any OpenAI-compatible server, and times its tokens."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import aiohttp
import orjson

from harness.server_process import Failure
from pool_tuner.bench.client import Client, Dialect
from pool_tuner.workloads.workload import PromptSegment, Turn

_REQUEST_TIMEOUT_S = 600


@dataclass(frozen=True)
class Timing:
    """When a request was sent, and when each event with tokens came back."""

    sent_at_s: float
    arrivals_s: Sequence[float]

    @property
    def ttft_s(self) -> float:
        return self.arrivals_s[0] - self.sent_at_s

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals_s)]


class Completions:
    """The completions route of one server."""

    def __init__(self, client: Client) -> None:
        self._client = client

    async def complete(self, prompt: Sequence[int], output_len: int) -> Timing:
        """Raises `Failure` unless the server says that it gave exactly `output_len` tokens."""
        body = {
            "model": self._client.model,
            "prompt": prompt,
            "max_tokens": output_len,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        turn = Turn((PromptSegment(0, len(prompt)),), PromptSegment(0, output_len))
        outcome, answer = await self._client.send(turn, orjson.dumps(body))
        if outcome.error:
            raise Failure(outcome.error)
        given = answer.usage.get("completion_tokens")
        if given != output_len:
            raise Failure(f"an answer's usage has {given} tokens, not {output_len}")
        return Timing(outcome.sent_at, answer.times_s)


@contextlib.asynccontextmanager
async def connect(url: str, model: str) -> AsyncIterator[Completions]:
    # Each request has a new connection, as a server may close an idle one just as it is reused.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(total=_REQUEST_TIMEOUT_S)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        yield Completions(Client(session, f"{url}/v1", model, Dialect()))
