"""One request's stream of outputs to the proxy, and the account of the route it took."""

import time
from collections.abc import Sequence

from serving_core.messages import baton_pb2 as pb
from serving_core.messages.rpc import Context
from serving_core.request import Request


class Answer:
    def __init__(self, request: Request, context: Context) -> None:
        self.route = pb.Route(cached_tokens=request.prompt_len)
        self.unfinished = request.sampling.choices
        self._request, self._context = request, context
        self._route_sent = pb.Route()
        self._arrived_at = time.monotonic()
        self._started_at = self._first_token_at = 0.0

    @property
    def begun(self) -> bool:
        return bool(self._first_token_at)

    def prefill_started(self) -> None:
        if not self._started_at:
            self._started_at = time.monotonic()
            self.route.queue_ms = 1e3 * (self._started_at - self._arrived_at)

    def handed_off(self) -> None:
        self.route.handoff_ms = 1e3 * (time.monotonic() - self._first_token_at)

    async def send(self, tokens: Sequence[pb.Token], prompt_scores: Sequence[pb.Token] = ()) -> None:
        route, request = self.route, self._request
        self.unfinished -= sum(bool(token.finish_reason) for token in tokens)
        if not self.begun:
            self._first_token_at = time.monotonic()
            route.prefill_ms = 1e3 * (self._first_token_at - self._started_at)
        route.cached_tokens = min(route.cached_tokens, request.cached_tokens)
        route.recomputed_tokens = sum(part.recomputed_tokens for part in (request, *request.branches.values()))
        output = pb.Output(tokens=tokens, prompt_scores=prompt_scores)
        if route != self._route_sent:
            self._route_sent.CopyFrom(route)
            output.route.CopyFrom(route)
        await self._context.write(output)
