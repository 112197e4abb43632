"""Answers a request for the proxy, with the prompt computed here or on the prefill worker that the proxy names."""

import asyncio

import grpc

from decode_service.hand_off import HandOff
from decode_service.output_stream import OutputStream
from decode_service.response_writer import ResponseWriter
from kv_transfer.fetch import Fetcher
from kv_transfer.prefix import PrefixFetcher
from model_engine.engine import Engine
from serving_core.errors import InvalidRequest, Unavailable
from serving_core.request import Phase, Request
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc.channels import Channels, Context, check_identity, paired_call
from serving_core.rpc.convert import prompt_logprob_messages, token_message
from serving_core.scheduling.outputs import Admitted, Dropped, Event, Sampled
from serving_core.telemetry.request_metrics import RequestMetrics
from serving_core.telemetry.tracing import Span, Tracer


class DecodeService:
    def __init__(
        self,
        me: pb.WorkerInfo,
        engine: Engine,
        fetcher: Fetcher,
        prefixes: PrefixFetcher,
        channels: Channels,
        meters: RequestMetrics,
        tracer: Tracer,
    ) -> None:
        self._me, self._engine, self._prefixes, self._meters, self._tracer = me, engine, prefixes, meters, tracer
        self._hand_off = HandOff(me, engine, fetcher, channels)
        self._output_streams: dict[str, OutputStream] = {}

    async def Generate(self, message: pb.GenerateRequest, context: Context) -> None:
        with self._tracer.serving(
            "Generate", message.engine_request.request_id, message.engine_request.traceparent
        ) as span:
            span.fields["worker"] = self._me.id
            await self._generate(message, context, span)

    async def _generate(self, message: pb.GenerateRequest, context: Context, span: Span) -> None:
        part = Phase.DECODE if message.HasField("prefill") else Phase.WHOLE
        async with (
            paired_call(self._me, message.pairing, context),
            self._engine.open(message.engine_request, part) as (request, events),
        ):
            output_stream = self._output_streams.get(message.output_stream)
            answer = ResponseWriter(request, context, self._meters, span, output_stream, message.tag)
            answer.queued = part is Phase.DECODE or self._engine.open_requests > 1
            await context.write(
                pb.Output(request_id=request.id, on_output_stream=output_stream is not None, queued=answer.queued)
            )
            try:
                async with self._engine.until_migrated(request):
                    if part is Phase.DECODE:
                        await self._hand_off.run(message, request, events, answer)
                    else:
                        keys = request.block_hasher.full_block_hashes(request.tokens, request.max_cache_hit_tokens)
                        blocks = await self._prefixes.fetch(message.source, keys)
                        answer.route.fetched_tokens = blocks * self._engine.scheduler_config.block_size
                        self._engine.add(request)
                    await _relay(request, events, answer, context)
            except Unavailable:
                if not self._engine.draining:
                    raise
                await answer.migrate()
            finally:
                answer.close()

    async def StreamOutputs(self, message: pb.StreamOutputsRequest, context: Context) -> None:
        await check_identity(self._me, message.worker_id, context)
        if not message.output_stream or message.output_stream in self._output_streams:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a trunk needs a name of its own")
        output_stream = self._output_streams[message.output_stream] = OutputStream()
        try:
            await output_stream.run(context)
        finally:
            del self._output_streams[message.output_stream]

    async def AbortChoice(self, message: pb.AbortChoiceRequest, context: Context) -> pb.Nothing:
        """That choice then never finishes, so the caller closes the stream once it has all that it wants."""
        async with paired_call(self._me, message.pairing, context):
            self._engine.abort_choice(message.request_id, message.choice)
        return pb.Nothing()


async def _relay(request: Request, events: asyncio.Queue[Event], answer: ResponseWriter, context: Context) -> None:
    """Send tokens as they come. Those that piled up behind a slow reader go in one message."""
    tokens = []
    while answer.unfinished:
        match await events.get():
            case Admitted():
                answer.prefill_started()
                await answer.tell_admitted()
            case Sampled(token=token, choice=choice, finish_reason=finish_reason):
                tokens.append(token_message(token, choice, finish_reason))
            case Dropped(request=dropped, reason=reason):
                if dropped.logits_processor and dropped.logits_processor.failure:
                    raise InvalidRequest(
                        f"The answer cannot be held to its format: {dropped.logits_processor.failure}."
                    )
                await context.abort(grpc.StatusCode.INTERNAL, reason)
        if tokens and events.empty():
            await answer.send(tokens, () if answer.begun else await prompt_logprob_messages(request.prompt_logprobs))
            tokens = []
