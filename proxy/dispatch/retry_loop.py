"""Carries out the retry policy for one prompt: it makes attempts, one after another, until the choices have ended.

When an attempt ends early, each open choice goes on as a longer prompt, which ends with the tokens that have come so
far. Its seed, penalties and grammar follow from those, so the answer is the one that it would have been.

A failed hand-off does not end an attempt. The decode worker retries that itself: see decode_service/hand_off.py.
"""

import asyncio
import logging
import time
from array import array
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Self

from proxy.coordination.interface import CoordinatorApi
from proxy.dispatch import retry_policy
from proxy.dispatch.active_attempts import ActiveAttempts
from proxy.dispatch.attempt import Attempt
from proxy.dispatch.endings import AttemptEnded, Closed, Migrated, Paused, Recalled, WorkerError, WorkerLost
from proxy.dispatch.retry_policy import GiveUp, RetryPolicy, Wait
from proxy.processing.events import DeltaSink, TokenReceiver, WorkerOutput
from proxy.processing.request import GenerationRequest, TokenizedPrompt
from proxy.routing.decision import RouteRequest
from serving_core.rpc import baton_pb2 as pb

log = logging.getLogger(__name__)


class PromptProgress:
    """How far one prompt has come. The retry loops of its choices share it."""

    def __init__(self, request: GenerationRequest, index: int, receiver: TokenReceiver, sink: DeltaSink) -> None:
        self.request = request
        self.index = index
        self.receiver = receiver
        self.sink = sink
        self.policy = RetryPolicy()
        self.booking = asyncio.Lock()  # where one choice is placed decides where the policy sends the next
        self.answers = [array("I") for _ in range(request.n)]  # each choice's tokens so far
        self.moves = [0] * request.n  # each choice's, from one worker to another
        self.migrations = 0  # the most moves of any choice
        self.num_attempts = 0

    @property
    def has_tokens(self) -> bool:
        return any(self.answers)

    def resumed_prompt(self, choice: int) -> TokenizedPrompt:
        """The prompt from which one choice goes on. It hashes the answer, so call it off the event loop."""
        answer = self.answers[choice]
        resumed = pb.EngineRequest()
        resumed.CopyFrom(self.request.prompts[self.index].engine_request)
        resumed.prompt.extend(answer)
        resumed.sampling.ClearField("prompt_logprobs")
        resumed.sampling.max_tokens -= len(answer)
        resumed.sampling.choice = choice
        resumed.sampling.choices = 1
        resumed.sampling.num_resumed_tokens = len(answer)
        return TokenizedPrompt(resumed, self.request.model.hash_prompt(resumed))


