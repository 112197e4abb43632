"""What one proxy process relays, from a worker that computes nothing.

python benchmarks/relay.py [--streams N] [--step-ms MS] [--tokens N]

The worker is the real one, but for its model: each step sleeps out its period and gives every stream a random token.
The rate and the proxy's CPU time are taken over an early and a late fifth of all the tokens.
"""

import asyncio
import json
import random
import sys
import time
from collections.abc import Sequence

import psutil
import typer
import uvloop

from harness.cluster import real_tokenizer_model, serving_from
from serving_core.rpc.sockets import allow_many_sockets


def idle_worker() -> None:
    from baton.cli.main import main
    from model_engine.runners.cpu import CpuRunner
    from serving_core.sampling import Token
    from serving_core.scheduling.outputs import Chunk

    step_s = float(sys.argv.pop(sys.argv.index("--quiet") + 1)) / 1e3

    def run(self: CpuRunner, chunks: Sequence[Chunk]) -> list[Token]:
        time.sleep(-time.monotonic() % step_s)
        return [Token(random.randrange(1000, 30000)) for chunk in chunks for _ in range(chunk.num_samples)]

    CpuRunner.run = run
    main()


class Reader(asyncio.Protocol):
    """It only counts events, so that the client leaves the cores to the server."""

    def __init__(self, request: bytes) -> None:
        self.events, self.is_whole, self.closed, self._request = 0, False, False, request

    def connection_made(self, transport: asyncio.Transport) -> None:
        transport.write(self._request)

    def data_received(self, data: bytes) -> None:
        self.events += data.count(b'"choices"')
        self.is_whole |= b'"finish_reason":"length"' in data

    def connection_lost(self, error: Exception | None) -> None:
        self.closed = True


async def measure(port: int, proxy: psutil.Process, streams: int, tokens: int) -> None:
    body = json.dumps({"prompt": "Hello", "max_tokens": tokens, "ignore_eos": True, "stream": True, "stop": "@@@@"})
    headers = f"Host: localhost\r\nConnection: close\r\nContent-Length: {len(body)}"
    request = f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n"
    readers = [Reader((request + body).encode()) for _ in range(streams)]
    for reader in readers:
        await asyncio.get_running_loop().create_connection(lambda reader=reader: reader, "127.0.0.1", port)

    async def mark(share: float) -> tuple[float, float, int]:
        while (count := sum(reader.events for reader in readers)) < share * streams * tokens:
            if all(reader.closed for reader in readers):
                sys.exit(f"The streams ended after only {count} events.")
            await asyncio.sleep(0.02)
        return time.monotonic(), sum(proxy.cpu_times()[:2]), count

    for first, last in ((0.1, 0.3), (0.7, 0.9)):
        start, end = await mark(first), await mark(last)
        seconds, cpu_s, count = (after - before for before, after in zip(start, end, strict=True))
        print(
            f"From {first:.0%} to {last:.0%}: {count / seconds:,.0f} a second. "
            f"The proxy takes {1e6 * cpu_s / count:.0f} µs each, "
            f"{cpu_s / seconds:.0%} of a core and {proxy.memory_info().rss / 1e6:.0f} MB"
        )
    await mark(1)
    print(f"{sum(reader.is_whole and reader.events == tokens for reader in readers)} of {streams} streams came whole")


def main(streams: int = 1000, step_ms: float = 80, tokens: int = 500) -> None:
    sizes = [f"--max-batch-size={streams}", f"--max-batch-tokens={4 * streams}", f"--max-model-len={tokens + 16}"]
    with (
        real_tokenizer_model() as model,
        serving_from(__file__, model, str(step_ms), "--load-format=dummy", "--threads=1", *sizes) as (client, proxy),
    ):
        allow_many_sockets()
        uvloop.run(measure(client.base_url.port, proxy, streams, tokens))


if __name__ == "__main__":
    idle_worker() if sys.argv[1:2] == ["unified"] else typer.run(main)
