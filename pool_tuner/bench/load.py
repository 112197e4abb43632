"""Plays a workload against a server."""

import asyncio
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

from pool_tuner.bench.client import Client
from pool_tuner.bench.content import Content
from pool_tuner.report.results import Outcome, Run
from pool_tuner.workloads.workload import Session, Workload
from serving_core.rpc.sockets import allow_many_sockets

_LATE_S = 0.05


@dataclass
class Played:
    """What has been measured so far."""

    outcomes: list[Outcome] = field(default_factory=list)
    gaps_s: "array[float]" = field(default_factory=lambda: array("d"))
    sent: int = 0
    late: int = 0  # requests that this process was too busy to send on time
    short: int = 0  # answers with fewer tokens than were asked for

    @property
    def run(self) -> Run:
        return Run(self.outcomes, self.gaps_s)


async def play(
    client: Client,
    workload: Workload,
    watch: Callable[[Outcome], object] = lambda outcome: None,
    content: Content | None = None,
    into: Played | None = None,
) -> Played:
    """A request goes at its time, however the others fare. Under a concurrency, its latency counts from its turn.

    A caller that may cancel this keeps what was measured by passing `into`.
    """
    allow_many_sockets()
    played = into or Played()
    texts = content or Content()
    max_num_seqs, start_s = asyncio.Semaphore(workload.concurrency or len(workload.sessions)), time.monotonic()

    async def run_session(session: Session, body: bytes) -> None:
        try:
            for turn, call in enumerate(session.turns):
                if turn:
                    await asyncio.sleep(workload.think_s)
                played.sent += 1
                outcome, answer = await client.send(call, client.body(call, texts) if turn else body)
                if turn + 1 < len(session.turns):
                    texts.answers[call.answer.name] = answer.ids if client.dialect.ids else "".join(answer.texts)
                if not outcome.error:
                    played.gaps_s.extend(answer.gaps_s)
                    played.short += outcome.output_len < call.output_len
                played.outcomes.append(outcome)
                watch(outcome)
        finally:
            max_num_seqs.release()

    async with asyncio.TaskGroup() as tasks:
        for session in workload.sessions:
            body = client.body(session.turns[0], texts)
            await asyncio.sleep(start_s + session.at_s - time.monotonic())
            if session.at_s and not workload.concurrency and time.monotonic() - start_s > session.at_s + _LATE_S:
                played.late += 1
            await max_num_seqs.acquire()
            tasks.create_task(run_session(session, body))
    return played
