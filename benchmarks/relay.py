"""What one proxy process relays, from a worker that computes nothing.

python benchmarks/relay.py [--streams N] [--step-ms MS] [--tokens N]

The worker is the real one, but for its model: each step sleeps out its period and gives every stream a random token.
The rate and the proxy's CPU time are taken over an early and a late fifth of all the tokens.
"""

import asyncio
import json
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

import psutil
import typer
import uvloop

from harness.cluster import is_worker_process, serving_with_worker
from harness.idle_worker import run_idle_worker
from harness.models import real_tokenizer_model
from serving_core.rpc.sockets import allow_many_sockets

MEASURED_SHARES = [(0.1, 0.3), (0.7, 0.9)]


class EventCounter(asyncio.Protocol):
    """A client of one stream. It only counts events, so that it leaves the cores to the server."""

    def __init__(self, request: bytes) -> None:
        self._request = request
        self.events = 0
        self.finished = False
        self.closed = False

    def connection_made(self, transport: asyncio.Transport) -> None:
        transport.write(self._request)

    def data_received(self, data: bytes) -> None:
        self.events += data.count(b'"choices"')
        if b'"finish_reason":"length"' in data:
            self.finished = True

    def connection_lost(self, error: Exception | None) -> None:
        self.closed = True


@dataclass(frozen=True)
class Reading:
    """The running totals at one moment."""

    at_s: float
    proxy_cpu_s: float
    events: int


def http_request(tokens: int) -> bytes:
    # The stop string never matches. It is there so that the proxy has to look for one.
    fields = {"prompt": "Hello", "max_tokens": tokens, "ignore_eos": True, "stream": True, "stop": "@@@@"}
    body = json.dumps(fields)
    headers = f"Host: localhost\r\nConnection: close\r\nContent-Length: {len(body)}"
    return f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode()


async def wait_for_events(counters: Sequence[EventCounter], wanted: float, proxy: psutil.Process) -> Reading:
    while True:
        events = sum(counter.events for counter in counters)
        if events >= wanted:
            cpu = proxy.cpu_times()
            return Reading(time.monotonic(), cpu.user + cpu.system, events)
        if all(counter.closed for counter in counters):
            sys.exit(f"The streams ended after only {events} events.")
        await asyncio.sleep(0.02)


async def measure(port: int, proxy: psutil.Process, streams: int, tokens: int) -> None:
    loop = asyncio.get_running_loop()
    request = http_request(tokens)
    counters = []
    for _ in range(streams):
        _, counter = await loop.create_connection(lambda: EventCounter(request), "127.0.0.1", port)
        counters.append(counter)

    all_events = streams * tokens
    for first_share, last_share in MEASURED_SHARES:
        start = await wait_for_events(counters, first_share * all_events, proxy)
        end = await wait_for_events(counters, last_share * all_events, proxy)
        elapsed_s = end.at_s - start.at_s
        cpu_s = end.proxy_cpu_s - start.proxy_cpu_s
        events = end.events - start.events
        print(
            f"From {first_share:.0%} to {last_share:.0%}: {events / elapsed_s:,.0f} a second. "
            f"The proxy takes {1e6 * cpu_s / events:.0f} µs each, "
            f"{cpu_s / elapsed_s:.0%} of a core and {proxy.memory_info().rss / 1e6:.0f} MB"
        )

    await wait_for_events(counters, all_events, proxy)
    whole = [counter for counter in counters if counter.finished and counter.events == tokens]
    print(f"{len(whole)} of {streams} streams came whole")


def main(streams: int = 1000, step_ms: float = 80, tokens: int = 500) -> None:
    flags = [
        f"--step-ms={step_ms}",
        "--load-format=dummy",
        "--threads=1",
        f"--max-batch-size={streams}",
        f"--max-batch-tokens={4 * streams}",
        f"--max-model-len={tokens + 16}",
    ]
    with real_tokenizer_model() as model, serving_with_worker(__file__, model, *flags) as (client, proxy):
        allow_many_sockets()
        uvloop.run(measure(client.base_url.port, proxy, streams, tokens))


if __name__ == "__main__":
    if is_worker_process():
        run_idle_worker()
    else:
        typer.run(main)
