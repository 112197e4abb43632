"""Keeps costly grammars from slowing the other requests of a step.

A grammar's token mask takes microseconds for most grammars, and milliseconds for some. A step
computes the quick masks itself, and the others while `_STEP_ALLOWANCE_S` lasts. The rest are
computed on a background thread, and their requests are left out of steps until then. That changes
when a token is sampled, never which.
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
_QUICK_MASK_S = 0.0001  # what a mask takes beyond this comes out of the allowance
_STEP_ALLOWANCE_S = 0.002
_NICENESS = 5


class MaskPacer:
    """Tells the scheduler which requests must wait for a mask, and computes those masks."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "mask", initializer=_lower_thread_priority)
        # The logits processors of these requests belong to the background thread for now.
        self._waiting: set[Request] = set()
        self._computations: deque[Future[Request]] = deque()  # oldest first, the order they end in
        self._lock = threading.Lock()
        self._queues: dict[Grammar, deque[Request]] = {}  # served round robin, the first next

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def ready(self, requests: Sequence[Request]) -> Sequence[Request]:
        """Those of `requests` that may be in the next step. It starts on the others' masks."""
        while self._computations and self._computations[0].done():
            self._waiting.remove(self._computations.popleft().result())
        held_back = self._waiting.intersection(requests) if self._waiting else set()

        with_grammar = [
            request for request in requests if request.logits_processor and request.logits_processor.grammar
        ]
        costly = [request for request in with_grammar if request not in held_back and _mask_s(request) > _QUICK_MASK_S]
        allowance_s = _STEP_ALLOWANCE_S
        for request in sorted(filter(_needs_a_mask, costly), key=_mask_s):
            allowance_s -= _mask_s(request) - _QUICK_MASK_S
            if allowance_s < 0:
                held_back.add(request)
                if not request.num_in_flight_tokens:  # else its last token is not known yet
                    self._start(request)

        if not held_back:
            return requests
        return [request for request in requests if request not in held_back]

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
            request.logits_processor.mask_after(request.tokens)
        return request


def num_affordable_drafts(request: Request, wanted: int) -> int:
    """How many of the `wanted` drafts have masks that cost little enough: each needs one within the step."""
    mask_s = _mask_s(request)
    return wanted if wanted * mask_s <= _STEP_ALLOWANCE_S else int(_STEP_ALLOWANCE_S / mask_s)


def _mask_s(request: Request) -> float:
    return request.logits_processor.mask_cost.next_s if request.logits_processor else 0.0


def _needs_a_mask(request: Request) -> bool:
    """Whether a mask must be computed before the request's next token can be sampled."""
    assert request.logits_processor
    if not request.num_schedulable_tokens:
        return False
    num_output_tokens = request.num_output_tokens + request.is_being_sampled
    if not num_output_tokens and not request.sampling.num_resumed_tokens:
        return False  # an answer's first mask was computed with the grammar
    return not request.logits_processor.has_mask_after(num_output_tokens)


def _lower_thread_priority() -> None:
    """The CPU kernels' threads wait for each other, so one that loses its core stops them all."""
    if sys.platform == "linux":  # elsewhere niceness is the whole process's
        os.nice(_NICENESS)
