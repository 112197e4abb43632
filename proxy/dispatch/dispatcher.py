"""A request's journey: to the workers, and back as pieces of text. Streamed and whole replies both read it.

When a worker is lost or drains, each open choice goes on elsewhere as a longer prompt: the tokens that were read so
far. Its seed, penalties and grammar follow from those, so the answer is the one that it would have been.
"""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import AsyncGenerator, Collection
from dataclasses import dataclass, field

import grpc

from proxy.dispatch.attempt import Attempt
from proxy.dispatch.merge import merged
from proxy.errors import ApiError
from proxy.processing.output_processor import OutputDelta, OutputProcessor
from proxy.processing.request import GenerationRequest, TokenizedPrompt
from proxy.routing.decision import RouteDecision, RouteRequest
from proxy.routing.workers import Cluster
from serving_core.rpc import baton_pb2 as pb

log = logging.getLogger(__name__)

# A request that kills its worker must not go round them all. It gets one more try, on a single worker.
LOSSES_IN_A_ROW = 2  # of workers that were running it, with no real progress between them
PROGRESS_TOKENS = 8  # a choice. A retry's first token comes from its prompt, and so shows nothing.
LOSSES_IN_ALL = 8
# Waiting in a lost worker's queue earns no blame. It has a limit all the same, as a worker that is killed the instant
# that it starts on a request may not get to say that it has.
LOSSES_WHILE_QUEUED = 4
REFUSALS = 3  # by full workers, before any has accepted it
_WAIT_FOR_A_WORKER_S, _RETRY_S = 60.0, 0.1  # once one has. That is time for `up` to restart the only one.
_WAIT_FOR_A_PREFIX_S = 30.0

_LOST = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.UNAUTHENTICATED,
)
_STATUS = {grpc.StatusCode.INVALID_ARGUMENT: 400, grpc.StatusCode.RESOURCE_EXHAUSTED: 429}


@dataclass
class _History:
    """Of one prompt, shared by its choices."""

    accepted: bool = False
    refusals: int = 0
    retry_on: str | None = None  # after a loss, all its choices go to one worker
    losses: int = 0
    losses_in_a_row: int = 0
    losses_while_queued: int = 0
    moving_from: str | None = None  # until another worker has accepted it
    refused_by: set[str] = field(default_factory=set)
    failure: ApiError = field(default_factory=lambda: ApiError(503, "No worker that can take this request is ready."))
    give_up_at: float = 0.0

    @property
    def all_losses(self) -> int:
        return self.losses + self.losses_while_queued


