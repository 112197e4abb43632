"""Tries each new grammar in a helper process, before a worker sees it.

A hostile schema can overflow llguidance's stack, or keep it busy for minutes. Here that costs only the helper.
A grammar first gets a short try, smallest first. One that needs longer starts again in a second helper, so that it
does not hold up the quick ones.
"""

import asyncio
import hashlib
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from proxy import limits
from proxy.errors import ApiError
from proxy.processing.grammar_helper import OUT_OF_TIME, Helper
from serving_core.rpc import baton_pb2 as pb

_QUICK_CPU_S = 0.25
_WAIT_S = 60.0
_REMEMBERED = 4096


@dataclass(eq=False)
class _Trial:
    """Of one grammar, for all the requests that have it."""

    digest: bytes
    grammar: str
    verdict: asyncio.Future[str | Exception]  # the fault, which is empty if it passed; or why it could not be tried
    waiters: int = 0


class _Lane:
    """A helper, and the trials that wait for it."""

    def __init__(self, helper: Helper) -> None:
        self.helper = helper
        self.queue: list[_Trial] = []
        self.working: asyncio.Task[None] | None = None
        # A thread, as the event loop's own way to start a process is a fork, which stalls it while memory is mapped.
        self.thread = ThreadPoolExecutor(1, "grammar check")


class GrammarChecker:
    """Compiles a grammar once, however many requests bring it, and not at all if they have gone before its turn."""

    def __init__(self, model: pb.TextModel, vocab_size: int, cpu_s: float = limits.SCHEMA_CPU_S) -> None:
        serialised = model.SerializeToString()
        self._cpu_s = cpu_s
        self._quick = _Lane(Helper(serialised, vocab_size, min(cpu_s, _QUICK_CPU_S)))
        self._slow = _Lane(Helper(serialised, vocab_size, cpu_s))
        self._trials: dict[bytes, _Trial] = {}
        self._faults = OrderedDict[bytes, str]()  # of finished trials, least recently used first

    async def check(self, grammar: str, param: str) -> None:
        digest = hashlib.sha256(grammar.encode()).digest()
        if digest in self._faults:
            self._faults.move_to_end(digest)
            fault = self._faults[digest]
        else:
            fault = await self._wait_for(self._trials.get(digest) or self._open_trial(digest, grammar))
        if fault:
            raise ApiError(400, f"{param}: {fault.rstrip('.')}.", param)

    async def close(self) -> None:
        for lane in (self._quick, self._slow):
            await asyncio.to_thread(lane.helper.close)

    def _open_trial(self, digest: bytes, grammar: str) -> _Trial:
        trial = self._trials[digest] = _Trial(digest, grammar, asyncio.get_running_loop().create_future())
        self._enqueue(trial, self._quick)
        return trial

    async def _wait_for(self, trial: _Trial) -> str:
        trial.waiters += 1
        try:
            async with asyncio.timeout(_WAIT_S):
                verdict = await asyncio.shield(trial.verdict)
        except TimeoutError:
            raise ApiError(429, "Too many schemas are waiting to be compiled. Try again shortly.") from None
        finally:
            trial.waiters -= 1
            if not trial.waiters:
                self._drop_if_queued(trial)
        if isinstance(verdict, Exception):
            raise verdict
        return verdict

    def _drop_if_queued(self, trial: _Trial) -> None:
        """One that has begun goes on, and its verdict is kept for a client that tries again."""
        for lane in (self._quick, self._slow):
            if trial in lane.queue:
                lane.queue.remove(trial)
                del self._trials[trial.digest]

    def _enqueue(self, trial: _Trial, lane: _Lane) -> None:
        lane.queue.append(trial)
        if lane.working is None or lane.working.done():
            lane.working = asyncio.create_task(self._work(lane))

    async def _work(self, lane: _Lane) -> None:
        loop = asyncio.get_running_loop()
        while lane.queue:
            trial = min(lane.queue, key=lambda trial: len(trial.grammar))
            lane.queue.remove(trial)
            try:
                fault = await loop.run_in_executor(lane.thread, lane.helper.ask, trial.grammar)
            except Exception as error:
                self._close_trial(trial, error)
                continue
            if fault != OUT_OF_TIME:
                self._close_trial(trial, fault)
            elif lane is self._slow:
                self._close_trial(trial, f"it takes over {self._cpu_s} s to compile, which is the limit")
            elif trial.waiters:
                self._enqueue(trial, self._slow)
            else:
                del self._trials[trial.digest]

    def _close_trial(self, trial: _Trial, verdict: str | Exception) -> None:
        del self._trials[trial.digest]
        trial.verdict.set_result(verdict)
        if isinstance(verdict, str):
            self._faults[trial.digest] = verdict
            if len(self._faults) > _REMEMBERED:
                self._faults.popitem(last=False)
