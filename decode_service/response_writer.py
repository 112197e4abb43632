"""One request's stream of outputs to the proxy, and the account of the route it took."""

import asyncio
import time
from collections.abc import Sequence

from decode_service.output_stream import OutputStream
from serving_core.request import Request
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc.channels import Context
from serving_core.telemetry.request_metrics import RequestMetrics, RequestTimer
from serving_core.telemetry.tracing import Span


class ResponseWriter:
    def __init__(
        self,
        request: Request,
        context: Context,
        meters: RequestMetrics,
        span: Span,
        output_stream: OutputStream | None = None,
        tag: int = 0,
    ) -> None:
        self._output_stream, self._tag = output_stream, tag
        self.span, self._meters = span, meters
        self.route = pb.Route(cached_tokens=request.prompt_len)
        self.unfinished = request.sampling.choices
        self.queued = False  # as far as the proxy knows
        self._request, self._context = request, context
        self._counts_sent: tuple[int, int] | None = None  # None: the next output carries the route in any case
        self._writing: asyncio.Future[None] | None = None
        self._arrived_at = time.monotonic()
        self._clock = RequestTimer(meters, self._arrived_at)
        self._started_at = self._first_token_at = 0.0

    @property
    def begun(self) -> bool:
        return bool(self._first_token_at)

    def prefill_started(self) -> None:
        if not self._started_at:
            self._started_at = time.monotonic()
            self.route.queue_ms = 1e3 * (self._started_at - self._arrived_at)

    async def tell_admitted(self) -> None:
        """From here on, the proxy may blame this request if the worker is lost."""
        if self.queued and self.unfinished:  # the first token can end it before its blocks are reserved
            await self._write(pb.Output(admitted=True))
            self.queued = False

    def got_room(self) -> None:
        if self.begun:
            self.route.room_ms, self._counts_sent = 1e3 * (time.monotonic() - self._first_token_at), None

    def handed_off(self) -> None:
        self.route.handoff_ms, self._counts_sent = 1e3 * (time.monotonic() - self._first_token_at), None

    async def send(self, tokens: Sequence[pb.Token], prompt_logprobs: Sequence[pb.Token] = ()) -> None:
        route, request, now = self.route, self._request, time.monotonic()
        output = pb.Output(tokens=tokens, prompt_logprobs=prompt_logprobs)
        recomputed = request.recomputed_tokens
        for branch in tuple(request.children.values()):  # the stepping thread fills it
            recomputed += branch.recomputed_tokens
        if (counts := (request.cached_tokens, recomputed)) != self._counts_sent:
            self._counts_sent = counts
            self._update_route(recomputed, now)
            output.route.CopyFrom(route)
        for token in tokens:
            self._clock.token(token.choice, now)
            if reason := token.finish_reason:
                self.unfinished -= 1
                self._clock.ended(token.choice, reason, request.prompt_len, route.queue_ms, route.prefill_ms)
        await self._write(output)

    async def _write(self, output: pb.Output) -> None:
        if self._output_stream:
            self._output_stream.put(self._tag, output)
            return
        while self._writing and not self._writing.done():  # gRPC takes one write at a time
            await asyncio.wait([self._writing])
        self._writing = asyncio.ensure_future(self._context.write(output))
        self._writing.add_done_callback(lambda write: write.cancelled() or write.exception())
        await asyncio.shield(self._writing)

    def _update_route(self, recomputed: int, now: float) -> None:
        route, request = self.route, self._request
        route.cached_tokens = min(route.cached_tokens, request.cached_tokens)
        if not self.begun:
            self._first_token_at = now
            route.prefill_ms = 1e3 * (now - self._started_at)
            if not route.prefill_worker:  # which counts its own
                self._meters.prompt(request.prompt_len, route.cached_tokens)
        if (
            request.sampling.num_resumed_tokens
        ):  # all but the last of a resumed prompt had been computed, on the lost worker
            recomputed = max(recomputed, request.prompt_len - 1 - route.cached_tokens)
        route.recomputed_tokens = recomputed

    def close(self) -> None:
        """Fill the span in, however far the answer came."""
        if self._output_stream:
            self._output_stream.put(self._tag, None)
        handed_off_at, now = self._first_token_at + self.route.handoff_ms / 1e3, time.monotonic()
        marks = [at for at in (self._arrived_at, self._started_at, self._first_token_at, handed_off_at) if at]
        stages = zip(("queue", "prefill", "handoff", "decode"), marks, [*marks[1:], now], strict=False)
        self.span.stages += [(name, start, end) for name, start, end in stages if end > start]
        self.span.fields |= {"prompt_tokens": self._request.prompt_len, "output_tokens": self._clock.tokens}
        if self.begun:
            told = self.route.ListFields()
            self.span.fields |= {f.name: round(value, 2) if isinstance(value, float) else value for f, value in told}

    async def migrate(self) -> None:
        """gRPC takes one write at a time, and the dismissal may have come in the middle of one."""
        if self._writing:
            await self._writing
        await self._context.write(pb.Output(migrate=True))