class Dispatcher:
    """All the requests that are under way on one proxy."""

    def __init__(self, cluster: Cluster) -> None:
        self.in_flight = 0
        self._cluster, self._router = cluster, cluster.router
        self._legs: set[Attempt] = set()
        self._movable: dict[Attempt, GenerationRequest] = {}  # those that are to leave their worker if it drains
        self._recalled: set[Attempt] = set()  # those that have been told to
        self._prefills: dict[RouteDecision, asyncio.Event] = {}  # those that another request waits for
        self._ending = False
        cluster.on_silence = self._lose
        cluster.on_handing_back = self._recall

    def end_all(self) -> None:
        """At shutdown: every journey under way ends in an error, which its client is told."""
        self._ending = True
        for leg in self._legs:
            leg.end()

    async def generate(self, order: GenerationRequest) -> AsyncGenerator[OutputDelta, None]:
        """An empty piece once workers have accepted every prompt, then one for each token. Closing it cancels all."""
        dispatcher = [
            self._travel(order, OutputProcessor(order, ticket), _History()) for ticket in range(len(order.prompts))
        ]
        self.in_flight += 1
        try:
            async with contextlib.aclosing(dispatcher[0] if len(dispatcher) == 1 else merged(dispatcher)) as pieces:
                async for piece in pieces:
                    yield piece
        finally:
            self.in_flight -= 1

    async def _travel(
        self, order: GenerationRequest, choices: OutputProcessor, history: _History, choice: int | None = None
    ) -> AsyncGenerator[OutputDelta, None]:
        """For all of a prompt's choices, or after a move for one. What cannot be saved raises `ApiError`."""
        if history.accepted:
            yield OutputDelta()
        while not choices.finished and (choice is None or choices.is_open(choice)):
            if choice is None and choices.begun:
                apart = [
                    self._travel(order, choices, history, each) for each in range(order.n) if choices.is_open(each)
                ]
                async with contextlib.aclosing(apart[0] if len(apart) == 1 else merged(apart)) as pieces:
                    await anext(pieces)
                    async for piece in pieces:
                        yield piece
                return
            ticket = choices.ticket if choice is None else await asyncio.to_thread(_resumed, order, choices, choice)
            leg, losses_before = await self._start_leg(order, ticket, history), history.all_losses
            try:
                await self._wait_for_prefix(leg.booking)
                async with contextlib.aclosing(leg.run(choices)) as steps:
                    async for step in steps:
                        if step:
                            self._prefill_over(leg.booking)
                            yield step
                            continue
                        self._note_arrival(leg, history)
                        if not history.accepted:
                            history.accepted = True
                            yield OutputDelta()
                if leg.migrate:
                    self._note_move(leg, choices, history, choice)
                    history.losses_in_a_row = 0
                elif leg.paused:  # for a slow client. It is no move, and the same worker may go on.
                    history.give_up_at = time.monotonic() + _WAIT_FOR_A_WORKER_S
                    history.losses_in_a_row = 0
            except grpc.aio.AioRpcError as error:
                if leg not in self._recalled:
                    self._note_failure(error, order, leg, history, is_news=history.all_losses == losses_before)
                self._note_move(leg, choices, history, choice)
            finally:
                self._legs.discard(leg)
                self._movable.pop(leg, None)
                self._recalled.discard(leg)
                self._router.finished(leg.booking, time.monotonic())
                self._prefill_over(leg.booking)

    def _lose(self, worker_id: str) -> None:
        for leg in self._legs:
            leg.lose(worker_id)

    def _recall(self, worker_ids: Collection[str]) -> None:
        """Take off these draining workers each stream that another could go on with. The rest finish where they are."""
        for leg, order in list(self._movable.items()):
            worker = leg.booking.decode
            if worker in worker_ids and leg.accepted and self._cluster.can_route(order.model, leg.booking.request):
                del self._movable[leg]
                self._recalled.add(leg)
                leg.lose(worker)

    async def _start_leg(self, order: GenerationRequest, ticket: TokenizedPrompt, history: _History) -> Attempt:
        how, size = ticket.engine_request.sampling, order.model.info.block_size
        ask = RouteRequest(
            len(ticket.engine_request.prompt),
            how.max_tokens,
            ticket.block_hashes,
            size,
            how.choices,
            not history.losses_in_a_row,
        )
        ask = dataclasses.replace(ask, decoders_are_full=history.failure.status == 429 and not history.accepted)
        while not self._ending:
            if not history.accepted and history.refusals >= REFUSALS:
                raise history.failure
            booking = None
            if history.losses_in_a_row and history.retry_on not in (None, *history.refused_by):
                booking = self._cluster.route(
                    order.model, ask, self._cluster.mirror.workers.keys() - {history.retry_on}
                )
            booking = booking or self._cluster.route(order.model, ask, history.refused_by)
            if booking is None and history.accepted:
                last_resort = dataclasses.replace(ask, may_split=False, may_use_draining=True)
                booking = self._cluster.route(order.model, last_resort, history.refused_by)
            if booking:
                history.retry_on = booking.decode
                ticket.engine_request.origin = self._cluster.origin
                ticket.engine_request.tpot_s = self._router.targets.tpot_s
                self._legs.add(leg := Attempt(self._cluster, order, ticket.engine_request, booking))
                if not booking.request.may_use_draining:
                    self._movable[leg] = order
                return leg
            if not history.accepted or time.monotonic() > history.give_up_at:
                raise history.failure
            await asyncio.sleep(_RETRY_S)
            history.refused_by.clear()
        raise ApiError(503, "The server is shutting down.")

    async def _wait_for_prefix(self, booking: RouteDecision) -> None:
        if booking.after and booking.after.prefilling:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_WAIT_FOR_A_PREFIX_S):
                    await self._prefills.setdefault(booking.after, asyncio.Event()).wait()

    def _prefill_over(self, booking: RouteDecision) -> None:
        if booking.prefilling:
            self._router.prefilled(booking, time.monotonic())
        if waited_for := self._prefills.pop(booking, None):
            waited_for.set()

    def _note_failure(
        self, error: grpc.aio.AioRpcError, order: GenerationRequest, leg: Attempt, history: _History, *, is_news: bool
    ) -> None:
        """Raises unless it is worth another try. A loss is no news once another choice has counted it."""
        worker = leg.booking.decode
        if error.code() not in _LOST:
            status = _STATUS.get(error.code(), 500)
            param = order.constraint.param if order.constraint and status == 400 else None  # all else was checked here
            history.failure = ApiError(status, f"Worker {worker}: {error.details()}", param)
            if status != 429:
                raise history.failure
            history.refusals += 1
            return
        self._cluster.report_failure(worker, error.details())
        history.failure = ApiError(503, f"Worker {worker} was lost ({error.details()}). Try again.")
        if not leg.accepted or not is_news:
            return
        log.warning("Worker %s was lost in mid-request (%s).", worker, error.details())
        if leg.queued:
            history.losses_while_queued += 1
            if history.losses_while_queued >= LOSSES_WHILE_QUEUED:
                raise history.failure
        else:
            history.losses += 1
            progressed = leg.tokens >= PROGRESS_TOKENS * leg.booking.request.streams
            history.losses_in_a_row = 1 if progressed else history.losses_in_a_row + 1
            if history.losses_in_a_row >= LOSSES_IN_A_ROW or history.losses >= LOSSES_IN_ALL:
                message = f"{history.losses} workers were lost while they had this request, the last being {worker}."
                raise ApiError(500, f"{message} It is not tried again, as it may be the cause.", code="workers_lost")

    def _note_move(self, leg: Attempt, choices: OutputProcessor, history: _History, choice: int | None) -> None:
        if leg not in self._recalled:  # else that worker is still its last resort
            history.refused_by.add(leg.booking.decode)
        if leg.accepted:
            history.moving_from = leg.booking.decode
            history.give_up_at = time.monotonic() + _WAIT_FOR_A_WORKER_S
            choices.moved(choice)

    def _note_arrival(self, leg: Attempt, history: _History) -> None:
        if history.moving_from:
            self._cluster.events.note_move(history.moving_from, leg.booking.decode)
            history.moving_from = None


def _resumed(order: GenerationRequest, choices: OutputProcessor, choice: int) -> TokenizedPrompt:
    job, answer = pb.EngineRequest(), choices.answer(choice)
    job.CopyFrom(choices.ticket.engine_request)
    job.prompt.extend(answer)
    job.sampling.ClearField("prompt_logprobs")
    job.sampling.max_tokens -= len(answer)
    job.sampling.choice, job.sampling.choices, job.sampling.num_resumed_tokens = choice, 1, len(answer)
    return TokenizedPrompt(job, order.model.block_hashes(job.prompt, job.tenant))
