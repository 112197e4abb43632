"""Predicts what a request would take on each worker. Every quantity is an array with an entry a worker."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serving_core.cost_model.step_time import StepTime

Array = NDArray[Any]

CALL_S = 0.002  # to open a hand-off or a fetch


@dataclass
class WorkerLoad:
    """Work that one proxy has put on a worker."""

    backlog_s: float = 0.0  # of prompts
    streams: int = 0
    context: int = 0  # the streams' tokens
    as_of: float = 0.0  # since then the worker has been working the backlog off


@dataclass(frozen=True)
class WorkerCosts:
    """A worker as the router sees it."""

    id: str
    role: str
    routable: bool = True  # a draining worker is not, but its cache can still be fetched from
    room: int = 1 << 30  # the longest prompt plus answer
    slots: int = 1 << 30
    max_num_seqs: int = 128
    batch_tokens: int = 256
    mixed_tokens: int = 32
    step: StepTime = field(default_factory=StepTime)
    transfer_s: float = 1e-5  # a token
    others: WorkerLoad = field(default_factory=WorkerLoad)  # the other proxies', as it last reported


def row_of(worker: WorkerCosts, own: WorkerLoad) -> list[float]:
    step, others = worker.step, worker.others
    return [
        *(worker.room, worker.slots, worker.max_num_seqs, worker.batch_tokens, worker.mixed_tokens, worker.transfer_s),
        *(step.fixed_s, step.token_s, step.pair_s, step.key_s),
        *(own.streams + others.streams, own.context + others.context),
        *(own.backlog_s, own.as_of, others.backlog_s, others.as_of),
    ]


class LatencyEstimate:
    def __init__(self, table: Array, prompt_len: int, now: float) -> None:
        """`table` has a `row_of` each worker."""
        self.room, self._slots, self._seats, batch_tokens, mixed_tokens, self._transfer_s = table.T[:6]
        fixed_s, self._token_s, self._pair_s, self._key_s, self.streams, self._context = table.T[6:12]
        own_s, own_as_of, others_s, others_as_of = table.T[12:]
        # Our own prompts have not been answered, so however late they are, some of their time is still to come.
        self.backlog_s = np.maximum(own_s - (now - own_as_of), own_s / 4) + np.maximum(
            others_s - (now - others_as_of), 0
        )
        self._step_s = fixed_s + self._token_s * self.streams + self._key_s * self._context
        self._chunk = np.where(self.streams > 0, np.minimum(mixed_tokens, batch_tokens), batch_tokens)
        self._length = prompt_len

    def prefill_s(self, start: Array | int) -> Array:
        tokens = self._length - start
        steps = np.ceil(tokens / self._chunk)
        return steps * self._step_s + tokens * (self._token_s + self._pair_s * (self._length + start) / 2)

    def tpot_s(self, start: Array) -> Array:
        """What running streams would see while the prompt is computed beside them. 0 where there are none."""
        tokens = np.minimum(self._length - start, self._chunk)
        return (self.streams > 0) * (
            self._step_s + tokens * (self._token_s + self._pair_s * (self._length + start) / 2)
        )

    def is_one_step(self, start: Array) -> Array:
        return self._length - start <= self._chunk

    def fetch_s(self, tokens: Array) -> Array:
        return CALL_S + tokens * self._transfer_s

    def decode_step_s(self, streams: int) -> Array:
        """With the request's streams added. Where requests must take turns for seats or KV, it is that much longer."""
        crowding = np.maximum((self.streams + streams) / self._seats, (self._context + self._length) / self._slots)
        return (self._step_s + streams * (self._token_s + self._key_s * self._length)) * np.maximum(crowding, 1) ** 2
