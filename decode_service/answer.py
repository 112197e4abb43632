"""One request's stream of outputs to the proxy, and the account of the route it took."""

import time
from collections.abc import Sequence

from serving_core.messages import baton_pb2 as pb
from serving_core.messages.rpc import Context
from serving_core.request import FinishReason, Request


class Answer:
    def __init__(self, request: Request, context: Context) -> None:
        self.route = pb.Route(cached_tokens=request.prompt_len)
        self._request, self._context = request, context
        self._route_sent = pb.Route()
        self._arrived_at = time.monotonic()
        self._started_at = self._first_token_at = 0.0

    def prefill_started(self) -> None:
        if not self._started_at:
            self._started_at = time.monotonic()
            self.route.queue_ms = 1e3 * (self._started_at - self._arrived_at)

    def handed_off(self) -> None:
        self.route.handoff_ms = 1e3 * (time.monotonic() - self._first_token_at)

    async def send(self, tokens: Sequence[pb.Token], finish_reason: FinishReason | None) -> None:
        route = self.route
        if not self._first_token_at:
            self._first_token_at = time.monotonic()
            route.prefill_ms = 1e3 * (self._first_token_at - self._started_at)
        route.cached_tokens = min(route.cached_tokens, self._request.cached_tokens)
        route.recomputed_tokens = self._request.recomputed_tokens
        output = pb.Output(tokens=tokens, finish_reason=finish_reason)
        if route != self._route_sent:
            self._route_sent.CopyFrom(route)
            output.route.CopyFrom(route)
        await self._context.write(output)
