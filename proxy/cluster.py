"""The proxy's view of the workers: which model they serve, and which of them can take a request now."""

import asyncio
import hmac
import logging
import secrets
import time
from collections.abc import Callable, Collection
from typing import Any
from weakref import WeakKeyDictionary

import grpc

from proxy.errors import ApiError
from proxy.forecast import Profile, Share
from proxy.router import Ask, Booking, Router
from proxy.served_model import Presentation, ServedModel
from proxy.trunks import Trunks
from serving_core.directory.mirror import Entry, Mirror
from serving_core.messages import baton_pb2 as pb
from serving_core.messages import baton_pb2_grpc as stubs
from serving_core.messages.convert import capacity_of
from serving_core.messages.rpc import Channels
from serving_core.request import Capacity
from serving_core.step_time import StepTime
from serving_core.trust import OPEN, Trust

log = logging.getLogger(__name__)

_STRANGER = "--cluster-secret is not this proxy's"
_WATCH_S = 0.25
_LOAD_TIMEOUT_S, _SILENT_TIMEOUT_S = 1.0, 2.0
_DESCRIBE_TIMEOUT_S, _CHANGE_TIMEOUT_S = 30.0, 5.0
_SIZES = ("blocks_total", "block_size", "block_bytes", "max_model_len", "seats", "batch_tokens", "mixed_tokens")
_COUNTERS = (
    "running",
    "waiting",
    "receiving",
    "blocks_held",
    "preemptions",
    "steps",
    "computed_tokens",
    "largest_batch",
    "drafted_tokens",
    "accepted_tokens",
    "blocks_offloaded",
    "restored_blocks",
)


