"""Selects the transport for each pair of ranks, and falls back from ipc if it turns out not to work."""

import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from kv_transfer.transports.base import BlockBatch, OpenTransfer, TransferError, Transport
from kv_transfer.transports.host_id import host_id
from kv_transfer.transports.ipc.mappings import CannotMap
from serving_core.rpc import baton_pb2 as pb

_FASTEST_FIRST = ("ipc", "ucx", "nccl", "tcp")


@dataclass(frozen=True)
class Choice:
    """A pair's transports in the order to try them, and why each faster one was passed over."""

    transports: Sequence[str]
    passed_over: Sequence[str] = ()


def choose(sender: pb.RankAddress, receiver: pb.RankAddress) -> Choice:
    """Both ends get the same answer. Only ipc can fail to open, so only it has a fallback."""
    transports = []
    passed_over = []
    for name in _FASTEST_FIRST:
        if not any(name in end.transports or name in end.lacks for end in (sender, receiver)):
            continue
        obstacle = _obstacle(name, sender, receiver)
        if obstacle:
            passed_over.append(f"no {name}, as {obstacle}")
            continue
        transports.append(name)
        if name != "ipc":
            break
    return Choice(transports, passed_over)


def _obstacle(name: str, sender: pb.RankAddress, receiver: pb.RankAddress) -> str | None:
    for role, end in (("sender", sender), ("receiver", receiver)):
        if name not in end.transports:
            return f"the {role} {end.lacks.get(name, 'has another --transport')}"
    if name == "ipc" and sender.host != receiver.host:
        return "the two are on different hosts"
    return None


class RankTransport:
    """A rank's open transports, as one `Transport`. Only with `auto` are there several."""

    def __init__(
        self, name: str, transports: Sequence[Transport], lacks: Mapping[str, str] | None = None, gpu_bytes: int = 0
    ) -> None:
        """`lacks` says why `auto` has not opened a transport, in words that follow "this rank"."""
        self.name = name
        self.gpu_bytes = gpu_bytes  # that it has taken outside torch's allocator
        self.transports = {transport.name: transport for transport in transports}
        addresses = {transport.name: transport.address for transport in transports}
        self._own = pb.RankAddress(host=host_id(), transports=addresses, lacks=lacks)
        self.address = self._own.SerializeToString()

    @property
    def reason(self) -> str:
        """What `auto` will choose, for the start-up line. It is empty where there is no choice."""
        if self.name != "auto":
            return ""
        uses = {"ipc": "ipc within this host", "ucx": "ucx to peers with RDMA", "tcp": "else tcp"}
        offered = ", ".join(use for name, use in uses.items() if name in self.transports).removeprefix("else ")
        lacks = [f"no {name}, as it {why}" for name, why in sorted(self._own.lacks.items())]
        return "; ".join([offered, *lacks])

    @contextlib.asynccontextmanager
    async def sending(self, transfer_id: bytes, peer: bytes) -> AsyncIterator[OpenTransfer]:
        receiver = _parse_address(peer)
        choice = _choose_or_fail(self._own, receiver)
        candidates: list[OpenTransfer] = []

        async def send(batch: BlockBatch) -> None:
            try:
                await candidates[0](batch)
            except CannotMap:
                if len(candidates) == 1:
                    raise
                del candidates[0]  # no byte has crossed, so retry on the next transport
                await candidates[0](batch)

        async with contextlib.AsyncExitStack() as stack:
            # Open them all now, since only the receiver can tell which one will be used.
            for name in choice.transports:
                opening = self.transports[name].sending(transfer_id, receiver.transports[name])
                candidates.append(await stack.enter_async_context(opening))
            yield OpenTransfer(send, choice.transports[0])

    @contextlib.asynccontextmanager
    async def receiving(self, transfer_id: bytes, peer: bytes) -> AsyncIterator[OpenTransfer]:
        sender = _parse_address(peer)
        choice = _choose_or_fail(sender, self._own)
        reasons = list(choice.passed_over)
        async with contextlib.AsyncExitStack() as stack:
            for name in choice.transports:
                try:
                    opening = self.transports[name].receiving(transfer_id, sender.transports[name])
                    transfer = await stack.enter_async_context(opening)
                    break
                except CannotMap as error:
                    if name == choice.transports[-1]:
                        raise
                    reasons.insert(0, f"no ipc, as {error}")
            if transfer.transport == "ipc":
                reasons = ["the sender's memory is mapped here"] if self.name == "auto" else []
            if transfer.reason:
                reasons.append(transfer.reason)
            yield OpenTransfer(transfer.move, transfer.transport, "; ".join(reasons))

    async def close(self) -> None:
        for transport in self.transports.values():
            await transport.close()


def _choose_or_fail(sender: pb.RankAddress, receiver: pb.RankAddress) -> Choice:
    choice = choose(sender, receiver)
    if not choice.transports:
        raise TransferError(f"no transport joins the two workers: {'; '.join(choice.passed_over)}")
    return choice


def _parse_address(address: bytes) -> pb.RankAddress:
    try:
        return pb.RankAddress.FromString(address)
    except DecodeError:
        raise TransferError("the peer's address does not list its transports") from None