class RetryLoop:
    """The attempts for all of a prompt's choices, or for one of them once they have had to part.

    Call `start`, and then `run`. It is a context manager, which ends the attempt under way.
    """

    __slots__ = (
        "_attempt",
        "_attempt_number",
        "_attempts",
        "_coordinator",
        "_first_answer",
        "_open_choices",
        "_policy",
        "_progress",
        "_receiver",
        "_sink",
    )

    def __init__(
        self, coordinator: CoordinatorApi, attempts: ActiveAttempts, progress: PromptProgress, choices: set[int]
    ) -> None:
        self._coordinator = coordinator
        self._attempts = attempts
        self._progress = progress
        self._policy = progress.policy
        self._receiver = progress.receiver
        self._sink = progress.sink
        self._first_answer = progress.answers[0]
        self._open_choices = choices
        self._attempt: Attempt | None = None
        self._attempt_number = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close_attempt()

    async def start(self) -> None:
        """Make attempts until a worker has accepted one. Raises `ApiError` when the policy gives up."""
        prompt = await self._next_prompt()
        route_request = self._route_request(prompt)
        while self._attempt is None:
            attempt = await self._open_attempt(prompt, route_request)
            if attempt:
                await self._send(attempt)
                continue
            match self._policy.on_none_found(time.monotonic()):
                case Wait(seconds):
                    await asyncio.sleep(seconds)
                    self._policy.on_waited()
                case GiveUp(error):
                    raise error

    async def run(self) -> None:
        """Return once the choices have ended. Their tokens go to the receiver meanwhile, without waking this task."""
        while True:
            await self._wait_for_attempt()
            if not self._open_choices:
                return
            if len(self._open_choices) > 1 and self._progress.has_tokens:
                await run_together(self._run_alone, sorted(self._open_choices))
                return
            await self.start()

    def on_plain_tokens(self, attempt: Attempt, token_ids: list[int], now: float) -> None:
        """More tokens of choice 0. They are kept, as a later attempt would go on from them."""
        attempt.state.num_tokens += len(token_ids)
        self._first_answer.fromlist(token_ids)
        if self._receiver.process_plain(token_ids, now):
            self._stop_choice(attempt, 0)
            self.flush(attempt)  # a saturated output stream would put it off

    def on_tokens(self, attempt: Attempt, output: pb.Output, now: float) -> None:
        """Tokens of any choices, with all that may come beside them."""
        progress = self._progress
        if not attempt.state.num_tokens:
            self._on_first_tokens(attempt, output)
        tokens = output.tokens[:]
        attempt.state.num_tokens += len(tokens)
        for token in tokens:
            progress.answers[token.choice].append(token.id)
            if token.finish_reason:
                self._open_choices.discard(token.choice)
        received = WorkerOutput(tokens, output, attempt.decision.decode, self._attempt_number, progress.migrations)
        for choice in self._receiver.process(received, now):
            self._stop_choice(attempt, choice)

    def flush(self, attempt: Attempt) -> None:
        """Send the client its deltas. The worker is freed if it is done, or if the client is too far behind."""
        keeps_up = self._sink.flush()
        if not self._open_choices:
            self._attempts.close(attempt, Closed())
        elif not keeps_up and attempt.state.num_tokens:
            self._attempts.close(attempt, Paused())

    def _stop_choice(self, attempt: Attempt, choice: int) -> None:
        if choice in self._open_choices:  # else the worker has ended it too
            self._open_choices.remove(choice)
            attempt.abort_choice(choice)

    async def _wait_for_attempt(self) -> None:
        attempt = self._attempt
        assert attempt
        try:
            await attempt.wait()
        except Paused:
            self._close_attempt()
            await self._sink.wait_until_caught_up()
            self._policy.on_paused(time.monotonic())
        except AttemptEnded as ending:
            self._on_ended(attempt, ending)

    async def _run_alone(self, choice: int) -> None:
        """Give a choice a loop of its own. The answers differ, so the choices no longer have one prompt."""
        with RetryLoop(self._coordinator, self._attempts, self._progress, {choice}) as loop:
            await loop.start()
            await loop.run()

    def _close_attempt(self) -> None:
        if self._attempt:
            self._attempts.close(self._attempt, Closed())
            self._attempt = None

    async def _next_prompt(self) -> TokenizedPrompt:
        progress = self._progress
        if not progress.has_tokens:
            return progress.request.prompts[progress.index]
        (choice,) = self._open_choices
        return await asyncio.to_thread(progress.resumed_prompt, choice)

    def _route_request(self, prompt: TokenizedPrompt) -> RouteRequest:
        engine_request = prompt.engine_request
        return RouteRequest(
            prompt_len=len(engine_request.prompt),
            max_tokens=engine_request.sampling.max_tokens,
            block_hashes=prompt.block_hashes,
            block_size=self._progress.request.model.info.block_size,
            streams=engine_request.sampling.choices,
            adapter=engine_request.adapter,
        )

    async def _open_attempt(self, prompt: TokenizedPrompt, route_request: RouteRequest) -> Attempt | None:
        progress = self._progress
        async with progress.booking:
            booking_id, booking = await self._attempts.book(
                progress.request.model, self._policy.searches(route_request)
            )
        if booking is None:
            return None
        state = self._policy.on_found(booking, route_request)
        self._attempt = self._attempts.open(booking_id, progress.request, prompt.engine_request, state, self)
        progress.num_attempts += 1
        self._attempt_number = progress.num_attempts
        return self._attempt

    async def _send(self, attempt: Attempt) -> None:
        if attempt.decision.must_wait:
            await self._coordinator.wait_for_prefix(attempt.booking_id, retry_policy.PREFIX_TIMEOUT_S)
        try:
            await attempt.start()
        except AttemptEnded as ending:
            self._on_ended(attempt, ending)
            return
        moved_from = self._policy.on_accepted(attempt.state)
        if moved_from:
            log.info("The stream has moved from %s to %s.", moved_from, attempt.decision.decode)
            self._coordinator.report_move(moved_from)

    def _on_first_tokens(self, attempt: Attempt, output: pb.Output) -> None:
        decision = attempt.decision
        self._coordinator.prefilled(attempt.booking_id)
        if decision.prefill and not output.route.prefill_worker:
            self._coordinator.report_failed_hand_off(decision.prefill)

    def _on_ended(self, attempt: Attempt, ending: AttemptEnded) -> None:
        """Tell the policy why the attempt has ended early."""
        self._close_attempt()
        self._sink.flush()  # what a saturated output stream has put off must not wait for the next worker
        state = attempt.state
        now = time.monotonic()
        match ending:
            case WorkerError(error=error):
                self._policy.on_error(state, error, now)
            case WorkerLost(worker_id=worker_id, reason=reason):
                self._coordinator.report_failure(worker_id, reason)
                if self._policy.on_lost(state, worker_id, reason, now):
                    log.warning("Worker %s was lost in mid-request (%s).", worker_id, reason)
            case Migrated():
                self._policy.on_migrated(state, now)
            case Recalled():
                self._policy.on_recalled(state, now)
        if state.accepted:
            self._count_move()

    def _count_move(self) -> None:
        progress = self._progress
        for choice in self._open_choices:
            progress.moves[choice] += 1
        progress.migrations = max(progress.moves)


async def run_together(run: Callable[[int], Coroutine[Any, Any, None]], numbers: Sequence[int]) -> None:
    """Run it for each number at once. The first failure cancels the others, and is raised as it is."""
    if len(numbers) == 1:
        await run(numbers[0])
        return
    try:
        async with asyncio.TaskGroup() as tasks:
            for number in numbers:
                tasks.create_task(run(number))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
