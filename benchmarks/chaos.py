"""Streams from 2 prefill and 2 decode workers while a seeded random fault strikes every few seconds.

python benchmarks/chaos.py [--requests N] [--seed N] [--every SECONDS] [--split always|auto] [--fault NAME]...

Every answer's tokens and logprobs must equal those of an undisturbed run. It exits with 1 on a failed request, a wrong
token, a leaked block or memory that grows. The seed fixes the requests and the faults' order, but not their timing.
It also times how long a frozen worker stays in rotation, and a role change.
"""

import contextlib
import itertools
import json
import random
import signal
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated, Any

import httpx
import psutil
import redis
import typer

from harness.cluster import Redis, serving, tiny_model

FAULTS = ["kill", "freeze", "terminate", "drain", "role", "redis-restart", "redis-freeze", "redis-flush"]
USERS, KINDS = 6, 60
FREEZE_S = 8.0
GROWTH_BYTES = 30_000_000  # allowed, from the end of the first quarter on


@dataclass(frozen=True)
class Outcome:
    choices: dict[int, list[Any]]
    migrations: int
    pause_s: float  # the longest wait for a token...
    paused_at: float  # ...and when it began


def make_asks(rng: random.Random, kinds: int) -> list[dict[str, Any]]:
    prefixes = [rng.choices(range(512), k=rng.randrange(300, 1500)) for _ in range(5)]
    extras = [{}, {"temperature": 0}, {"n": 3}, {"frequency_penalty": 1, "repetition_penalty": 1.2}, {"top_p": 0.8}]
    fixed = {"logprobs": 0, "stream": True, "return_token_ids": True}
    return [
        {"prompt": rng.choice(prefixes) + rng.choices(range(512), k=rng.randrange(1, 300)), "seed": kind}
        | {"max_tokens": rng.randrange(1, 200)}
        | rng.choice(extras)
        | fixed
        for kind in range(kinds)
    ]


