"""Which server takes which workload when, and the record that each such turn leaves.

All the servers stay up, and take a workload one straight after another. A machine whose speed
drifts then treats them nearly alike, so ratios are taken within a round.
"""

import asyncio
import random
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from compare.client import connect
from compare.install import MODEL
from compare.workloads import WORKLOADS, Figures, warm_up
from harness import json_lines
from harness.server_process import Failure


@dataclass(frozen=True)
class Turn:
    """One server's go at one workload."""

    round: int
    workload: str
    server: str

    def __str__(self) -> str:
        return f"Round {self.round}, {self.workload}, {self.server}"

    @property
    def seed(self) -> int:
        """The same for all servers, and new for each round and workload."""
        return 10 * (self.round - 1) + list(WORKLOADS).index(self.workload)


@dataclass(frozen=True)
class Record:
    """A line of the figures file: a turn's figures, or why it has none."""

    round: int
    workload: str
    server: str
    setting: str
    machine: str
    figures: Figures = field(default_factory=dict)
    error: str = ""

    @property
    def turn(self) -> Turn:
        return Turn(self.round, self.workload, self.server)


@dataclass(frozen=True)
class RunningServer:
    """A server that is ready for its turns."""

    url: str
    setting: str
    log: Path


def plan_turns(workloads_by_server: Mapping[str, Collection[str]], rounds: int, goodput_rounds: int) -> list[Turn]:
    """A whole round comes before the next, so that a race cut short has every figure once."""
    turns = []
    for round_number in range(1, max(rounds, goodput_rounds) + 1):
        for workload in WORKLOADS:
            last_round = goodput_rounds if workload == "goodput" else rounds
            if round_number > last_round:
                continue
            for server, workloads in workloads_by_server.items():
                if workload in workloads:
                    turns.append(Turn(round_number, workload, server))
    return turns


def read_latest(file: Path) -> list[Record]:
    """The last record of each turn. Raises `ValueError` for a line that is no record."""
    latest = {record.turn: record for record in json_lines.read(file, Record)}
    return list(latest.values())


def take_turns(
    turns: Sequence[Turn],
    servers: Mapping[str, RunningServer],
    machine: str,
    file: Path,
    budget_s: float | None,
) -> None:
    """Adds each turn's record to `file` as it ends. A turn that the budget cuts short leaves none."""
    start_s = time.monotonic()
    for turn in turns:
        server = servers[turn.server]
        turn_start_s = time.monotonic()
        left_s = None if budget_s is None else start_s + budget_s - turn_start_s
        figures = {}
        error = ""
        try:
            figures = asyncio.run(_measure(turn, server.url, left_s))
        except TimeoutError:
            print(f"{turn}: the time ran out.", flush=True)
            return
        except Failure as failure:
            error = f"{failure}; see {server.log}"

        record = Record(turn.round, turn.workload, turn.server, server.setting, machine, figures, error)
        json_lines.append(file, record)
        print(f"{turn}: {_describe(record)} ({time.monotonic() - turn_start_s:.0f} s)", flush=True)


async def _measure(turn: Turn, url: str, limit_s: float | None) -> Figures:
    rng = random.Random(turn.seed)
    async with asyncio.timeout(limit_s), connect(url, MODEL) as server:
        await warm_up(server, rng)
        return await WORKLOADS[turn.workload](server, rng)


def _describe(record: Record) -> str:
    if record.error:
        return f"FAILED: {record.error}"
    return ", ".join(f"{name} {value:.5g}" for name, value in record.figures.items())
