"""Keeps costly grammars from slowing the other streams of a step.

A mask takes microseconds for most grammars, and milliseconds for some. A step computes the quick ones itself, and the
others while `_STEP_ALLOWANCE_S` lasts. The rest are computed on a thread of their own, and their requests sit out the
steps until then. That changes when a token is drawn, never which.
"""

import os
import sys
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from serving_core.logits.grammar import Grammar
from serving_core.request import Request, State

POLL_S = 0.002  # how often an idle engine should ask again, while masks are being computed
_QUICK_S = 0.0001  # of a mask. What it takes beyond this comes out of the allowance.
_STEP_ALLOWANCE_S = 0.002
_NICENESS = 5


class MaskPacer:
    """Tells the scheduler which requests must wait for a mask. Grammars take turns on its thread."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "mask", initializer=_yield_to_steps)
        self._waiting: set[Request] = set()  # their steering belongs to the thread meanwhile
        self._computations: deque[Future[Request]] = deque()  # oldest first, which is how they end
        self._lock = threading.Lock()
        self._queues: dict[Grammar, deque[Request]] = {}  # the first has the next turn

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def hold_back(self, requests: Sequence[Request]) -> set[Request]:
        """Those of `requests` that must stay out of the next step. It starts on their masks where it can."""
        while self._computations and self._computations[0].done():
            self._waiting.remove(self._computations.popleft().result())
        held_back = self._waiting.intersection(requests) if self._waiting else set()
        steered = [request for request in requests if request.logits_processor and request not in held_back]
        costly = [request for request in steered if _mask_s(request) > _QUICK_S]
        allowance_s = _STEP_ALLOWANCE_S
        for request in sorted(filter(_needs_a_mask, costly), key=_mask_s):
            allowance_s -= _mask_s(request) - _QUICK_S
            if allowance_s < 0:
                held_back.add(request)
                if not request.num_in_flight_tokens:  # else its last token is not known yet
                    self._start(request)
        return held_back

    def _start(self, request: Request) -> None:
        assert request.logits_processor and request.logits_processor.grammar
        self._waiting.add(request)
        with self._lock:
            self._queues.setdefault(request.logits_processor.grammar, deque()).append(request)
        self._computations.append(self._thread.submit(self._compute_next))

    def _compute_next(self) -> Request:
        with self._lock:
            grammar = next(iter(self._queues))
            queue = self._queues.pop(grammar)
            request = queue.popleft()
            if queue:
                self._queues[grammar] = queue
        assert request.logits_processor
        if request.state is not State.DONE:
            request.logits_processor.mask_after(request.tokens[request.prompt_len :])
        return request


def affordable(drafts: dict[Request, list[int]]) -> dict[Request, list[int]]:
    """Each draft needs a mask of its own within the step."""
    return {request: own for request, own in drafts.items() if len(own) * _mask_s(request) <= _STEP_ALLOWANCE_S}


def _mask_s(request: Request) -> float:
    return request.logits_processor.mask_cost.next_s if request.logits_processor else 0.0


def _needs_a_mask(request: Request) -> bool:
    """For its next draw. An answer's first mask was made with the grammar."""
    assert request.logits_processor
    being_sampled = request.num_in_flight_tokens >= request.num_uncomputed_tokens
    generated = request.num_output_tokens + being_sampled
    is_first = not generated and not request.sampling.num_resumed_tokens
    return (
        bool(request.num_schedulable_tokens) and not is_first and not request.logits_processor.has_mask_after(generated)
    )


def _yield_to_steps() -> None:
    """The CPU kernels' threads wait for each other, so one that loses its core stops them all."""
    if sys.platform == "linux":  # elsewhere niceness is the whole process's
        os.nice(_NICENESS)
