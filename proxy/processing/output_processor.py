"""Turns the workers' tokens into text, and ends a choice at its first stop string (see stop_checker.py)."""

from collections.abc import Callable, Sequence

from proxy.processing.detokenizer import IncrementalDetokenizer
from proxy.processing.events import Delta, FinishInfo, RouteInfo, WorkerOutput
from proxy.processing.request import GenerationRequest, TokenizedPrompt
from serving_core.rpc import baton_pb2 as pb


class _PromptState:
    """What has come for one prompt."""

    def __init__(self, request: GenerationRequest, prompt: TokenizedPrompt) -> None:
        prompt_ids = prompt.engine_request.prompt
        self.detokenizers = {  # of the open choices
            choice: IncrementalDetokenizer(request.model.tokenizer, prompt_ids, request.output)
            for choice in range(request.n)
        }
        self.routes: dict[int, pb.Route] = {}  # the latest of each attempt that has given tokens, the earliest first
        self.first_token_at = 0.0
        self.unsent_prompt_logprobs: dict[int, Sequence[pb.Token]] = {}  # by choice

    def begin(self, output: WorkerOutput) -> None:
        self.first_token_at = output.read_at
        prompt_logprobs = list(output.message.prompt_logprobs)
        if prompt_logprobs:
            self.unsent_prompt_logprobs = dict.fromkeys(self.detokenizers, prompt_logprobs)

    def finish_info(self, finish_reason: str, last_output: WorkerOutput) -> FinishInfo:
        routes = list(self.routes.values())
        first = routes[0]
        since_first_token_ms = 1e3 * (last_output.read_at - self.first_token_at)
        route = RouteInfo(
            prefill_worker=first.prefill_worker or None,
            decode_worker=last_output.decode_worker,
            transport=first.transport or None,
            transferred_tokens=sum(route.transferred_tokens for route in routes),
            fetched_tokens=sum(route.fetched_tokens for route in routes),
            recomputed_tokens=sum(route.recomputed_tokens for route in routes),
            migrations=last_output.migrations,
            queue_ms=round(first.queue_ms, 2),
            prefill_ms=round(first.prefill_ms, 2),
            handoff_ms=round(first.handoff_ms, 2),
            room_ms=round(first.room_ms, 2),
            decode_ms=round(max(0.0, since_first_token_ms - first.handoff_ms), 2),
        )
        return FinishInfo(finish_reason, first.cached_tokens, route)


class OutputProcessor:
    """Makes one request's deltas. It never sees a retry: each choice's tokens simply come in order."""

    def __init__(self, request: GenerationRequest, abort_choice: Callable[[int, int], None]) -> None:
        """`abort_choice(prompt_index, choice)` is called for a choice that a stop string ends before its worker has."""
        self._n = request.n
        self._echo_only = request.output.echo_only
        self._abort_choice = abort_choice
        self._prompts = [_PromptState(request, prompt) for prompt in request.prompts]
        self._num_open = len(request.prompts) * request.n
        self._routes: dict[int, RouteInfo] = {}  # by prompt, as of its latest choice to end

    @property
    def finished(self) -> bool:
        return not self._num_open

    @property
    def route(self) -> RouteInfo:
        """The first prompt's, once the request has finished."""
        return self._routes[0]

    def process(self, output: WorkerOutput) -> list[Delta]:
        """A delta for each token of a choice that is still open."""
        prompt = self._prompts[output.prompt_index]
        message = output.message
        first_route = None
        if not prompt.routes:
            prompt.begin(output)
            first_route = message.route
        if message.HasField("route") or output.attempt not in prompt.routes:
            prompt.routes[output.attempt] = message.route

        deltas = []
        for token in output.tokens:
            choice = token.choice
            detokenizer = prompt.detokenizers.get(choice)
            if detokenizer is None:
                continue
            text, finish_reason = self._detokenize(detokenizer, token)
            finish = self._finish(output, token, finish_reason) if finish_reason else None
            tokens = () if self._echo_only else (token,)
            prompt_logprobs = prompt.unsent_prompt_logprobs.pop(choice, ())
            index = output.prompt_index * self._n + choice
            deltas.append(Delta(index, text, tokens, finish, prompt_logprobs, first_route))
            first_route = None
        return deltas

    def _detokenize(self, detokenizer: IncrementalDetokenizer, token: pb.Token) -> tuple[str, str]:
        """The text that is now safe to show, and the finish reason, which is empty while the choice goes on."""
        if self._echo_only:
            return "", "length"
        finish_reason = token.finish_reason
        is_end_token = finish_reason == "stop"
        text = "" if is_end_token else detokenizer.push(token.id)
        if finish_reason or detokenizer.stopped:
            text += detokenizer.finish()  # which may yet complete a stop string
            if detokenizer.stopped:
                finish_reason = "stop"
        return text, finish_reason

    def _finish(self, output: WorkerOutput, token: pb.Token, finish_reason: str) -> FinishInfo:
        prompt = self._prompts[output.prompt_index]
        del prompt.detokenizers[token.choice]
        self._num_open -= 1
        if not token.finish_reason:
            self._abort_choice(output.prompt_index, token.choice)
        finish = prompt.finish_info(finish_reason, output)
        self._routes[output.prompt_index] = finish.route
        return finish
