"""One request's stream of outputs to the proxy, and the account of the route it took."""

import asyncio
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
        self._writing: asyncio.Future[None] | None = None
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
        if request.sampling.answered:  # all but the last of a resumed prompt had been computed, on the lost worker
            again = max(0, request.prompt_len - 1 - route.cached_tokens)
            route.recomputed_tokens = max(route.recomputed_tokens, again)
        output = pb.Output(tokens=tokens, prompt_scores=prompt_scores)
        if route != self._route_sent:
            self._route_sent.CopyFrom(route)
            output.route.CopyFrom(route)
        self._writing = asyncio.ensure_future(self._context.write(output))
        self._writing.add_done_callback(lambda write: write.cancelled() or write.exception())
        await asyncio.shield(self._writing)

    async def hand_back(self) -> None:
        """gRPC takes one write at a time, and the dismissal may have come in the middle of one."""
        if self._writing:
            await self._writing
        await self._context.write(pb.Output(handed_back=True))