class Cluster:
    def __init__(
        self, mirror: Mirror, router: Router, trust: Trust = OPEN, presentation: Presentation | None = None
    ) -> None:
        self.mirror, self.router, self.channels = mirror, router, Channels(trust)
        self.trunks = Trunks()
        self.origin = secrets.token_hex(8)  # workers report their load by proxy, so that each can count the others'
        self.on_silence: Callable[[str], None] = lambda worker_id: None
        self.suspects: set[str] = set()  # whose hand-off failed. They are called at once, and not only when silent.
        self._capacities: dict[str, Capacity] = {}  # of the ready workers
        self._trust, self._presentation = trust, presentation or Presentation()
        self._model: ServedModel | None = None
        # Each worker is judged once. It goes by the entry, as an id can leave and come back with another address.
        self._mismatches = WeakKeyDictionary[Entry, str | None]()
        self._failed_at: dict[str, float] = {}

    @property
    def model_name(self) -> str | None:
        return self._model.names[0] if self._model else None

    async def watch(self) -> None:
        """Until cancelled: drop the dead, and adopt a model whenever no decoding worker matches the present one."""
        while True:
            suspects, self.suspects = self.suspects, set()
            named = (entry for name, entry in self.mirror.workers.items() if name in suspects)
            await asyncio.gather(*map(self._check_on, {*named, *self.mirror.silent(time.monotonic())}))
            for worker_id in self._failed_at.keys() - self.mirror.workers.keys():
                del self._failed_at[worker_id]
            self._catch_up()
            members = [entry for entry in self.mirror.workers.values() if self.mismatch(entry) != _STRANGER]
            decoders = [entry for entry in members if entry.info.role != "prefill"] or members
            states = [self.state(entry) for entry in decoders]
            if decoders and (self._model is None or set(states) == {"mismatched"}):
                await self._adopt(min(decoders, key=lambda entry: self._failed_at.get(entry.info.id, 0)).info)
            else:
                await asyncio.sleep(_WATCH_S)

    def mismatch(self, entry: Entry) -> str | None:
        worker = entry.info
        if entry not in self._mismatches:
            if not hmac.compare_digest(worker.proof, self._trust.proof(worker.id, worker.address)):
                self._mismatches[entry] = _STRANGER
            elif self._model:
                self._mismatches[entry] = self._model.mismatch(worker)
            if difference := self._mismatches.get(entry):
                log.warning("%s gets no requests: its %s.", worker.id, difference)
        return self._mismatches.get(entry)

    def state(self, entry: Entry) -> str:
        if self.mismatch(entry):
            return "mismatched"
        if self._model is None:
            return "unreachable" if entry.info.id in self._failed_at else "starting"
        if entry.heard_at < self._failed_at.get(entry.info.id, 0):
            return "unreachable"
        if entry.load.stalled:
            return "stalled"
        return "draining" if entry.info.draining else "ready"

    def ready(self) -> list[pb.WorkerInfo]:
        return [entry.info for entry in self.mirror.workers.values() if self.state(entry) == "ready"]

    def report_failure(self, worker_id: str) -> None:
        self._failed_at[worker_id] = time.monotonic()
        self.mirror.changed.add(worker_id)

    def serving(self) -> tuple[ServedModel, set[Capacity]]:
        """The model, and the sizes of the workers that would decode it. A 503 if no request can be served now."""
        self._catch_up()
        if self._model is None or not self._capacities:
            raise ApiError(503, "No worker is ready. See /cluster.")
        workers = self.mirror.workers
        decoders = {size for name, size in self._capacities.items() if workers[name].info.role != "prefill"}
        return self._model, decoders or set(self._capacities.values())

    def dispatch(self, model: ServedModel, ask: Ask, excluded: Collection[str]) -> Booking | None:
        if model is not self._model:  # it was tokenized for workers that have gone
            return None
        self._catch_up()
        return self.router.dispatch(ask, self.mirror.prefix_lengths(ask.keys), time.monotonic(), excluded)

    def peer(self, worker_id: str) -> pb.Peer:
        return pb.Peer(id=worker_id, address=self.mirror.workers[worker_id].info.address)

    async def change(self, worker_id: str, *, role: str = "", drain: bool = False) -> dict[str, Any]:
        entry = self.mirror.workers.get(worker_id)
        if entry is None or self.mismatch(entry) == _STRANGER:
            raise ApiError(404, f"There is no worker {worker_id[:100]!r}. See /cluster.", "id")
        try:
            change = pb.ChangeRequest(worker_id=worker_id, role=role, drain=drain)
            self.mirror.revise(await self._stub(entry.info).Change(change, timeout=_CHANGE_TIMEOUT_S))
        except grpc.aio.AioRpcError as error:
            raise ApiError(503, f"Worker {worker_id} did not answer ({error.details()}).") from None
        return self._description(entry)

    async def describe_workers(self) -> list[dict[str, Any]]:
        return list(await asyncio.gather(*map(self._describe, list(self.mirror.workers.values()))))

    async def close(self) -> None:
        await self.channels.close()
        if self._model:
            await self._model.checker.close()

    def _catch_up(self) -> None:
        """Tell the router of the workers that have news."""
        while self.mirror.changed:
            entry = self.mirror.workers.get(name := self.mirror.changed.pop())
            self._capacities.pop(name, None)
            if entry is None or (state := self.state(entry)) not in ("ready", "draining"):
                self.router.forget(name)
                continue
            if state == "ready":
                self._capacities[name] = capacity_of(entry.info)
            self.router.observe(self.profile(entry))

    def profile(self, entry: Entry) -> Profile:
        info, load, capacity, others = entry.info, entry.load, capacity_of(entry.info), Share(as_of=entry.heard_at)
        for origin, share in load.shares.items():
            if origin != self.origin:
                others.backlog_s += share.backlog_s
                others.streams, others.context = others.streams + share.streams, others.context + share.context
        step = load.step_time
        return Profile(
            info.id,
            info.role,
            routable=not info.draining,
            room=capacity.room(0),
            slots=capacity.slots,
            seats=info.seats,
            batch_tokens=info.batch_tokens,
            mixed_tokens=info.mixed_tokens,
            step=StepTime(step.fixed_s, step.token_s, step.pair_s, step.key_s) if step.ByteSize() else StepTime(),
            transfer_s=load.transfer_s,
            others=others,
        )

    async def _check_on(self, entry: Entry) -> None:
        """A worker that still answers stays, so that no fault of the directory's can empty the cluster."""
        if not await self._ask_load(entry, _SILENT_TIMEOUT_S) and entry in self.mirror.silent(time.monotonic()):
            self.mirror.remove(entry.info.id)
            self.on_silence(entry.info.id)

    async def _ask_load(self, entry: Entry, timeout_s: float) -> bool:
        if self.mismatch(entry) == _STRANGER:  # anyone who can write to Redis could have named that address
            return False
        try:
            entry.load = await self._stub(entry.info).GetLoad(pb.Peer(id=entry.info.id), timeout=timeout_s)
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
                self.report_failure(entry.info.id)
            return False
        entry.heard_at = time.monotonic()
        self.mirror.changed.add(entry.info.id)
        return True

    async def _describe(self, entry: Entry) -> dict[str, Any]:
        await self._ask_load(entry, _LOAD_TIMEOUT_S)  # a heartbeat's can be a second old
        return self._description(entry)

    def _description(self, entry: Entry) -> dict[str, Any]:
        worker, load = entry.info, entry.load
        return {
            **{
                name: getattr(worker, name)
                for name in ("id", "role", "pid", "address", "device", "transport", "kernels", "threads", "tp", "pp")
            },
            "transport_reason": worker.transport_reason or None,
            "state": self.state(entry),
            "mismatch": self.mismatch(entry),
            **{name: getattr(load, name) for name in _COUNTERS},
            "step_time": {field.name: getattr(load.step_time, field.name) for field in pb.StepTime.DESCRIPTOR.fields},
            "transfer_s": load.transfer_s,
            "received_bytes_s": load.received_bytes_s,
            **{name: getattr(worker, name) for name in _SIZES},
            "blocks_indexed": len(entry.keys),
        }

    async def _adopt(self, worker: pb.WorkerInfo) -> None:
        try:
            text_model = await self._stub(worker).Describe(pb.Peer(id=worker.id), timeout=_DESCRIBE_TIMEOUT_S)
        except grpc.aio.AioRpcError as error:
            if worker.id not in self._failed_at:
                advice = "Check the network, and that --cluster-ca is set here if and only if it has --cluster-cert"
                log.warning("Cannot reach %s at %s: %s. %s.", worker.id, worker.address, error.details(), advice)
            self.report_failure(worker.id)
            await asyncio.sleep(_WATCH_S)
            return
        former, self._model = self._model, await asyncio.to_thread(ServedModel, worker, text_model, self._presentation)
        self._mismatches = WeakKeyDictionary(
            {entry: why for entry, why in self._mismatches.items() if why == _STRANGER}
        )
        self.mirror.changed.update(self.mirror.workers)
        if former:
            await former.checker.close()

    def _stub(self, worker: pb.WorkerInfo) -> stubs.WorkerStub:
        return stubs.WorkerStub(self.channels.to(worker.id, worker.address))
