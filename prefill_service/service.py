"""Computes a prompt for a decode worker, and holds its blocks while that worker fetches them."""

import time

import grpc

from kv_transfer.prefix import PrefixFetcher
from model_engine.engine import Engine
from serving_core.request import Phase
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc.channels import Context, paired_call
from serving_core.rpc.convert import prompt_logprob_messages, token_message
from serving_core.scheduling.outputs import Admitted, Dropped, Sampled
from serving_core.telemetry.request_metrics import RequestMetrics
from serving_core.telemetry.tracing import Span, Tracer


class PrefillService:
    def __init__(
        self, me: pb.WorkerInfo, engine: Engine, prefixes: PrefixFetcher, meters: RequestMetrics, tracer: Tracer
    ) -> None:
        self._me, self._engine, self._prefixes, self._meters, self._tracer = me, engine, prefixes, meters, tracer

    async def Prefill(self, message: pb.PrefillRequest, context: Context) -> None:
        with self._tracer.serving(
            "Prefill", message.engine_request.request_id, message.engine_request.traceparent
        ) as span:
            span.fields |= {"worker": self._me.id, "prompt_tokens": len(message.engine_request.prompt)}
            await self._prefill(message, context, span)

    async def _prefill(self, message: pb.PrefillRequest, context: Context, span: Span) -> None:
        """The hold is the request itself, so it ends when the caller closes the stream or the scheduler drops it."""
        async with (
            paired_call(self._me, message.pairing, context),
            self._engine.open(message.engine_request, Phase.PREFILL) as (request, events),
            self._engine.until_migrated(request),
        ):
            blocks = await self._prefixes.fetch(
                message.source,
                request.block_hasher.full_block_hashes(request.tokens, request.max_cache_hit_tokens),
                evict_first=True,
            )
            self._engine.add(request)
            started, firsts = None, pb.Output()
            while True:
                match await events.get():
                    case Admitted(hit_tokens=hit_tokens) if started is None:
                        started = pb.PrefillEvent.Started(hold_id=request.id, cached_tokens=hit_tokens)
                        started.fetched_tokens = blocks * self._engine.scheduler_config.block_size
                        started_at, span.fields["cached_tokens"] = time.monotonic(), hit_tokens
                        self._meters.prompt(request.prompt_len, hit_tokens)
                        await context.write(pb.PrefillEvent(started=started))
                    case Sampled(token=token, choice=choice, finish_reason=finish_reason):
                        firsts.tokens.append(token_message(token, choice, finish_reason))
                        if len(firsts.tokens) == request.sampling.choices:
                            span.stages.append(("compute", started_at, time.monotonic()))
                            firsts.prompt_logprobs.extend(await prompt_logprob_messages(request.prompt_logprobs))
                            await context.write(pb.PrefillEvent(first_tokens=firsts))
                    case Dropped(reason=reason):
                        await context.abort(grpc.StatusCode.ABORTED, reason)