def stream(client: httpx.Client, ask: dict[str, Any]) -> Outcome:
    choices, times_s = defaultdict[int, list[Any]](list), [time.monotonic()]
    with client.stream("POST", "/v1/completions", json=ask) as response:
        response.raise_for_status()
        for event in (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")):
            if "error" in event:
                raise RuntimeError(event["error"]["message"])
            (piece,) = event["choices"]
            choices[piece["index"]].append(
                (piece["token_ids"], piece["logprobs"]["token_logprobs"], piece["finish_reason"])
            )
            times_s.append(time.monotonic())
    return Outcome(choices, event["baton"]["migrations"], *max((b - a, a) for a, b in itertools.pairwise(times_s)))


@contextlib.contextmanager
def frozen(process: psutil.Process) -> Iterator[None]:
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def ready_workers(client: httpx.Client) -> list[dict[str, Any]]:
    return [worker for worker in client.get("/cluster").json()["workers"] if worker["state"] == "ready"]


@contextlib.contextmanager
def timed(name: str, longest_ms: Counter[str]) -> Iterator[None]:
    start_s = time.monotonic()
    yield
    longest_ms[name] = max(longest_ms[name], round(1e3 * (time.monotonic() - start_s)))


def strike(
    fault: str, client: httpx.Client, directory: Redis, rng: random.Random, done: threading.Event, took_ms: Counter[str]
) -> bool:
    """False if it must wait: `up` has to restart a worker first, or the next fault might leave none."""
    ready = ready_workers(client)
    if len(ready) < (4 if fault.startswith("redis") else 3):
        return False
    worker = rng.choice(sorted(ready, key=lambda worker: worker["id"]))
    route, process = f"/cluster/workers/{worker['id']}", psutil.Process(worker["pid"])
    match fault:
        case "kill" | "terminate":
            process.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
        case "drain":
            client.post(f"{route}/drain").raise_for_status()
        case "role":
            for role in ("decode" if worker["role"] == "prefill" else "prefill", worker["role"]):
                with timed("a role change", took_ms):
                    client.post(f"{route}/role", json={"role": role}).raise_for_status()
                done.wait(1)
        case "freeze":
            with frozen(process), timed("a frozen worker in rotation", took_ms):
                while worker["id"] in [each["id"] for each in ready_workers(client)]:
                    time.sleep(0.05)
        case "redis-freeze":
            with frozen(psutil.Process(directory.process.pid)):
                done.wait(FREEZE_S)
        case "redis-restart":
            directory.stop()
            done.wait(2)
            directory.start()
        case "redis-flush":
            redis.Redis.from_url(directory.url).flushall()
    return True


def leaked_blocks(client: httpx.Client) -> int:
    for _ in range(300):
        state = client.get("/cluster").json()
        if not (held := state["in_flight"] + sum(w["blocks_held"] for w in state["workers"] if w["state"] == "ready")):
            break
        time.sleep(0.1)
    return int(held)


def memory(proxy: psutil.Process) -> dict[int, int]:
    sizes = {}
    for process in [proxy, *proxy.children()]:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process is proxy or time.time() - process.create_time() > 30:  # else it is still filling its pool
                sizes[process.pid] = process.memory_info().rss
    return sizes


def main(
    requests: int = 2000,
    seed: int = 0,
    every: float = 3.0,
    split: str = "always",
    fault: Annotated[list[str] | None, typer.Option(help=f"Only these, of {', '.join(FAULTS)}.")] = None,
) -> None:
    rng, directory, done, struck = random.Random(seed), Redis(), threading.Event(), list[tuple[str, float, float]]()
    asks, faults, took_ms = make_asks(rng, min(KINDS, requests // 4 + 1)), fault or FAULTS, Counter[str]()
    turns = [(rng.randrange(len(asks)), str(rng.randrange(4))) for _ in range(requests)]
    flags = [
        "--prefill=2",
        "--decode=2",
        "--load-format=dummy",
        "--kv-blocks=600",
        "--drain-timeout=0.2",
        f"--split={split}",
    ]
    with contextlib.ExitStack() as stack:
        stack.callback(directory.stop)
        client, proxy = stack.enter_context(
            serving(stack.enter_context(tiny_model()), *flags, f"--redis={directory.url}")
        )
        pool = stack.enter_context(ThreadPoolExecutor(USERS + 1))
        expected = [outcome.choices for outcome in pool.map(lambda ask: stream(client, ask), asks)]

        def havoc() -> None:
            while True:
                for name in rng.sample(faults, len(faults)):
                    while not done.wait(every):
                        start_s = time.monotonic()
                        if strike(name, client, directory, rng, done, took_ms):
                            struck.append((name, start_s, time.monotonic()))
                            break
                    if done.is_set():
                        return

        trouble, counts, pauses, readings = pool.submit(havoc), Counter[str](), list[Outcome](), []
        futures = [pool.submit(stream, client, asks[kind] | {"cache_salt": salt}) for kind, salt in turns]
        for index, ((kind, _), future) in enumerate(zip(turns, futures, strict=True)):
            if error := future.exception():
                counts["failed"] += 1
                print(f"Request {index} failed: {error}", file=sys.stderr)
            else:
                pauses.append(outcome := future.result())
                counts.update(wrong=outcome.choices != expected[kind], migrated=outcome.migrations > 0)
            if index >= requests // 4 and index % 20 == 0:
                readings.append(memory(proxy))
        done.set()
        trouble.result()
        counts["leaked"] = leaked_blocks(client)
    growth = {pid: [r[pid] for r in readings if pid in r] for pid in {pid for reading in readings for pid in reading}}
    grown = max((sizes[-1] - sizes[0] for sizes in growth.values()), default=0)
    print(f"{requests} requests, {len(struck)} faults: {dict(Counter(name for name, _, _ in struck))}")
    print(", ".join(f"{int(counts[name])} {name}" for name in ("failed", "wrong", "leaked", "migrated")))
    print(f"The most that a process grew by, after the first quarter: {grown / 1e6:.0f} MB")
    longest_ms = Counter[str]()
    for name, start_s, end_s in struck:
        during = [outcome.pause_s for outcome in pauses if start_s - every / 2 < outcome.paused_at < end_s + every / 2]
        longest_ms[name] = max(longest_ms[name], round(1e3 * max(during, default=0)))
    print("Longest pause, ms:", dict(longest_ms))
    print("Longest, ms:", dict(took_ms))
    if counts["failed"] or counts["wrong"] or counts["leaked"] or grown > GROWTH_BYTES:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
