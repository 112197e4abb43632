"""Carries out the retry policy for one prompt: it makes attempts, one after another, until the choices have ended.

When an attempt ends early, each open choice goes on as a longer prompt, which ends with the tokens that were read so
far. Its seed, penalties and grammar follow from those, so the answer is the one that it would have been.

A failed hand-off does not end an attempt. The decode worker retries that itself: see decode_service/hand_off.py.
"""

import asyncio
import functools
import logging
import time
from array import array

from proxy.dispatch.active_attempts import ActiveAttempts
from proxy.dispatch.attempt import Attempt
from proxy.dispatch.endings import AttemptEnded, Migrated, Paused, Recalled, WorkerError, WorkerLost
from proxy.dispatch.retry_policy import GiveUp, RetryPolicy, Send, Wait
from proxy.processing.events import WorkerOutput
from proxy.processing.request import GenerationRequest, TokenizedPrompt
from proxy.routing.decision import RouteRequest
from proxy.routing.workers import Cluster
from serving_core.rpc import baton_pb2 as pb

log = logging.getLogger(__name__)


class PromptProgress:
    """How far one prompt has come. The retry loops of its choices share it."""

    def __init__(self, request: GenerationRequest, index: int) -> None:
        self.request = request
        self.index = index
        self.policy = RetryPolicy()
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
    """The attempts for all of a prompt's choices, or for one of them once they have had to part."""

    def __init__(self, cluster: Cluster, attempts: ActiveAttempts, progress: PromptProgress, choices: set[int]) -> None:
        self.prompt_index = progress.index
        self.open_choices = choices
        self._cluster = cluster
        self._attempts = attempts
        self._progress = progress
        self._policy = progress.policy
        self._attempt: Attempt | None = None
        self._attempt_number = 0

    async def start(self) -> None:
        """Make attempts until a worker has accepted one. Raises `ApiError` when the policy gives up."""
        prompt = await self._next_prompt()
        route_request = self._route_request(prompt)
        route = functools.partial(self._cluster.route, self._progress.request.model)
        while self.open_choices and self._attempt is None:
            self._attempts.refuse_if_shutting_down()
            match self._policy.next_step(route_request, route, time.monotonic()):
                case Send() as step:
                    await self._send(step, prompt)
                case Wait(seconds):
                    await asyncio.sleep(seconds)
                    self._policy.on_waited()
                case GiveUp(error):
                    raise error

    async def read(self) -> WorkerOutput | None:
        """The next tokens, or None once this loop is over. Choices that are still open then go on in its `fork`."""
        while self.open_choices:
            attempt = self._attempt
            if attempt is None:
                if len(self.open_choices) > 1 and self._progress.has_tokens:
                    return None
                await self.start()
                continue
            try:
                return self._record(attempt, await attempt.read())
            except AttemptEnded as ending:
                self._on_ended(attempt, ending)
        return None

    def fork(self) -> list["RetryLoop"]:
        """A loop for each open choice. Their answers differ, so they no longer have one prompt."""
        choices = sorted(self.open_choices)
        return [RetryLoop(self._cluster, self._attempts, self._progress, {choice}) for choice in choices]

    def abort_choice(self, choice: int) -> None:
        if choice not in self.open_choices:  # the worker has ended it meanwhile
            return
        self.open_choices.remove(choice)
        if not self.open_choices:
            self.close()
        elif self._attempt:
            self._attempt.abort_choice(choice)

    def close(self) -> None:
        """End the attempt under way, if there is one."""
        if self._attempt:
            self._attempts.close(self._attempt)
            self._attempt = None

    async def _next_prompt(self) -> TokenizedPrompt:
        progress = self._progress
        if not progress.has_tokens:
            return progress.request.prompts[progress.index]
        (choice,) = self.open_choices
        return await asyncio.to_thread(progress.resumed_prompt, choice)

    def _route_request(self, prompt: TokenizedPrompt) -> RouteRequest:
        engine_request = prompt.engine_request
        return RouteRequest(
            prompt_len=len(engine_request.prompt),
            max_tokens=engine_request.sampling.max_tokens,
            block_hashes=prompt.block_hashes,
            block_size=self._progress.request.model.info.block_size,
            streams=engine_request.sampling.choices,
        )

    async def _send(self, step: Send, prompt: TokenizedPrompt) -> None:
        attempt = self._attempts.open(self._progress.request, prompt.engine_request, step.attempt)
        self._attempt = attempt
        self._progress.num_attempts += 1
        self._attempt_number = self._progress.num_attempts
        if step.after:
            await self._attempts.wait_for_prefill(step.after, step.timeout_s)
        try:
            await attempt.start()
        except AttemptEnded as ending:
            self._on_ended(attempt, ending)
            return
        moved_from = self._policy.on_accepted(attempt.state)
        if moved_from:
            self._cluster.events.note_move(moved_from, attempt.decision.decode)

    def _record(self, attempt: Attempt, output: pb.Output) -> WorkerOutput:
        """Keep the tokens, as a later attempt would go on from them."""
        progress = self._progress
        if not attempt.state.num_tokens:
            self._on_first_tokens(attempt, output)
        tokens = output.tokens[:]
        attempt.state.num_tokens += len(tokens)
        for token in tokens:
            progress.answers[token.choice].append(token.id)
            if token.finish_reason:
                self.open_choices.discard(token.choice)
        if not self.open_choices:
            self.close()
        worker = attempt.decision.decode
        return WorkerOutput(
            progress.index, tokens, output, worker, self._attempt_number, progress.migrations, time.monotonic()
        )

    def _on_first_tokens(self, attempt: Attempt, output: pb.Output) -> None:
        decision = attempt.decision
        self._attempts.prefilled(decision)
        if decision.prefill and not output.route.prefill_worker:
            self._cluster.report_failed_hand_off(decision.prefill)

    def _on_ended(self, attempt: Attempt, ending: AttemptEnded) -> None:
        """Tell the policy why the attempt has ended early."""
        self.close()
        state = attempt.state
        now = time.monotonic()
        match ending:
            case WorkerError(error=error):
                self._policy.on_error(state, error, now)
            case WorkerLost(worker_id=worker_id, reason=reason):
                self._cluster.report_failure(worker_id, reason)
                if self._policy.on_lost(state, worker_id, reason, now):
                    log.warning("Worker %s was lost in mid-request (%s).", worker_id, reason)
            case Migrated():
                self._policy.on_migrated(state, now)
            case Recalled():
                self._policy.on_recalled(state, now)
            case Paused():
                self._policy.on_paused(now)
        if state.accepted and not isinstance(ending, Paused):
            self._count_move()

    def _count_move(self) -> None:
        progress = self._progress
        for choice in self.open_choices:
            progress.moves[choice] += 1
        progress.migrations = max(progress.moves)
