"""Sends streamed requests from several processes, so that the client does not limit a server at 256 streams."""

import asyncio
import multiprocessing
import os
import random
import signal
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import aiohttp
import orjson

from harness.server_process import Failure
from pool_tuner.bench.client import Client, Dialect, TimedResponse
from pool_tuner.workloads.workload import PromptSegment, Turn

MODEL_NAME = "raced"
_PROMPT_TOKENS = range(1000, 30000)  # none is special
_MOST_PROCESSES = 8
_LEAD_S = 0.005  # for each process, so that all have their requests before any sends


class Request(NamedTuple):
    """A request for `output_len` tokens after a random prompt. It is sent `at_s` after the first."""

    input_len: int
    output_len: int
    fields: Mapping[str, Any]
    at_s: float = 0.0


class Arrival(NamedTuple):
    """An event of a stream, and how many tokens had come by then. A server may put several in one event."""

    at_s: float
    tokens: int


@dataclass(frozen=True)
class Stream:
    """A whole answer, timed by the monotonic clock, which all processes share."""

    sent_at_s: float
    arrivals: Sequence[Arrival]
    route: dict[str, Any] | None  # only Baton tells it

    @property
    def ttft_s(self) -> float:
        return self.arrivals[0].at_s - self.sent_at_s


@dataclass(frozen=True)
class Run:
    """The streams of requests that were sent together."""

    streams: Sequence[Stream]
    client_load: float  # the share of a core that the busiest sending process used


class Traffic:
    """A pool of processes that send requests."""

    def __init__(self) -> None:
        self._processes = max(1, min(_MOST_PROCESSES, len(os.sched_getaffinity(0)) // 2))
        self._pool = multiprocessing.get_context("fork").Pool(self._processes, _leave_signals_to_the_parent)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.terminate()
        self._pool.join()

    def send(self, url: str, requests: Sequence[Request], deadline_s: float) -> Run:
        """Raises `Failure` unless every request gets all its tokens by the deadline."""
        jobs = [(request, _body(request)) for request in requests]
        count = min(self._processes, len(jobs))
        start_s = time.monotonic() + count * _LEAD_S
        shares = [(url, jobs[index::count], start_s, deadline_s) for index in range(count)]
        try:
            runs = self._pool.starmap_async(_send_share, shares, chunksize=1).get(deadline_s - start_s + 1)
        except multiprocessing.TimeoutError:
            raise Failure("a process of the client did not answer in time") from None
        return Run([stream for run in runs for stream in run.streams], max(run.client_load for run in runs))


@dataclass(frozen=True)
class _CountingClient(Client):
    """The client of one request. It also notes how many tokens each event had."""

    arrivals: list[Arrival] = field(default_factory=list)

    def _take(self, event: dict[str, Any], at_s: float, answer: TimedResponse) -> None:
        before = len(answer.ids)
        super()._take(event, at_s, answer)
        if len(answer.ids) > before:
            self.arrivals.append(Arrival(at_s, len(answer.ids)))


def _leave_signals_to_the_parent() -> None:
    """A pool cannot be ended once a signal to the whole group has killed the process that holds its queue's lock."""
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _body(request: Request) -> bytes:
    body = {
        "model": MODEL_NAME,
        "prompt": random.choices(_PROMPT_TOKENS, k=request.input_len),  # new each time, so that no cache has it
        "max_tokens": request.output_len,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "return_token_ids": True,
    }
    return orjson.dumps(body | dict(request.fields))


def _send_share(url: str, jobs: Sequence[tuple[Request, bytes]], start_s: float, deadline_s: float) -> Run:
    async def send_one(session: aiohttp.ClientSession, request: Request, body: bytes) -> Stream:
        client = _CountingClient(session, f"{url}/v1", MODEL_NAME, Dialect())
        turn = Turn((PromptSegment(0, request.input_len),), PromptSegment(0, request.output_len))
        await asyncio.sleep(start_s + request.at_s - time.monotonic())
        outcome, answer = await client.send(turn, body)
        if outcome.error:
            raise Failure(outcome.error)
        if len(answer.ids) != request.output_len:
            raise Failure(f"an answer had {len(answer.ids)} tokens, not {request.output_len}")
        return Stream(outcome.sent_at, client.arrivals, answer.route)

    async def send_all() -> list[Stream]:
        connector = aiohttp.TCPConnector(limit=0)
        async with (
            asyncio.timeout(deadline_s - time.monotonic()),
            aiohttp.ClientSession(connector=connector) as session,
            asyncio.TaskGroup() as group,
        ):
            tasks = [group.create_task(send_one(session, *job)) for job in jobs]
        return [task.result() for task in tasks]

    cpu_before_s = time.process_time()
    try:
        streams = asyncio.run(send_all())
    except TimeoutError:
        raise Failure(f"its answers did not come within {deadline_s - start_s:.0f} s") from None
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return Run(streams, (time.process_time() - cpu_before_s) / (time.monotonic() - start_s))
