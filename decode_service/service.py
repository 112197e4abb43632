"""Answers a request for the proxy, with the prompt computed here or on the prefill worker that the proxy names."""

import asyncio

import grpc

from decode_service.answer import Answer
from decode_service.hand_off import HandOff
from kv_transfer.fetch import Fetcher
from model_engine.engine import Engine
from serving_core.messages import baton_pb2 as pb
from serving_core.messages.convert import token_message
from serving_core.messages.rpc import Channels, Context, paired_call
from serving_core.request import FinishReason, Part
from serving_core.scheduler import Admitted, Dropped, Event, Sampled


class DecodeService:
    def __init__(self, me: pb.WorkerInfo, engine: Engine, fetcher: Fetcher, channels: Channels) -> None:
        self._me, self._engine = me, engine
        self._hand_off = HandOff(me, engine, fetcher, channels)

    async def Generate(self, message: pb.GenerateRequest, context: Context) -> None:
        part = Part.DECODE if message.HasField("prefill") else Part.WHOLE
        async with paired_call(self._me, message.pairing, context):
            with self._engine.open(message.job, part) as (request, events):
                answer = Answer(request, context)
                if part is Part.WHOLE:
                    self._engine.add(request)
                await context.write(pb.Output())
                if part is Part.WHOLE or not await self._hand_off.run(message, request, events, answer):
                    await _relay(events, answer, context)


async def _relay(events: asyncio.Queue[Event], answer: Answer, context: Context) -> None:
    """Send tokens as they come. Those that piled up behind a slow reader go in one message."""
    tokens = []
    while True:
        finish_reason: FinishReason | None = None
        match await events.get():
            case Admitted():
                answer.prefill_started()
            case Sampled(token=token, finish_reason=finish_reason):
                tokens.append(token_message(token))
            case Dropped(reason=reason):
                await context.abort(grpc.StatusCode.INTERNAL, reason)
        if finish_reason or (tokens and events.empty()):
            await answer.send(tokens, finish_reason)
            tokens = []
        if finish_reason:
            return
