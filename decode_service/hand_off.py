"""The decode worker's part in a hand-off: ask for the prefill, reserve blocks once it starts, and fetch into them."""

import asyncio
import logging
from dataclasses import dataclass
from typing import Any

import grpc

from decode_service.response_writer import ResponseWriter
from kv_transfer.fetch import Fetcher
from kv_transfer.transports.base import TransferError
from model_engine.engine import Engine
from serving_core.request import Request
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc import baton_pb2_grpc as stubs
from serving_core.rpc.channels import Channels, pairing_with
from serving_core.scheduling.outputs import Admitted, Event

log = logging.getLogger(__name__)

# For a place in the prefill worker's queue, and again for the prefill itself. A dead or frozen peer is noticed much
# sooner, by the connection; this is for one that answers pings and yet does nothing.
_PREFILL_DEADLINE_S = 600.0


@dataclass(frozen=True)
class HandOff:
    me: pb.WorkerInfo
    engine: Engine
    fetcher: Fetcher
    channels: Channels

    async def run(
        self, message: pb.GenerateRequest, request: Request, events: asyncio.Queue[Event], answer: ResponseWriter
    ) -> None:
        """Unless the first tokens ended the answer, the engine now has the request: to decode, or to recompute."""
        peer = message.prefill
        message.engine_request.traceparent = answer.span.traceparent
        call = stubs.PrefillStub(self.channels.to(peer.id, peer.address)).Prefill(
            pb.PrefillRequest(
                pairing=pairing_with(peer.id, self.me), engine_request=message.engine_request, source=message.source
            )
        )
        transfer, first_tokens = None, list[int]()
        try:
            started = await _read(call, "started")
            answer.prefill_started()
            answer.route.cached_tokens, answer.route.fetched_tokens = started.cached_tokens, started.fetched_tokens
            if request.sampling.max_tokens > 1:
                self.engine.add(request)
                transfer = asyncio.create_task(self._transfer(peer, call, started.hold_id, request, events, answer))

            first = await _read(call, "first_tokens")
            first_tokens = [token.id for token in first.tokens]
            answer.route.prefill_worker = peer.id
            if self.me.transport != "auto":  # for which only a transfer can tell
                answer.route.transport = self.me.transport
            await answer.send(first.tokens, first.prompt_logprobs)
            if not answer.unfinished:
                return

            assert transfer
            fetched = await transfer
            answer.route.transferred_tokens = len(fetched)
            self.engine.received(request, first_tokens, fetched.stop)
            answer.handed_off()
            return
        except (TransferError, TimeoutError) as error:
            self.fetcher.fallbacks["hand_off"] += 1
            log.warning("The hand-off from %s failed (%s). Recomputing here.", peer.id, str(error) or "timed out")
        finally:
            call.cancel()
            if transfer:
                await _stop(transfer)
        self.engine.recompute(request, first_tokens)

    async def _transfer(
        self,
        peer: pb.Peer,
        prefill: Any,
        hold_id: str,
        request: Request,
        events: asyncio.Queue[Event],
        answer: ResponseWriter,
    ) -> range:
        """Wait for the reservation, and fetch what the cache lacks. Returns the positions fetched."""
        admitted = await events.get()
        assert isinstance(admitted, Admitted)
        answer.got_room()
        await answer.tell_admitted()
        size, length = self.engine.scheduler_config.block_size, request.prompt_len
        if prefill.done():  # this worker was full for longer than the hold. The peer may still have the whole blocks.
            hold_id, length = "", length - length % size
        hits = admitted.hit_tokens // size
        if keys := request.block_hasher.all_block_hashes(request.tokens, length)[hits:]:
            blocks = request.block_table.blocks[hits : hits + len(keys)]
            async with asyncio.timeout(_PREFILL_DEADLINE_S):
                fetched = await self.fetcher.fetch(peer, keys, blocks, hold_id)
            answer.route.transport = fetched.transport
        return range(admitted.hit_tokens, length)


async def _read(call: Any, expected: str) -> Any:
    try:
        async with asyncio.timeout(_PREFILL_DEADLINE_S):
            event = await call.read()
    except grpc.aio.AioRpcError as error:
        raise TransferError(error.details()) from error
    if event is grpc.aio.EOF or not event.HasField(expected):
        raise TransferError(f"the prefill worker sent no {expected}")
    return getattr(event, expected)


async def _stop(transfer: asyncio.Task[range]) -> None:
    """Return only once the transfer has ended, even if cancelled meanwhile: its blocks are released next."""
    transfer.cancel()
    ended = asyncio.gather(transfer, return_exceptions=True)
    try:
        await asyncio.shield(ended)
    except asyncio.CancelledError:
        await ended
        raise
