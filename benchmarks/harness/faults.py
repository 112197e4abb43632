"""Strikes a running cluster with one fault after another, for chaos.py."""

import contextlib
import random
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import httpx
import psutil
import redis

from harness.cluster import RedisServer, list_workers

WORKER_FAULTS = ["kill", "freeze", "terminate", "drain", "role"]
REDIS_FAULTS = ["redis-restart", "redis-freeze", "redis-flush"]
FAULTS = WORKER_FAULTS + REDIS_FAULTS
REDIS_FREEZE_S = 8.0
REDIS_DOWN_S = 2.0


@dataclass(frozen=True)
class Strike:
    """A fault, and when it was under way."""

    fault: str
    start_s: float
    end_s: float


class FaultInjector:
    """Strikes a cluster of two prefill and two decode workers until it is stopped."""

    def __init__(self, client: httpx.Client, redis_server: RedisServer, rng: random.Random) -> None:
        self._client = client
        self._redis = redis_server
        self._rng = rng
        self._stopped = threading.Event()
        self.strikes: list[Strike] = []
        self.longest_ms: dict[str, int] = {}  # of the cluster's reactions that it times

    def run(self, faults: Sequence[str], pause_s: float) -> None:
        """Goes through all the faults in a random order, again and again."""
        while not self._stopped.is_set():
            for fault in self._rng.sample(faults, len(faults)):
                self._strike_when_ready(fault, pause_s)

    def stop(self) -> None:
        self._stopped.set()

    def _strike_when_ready(self, fault: str, pause_s: float) -> None:
        """`baton up` may have to restart a worker first, or this fault might leave none."""
        workers_needed = 4 if fault in REDIS_FAULTS else 3
        while not self._stopped.wait(pause_s):
            start_s = time.monotonic()
            ready = self._ready_workers()
            if len(ready) < workers_needed:
                continue
            victim = self._rng.choice(sorted(ready, key=lambda worker: worker["id"]))
            if fault in REDIS_FAULTS:
                self._strike_redis(fault)
            else:
                self._strike_worker(fault, victim)
            self.strikes.append(Strike(fault, start_s, time.monotonic()))
            return

    def _strike_worker(self, fault: str, worker: dict[str, Any]) -> None:
        path = f"/cluster/workers/{worker['id']}"
        process = psutil.Process(worker["pid"])
        match fault:
            case "kill":
                process.kill()
            case "terminate":
                process.terminate()
            case "drain":
                self._client.post(f"{path}/drain").raise_for_status()
            case "role":
                other_role = "decode" if worker["role"] == "prefill" else "prefill"
                for role in (other_role, worker["role"]):
                    with self._timed("a role change"):
                        self._client.post(f"{path}/role", json={"role": role}).raise_for_status()
                    self._stopped.wait(1)
            case "freeze":
                with _frozen(process), self._timed("a frozen worker in rotation"):
                    while any(each["id"] == worker["id"] for each in self._ready_workers()):
                        time.sleep(0.05)

    def _strike_redis(self, fault: str) -> None:
        match fault:
            case "redis-freeze":
                with _frozen(psutil.Process(self._redis.process.pid)):
                    self._stopped.wait(REDIS_FREEZE_S)
            case "redis-restart":
                self._redis.stop()
                self._stopped.wait(REDIS_DOWN_S)
                self._redis.start()
            case "redis-flush":
                redis.Redis.from_url(self._redis.url).flushall()

    def _ready_workers(self) -> list[dict[str, Any]]:
        return [worker for worker in list_workers(self._client) if worker["state"] == "ready"]

    @contextlib.contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        start_s = time.monotonic()
        yield
        elapsed_ms = round(1e3 * (time.monotonic() - start_s))
        self.longest_ms[name] = max(self.longest_ms.get(name, 0), elapsed_ms)


@contextlib.contextmanager
def _frozen(process: psutil.Process) -> Iterator[None]:
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)
