"""Chooses among the ways to run a kernel by timing them on the card, and remembers the times.

A candidate counts only if it gives the expected result on this card, which is checked at every start. In deterministic
mode that means the very same bits. So no stored time can make an answer wrong.
"""

import contextlib
import functools
import json
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import filelock
import pydantic
import torch
import triton
from torch import Tensor

from model_engine.kernels.gpu.card import Gpu
from serving_core.errors import SetupError

Candidate = TypeVar("Candidate")  # its `str` names it in the files
Times = dict[str, dict[str, float]]  # microseconds, by task and candidate

SHIPPED = Path(__file__).with_name("timings")
MOST_TUNED_TOKENS = 16384  # of a prompt's chunk. A longer one would take seconds to time, and gigabytes.

_TIMES = pydantic.TypeAdapter(Times)
_TOLERANCE = 0.03  # of the result's norm. Rounding to bfloat16 gives a tenth of that, and a wrong kernel about 1.
_LOCK_TIMEOUT_S = 120.0  # the longest wait for another worker to time a task


@dataclass(frozen=True)
class Trial(Generic[Candidate]):
    """Synthetic input for one task, on which each candidate is checked and timed."""

    result: Callable[[Candidate], Tensor]
    expected: Tensor
    exact: bool  # the result must have the very same bits
    work: Callable[[Candidate], object]  # what is timed

    def rejection(self, candidate: Candidate) -> str | None:
        """Why the candidate cannot be used, or None if it passes."""
        try:
            result = self.result(candidate)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a library may lack this card or shape, and a tile may not fit in shared memory
            first_line = str(error).partition("\n")[0]
            return f"failed when tried ({first_line})"
        if self.exact:
            return None if torch.equal(result, self.expected) else "gave other bits when tried"
        error_norm = (result.float() - self.expected.float()).norm()
        return None if error_norm <= _TOLERANCE * self.expected.float().norm() else "gave a wrong result when tried"


class Tuner:
    """Takes each task's first candidate, untried. It is for Triton's interpreter, where times mean nothing."""

    def __init__(self) -> None:
        self.rejections: dict[str, str] = {}  # by candidate, why it was passed over

    def choose(self, task: str, candidates: Sequence[Candidate], prepare: Callable[[], Trial[Candidate]]) -> Candidate:
        return candidates[0]


class TimingTuner(Tuner):
    """Takes the quickest candidate that passes its trial. Only those with no time on record are timed."""

    def __init__(self, shipped: Path, cached: Path, time_us: Callable[[Callable[[], object]], float]) -> None:
        super().__init__()
        self._shipped = _read_times(shipped)
        self._cached = cached
        self._time_us = time_us

    def choose(self, task: str, candidates: Sequence[Candidate], prepare: Callable[[], Trial[Candidate]]) -> Candidate:
        try:
            return self._quickest(task, candidates, prepare())
        finally:
            torch.cuda.empty_cache()  # or the trial's memory would be taken for a step's, and the KV pool would shrink

    def _quickest(self, task: str, candidates: Sequence[Candidate], trial: Trial[Candidate]) -> Candidate:
        @functools.cache
        def passes(candidate: Candidate) -> bool:
            rejection = trial.rejection(candidate)
            if rejection:
                self.rejections[str(candidate)] = rejection
            return rejection is None

        times = self._times_of(task)
        untimed = [candidate for candidate in candidates if str(candidate) not in times and passes(candidate)]
        if untimed:
            times = self._time(task, untimed, trial)
        timed = [candidate for candidate in candidates if str(candidate) in times]
        for candidate in sorted(timed, key=lambda candidate: times[str(candidate)]):
            if passes(candidate):
                return candidate
        advice = "Leave --deterministic out" if trial.exact else "Use --kernels reference"
        last = str(candidates[-1])
        raise SetupError(f"No kernel for {task} works on this GPU: {last} {self.rejections[last]}. {advice}.")

    def _times_of(self, task: str) -> dict[str, float]:
        return self._shipped.get(task, {}) | _read_times(self._cached).get(task, {})

    def _time(self, task: str, candidates: Sequence[Candidate], trial: Trial[Candidate]) -> dict[str, float]:
        """Time the candidates, and store their times.

        Their checks have waited for the device, so no all-reduce is pending while a rank waits for the lock.
        """
        with self._timing_lock():
            stored = _read_times(self._cached)
            times = stored.setdefault(task, {})
            for candidate in candidates:
                if str(candidate) not in times:
                    times[str(candidate)] = round(self._time_us(functools.partial(trial.work, candidate)), 2)
            write_times(self._cached, stored)
        return self._shipped.get(task, {}) | times

    @contextlib.contextmanager
    def _timing_lock(self) -> Iterator[None]:
        """Workers that start together time a task once, and do not time against each other."""
        self._cached.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(filelock.Timeout):  # its holder is frozen
                stack.enter_context(filelock.FileLock(self._cached.with_suffix(".lock"), _LOCK_TIMEOUT_S))
            yield


def timing_files(gpu: Gpu) -> tuple[Path, Path]:
    """The file of times that comes with Baton for this card, and the one beside Triton's compiled kernels."""
    name = re.sub("[^a-z0-9]+", "-", gpu.name.lower()) + ".json"
    return SHIPPED / name, Path(triton.knobs.cache.dir) / "baton-timings" / name


def time_on_gpu(work: Callable[[], object]) -> float:
    """With a cold L2 cache, as in a step. It is the least of the runs, as another process may share the card."""
    return 1e3 * float(triton.testing.do_bench(work, warmup=2, rep=10, return_mode="min"))


def write_times(path: Path, times: Times) -> None:
    temporary = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    temporary.write_text(json.dumps(times, indent=1, sort_keys=True) + "\n")
    temporary.replace(path)


def _read_times(path: Path) -> Times:
    try:
        return _TIMES.validate_json(path.read_bytes())
    except (FileNotFoundError, pydantic.ValidationError):  # a damaged file costs only a new timing
        return {}
