"""The proxy's view of the workers: which model they serve, and which of them can take a request now."""

import asyncio
import hmac
import logging
import time
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import grpc

from proxy.errors import ApiError
from proxy.router import Candidate
from proxy.served_model import Presentation, ServedModel
from serving_core.directory.mirror import Entry, Mirror
from serving_core.messages import baton_pb2 as pb
from serving_core.messages import baton_pb2_grpc as stubs
from serving_core.messages.convert import capacity_of
from serving_core.messages.rpc import Channels
from serving_core.request import Capacity
from serving_core.trust import OPEN, Trust

log = logging.getLogger(__name__)

_STRANGER = "--cluster-secret is not this proxy's"
_WATCH_S = 0.25
_LOAD_TIMEOUT_S, _SILENT_TIMEOUT_S = 1.0, 2.0
_DESCRIBE_TIMEOUT_S = 30.0


class Cluster:
    def __init__(self, mirror: Mirror, trust: Trust = OPEN, presentation: Presentation | None = None) -> None:
        self.mirror, self.channels = mirror, Channels(trust)
        self._trust, self._presentation = trust, presentation or Presentation()
        self._model: ServedModel | None = None
        # Each worker is judged once. It goes by the entry, as an id can leave and come back with another address.
        self._mismatches = WeakKeyDictionary[Entry, str | None]()
        self._failed_at: dict[str, float] = {}

    async def watch(self) -> None:
        """Until cancelled: drop the dead, and adopt a model whenever no decoding worker matches the present one."""
        while True:
            if silent := self.mirror.silent(time.monotonic()):
                await asyncio.gather(*map(self._check_on, silent))
            for worker_id in self._failed_at.keys() - self.mirror.workers.keys():
                del self._failed_at[worker_id]
            decoders = [entry for entry in self.mirror.workers.values() if entry.info.role != "prefill"]
            decoders = [entry for entry in decoders if self.mismatch(entry) != _STRANGER]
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
        return "unreachable" if entry.heard_at < self._failed_at.get(entry.info.id, 0) else "ready"

    def ready(self) -> list[pb.WorkerInfo]:
        return [entry.info for entry in self.mirror.workers.values() if self.state(entry) == "ready"]

    def report_failure(self, worker_id: str) -> None:
        self._failed_at[worker_id] = time.monotonic()

    def serving(self) -> tuple[ServedModel, set[Capacity]]:
        """The model, and the sizes of the workers that can decode it. A 503 if no request can be served now."""
        capacities = {capacity_of(worker) for worker in self.ready() if worker.role != "prefill"}
        if self._model is None or not capacities:
            raise ApiError(503, "No decode or unified worker is ready. See /cluster.")
        return self._model, capacities

    def candidates(self, model: ServedModel, job: pb.Job, keys: Sequence[bytes]) -> list[Candidate]:
        """The ready workers that are large enough for their part of `job`."""
        if model is not self._model:  # it was tokenized for workers that have gone
            return []
        lengths = self.mirror.prefix_lengths(keys)
        return [
            Candidate(worker.id, worker.role, lengths[worker.id] * worker.block_size)
            for worker in self.ready()
            if capacity_of(worker).room(len(job.prompt)) >= (1 if worker.role == "prefill" else job.sampling.max_tokens)
        ]

    async def describe_workers(self) -> list[dict[str, Any]]:
        return list(await asyncio.gather(*map(self._describe, list(self.mirror.workers.values()))))

    async def close(self) -> None:
        await self.channels.close()
        if self._model:
            await self._model.checker.close()

    async def _check_on(self, entry: Entry) -> None:
        """A worker that still answers stays, so that no fault of the directory's can empty the cluster."""
        if not await self._ask_load(entry, _SILENT_TIMEOUT_S) and entry in self.mirror.silent(time.monotonic()):
            self.mirror.remove(entry.info.id)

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
        return True

    async def _describe(self, entry: Entry) -> dict[str, Any]:
        await self._ask_load(entry, _LOAD_TIMEOUT_S)  # a heartbeat's can be a second old
        worker, load = entry.info, entry.load
        return {
            **{
                name: getattr(worker, name)
                for name in ("id", "role", "pid", "address", "device", "transport", "kernels")
            },
            "state": self.state(entry),
            "mismatch": self.mismatch(entry),
            **{field.name: getattr(load, field.name) for field in pb.Load.DESCRIPTOR.fields},
            "blocks_total": worker.blocks_total,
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
        if former:
            await former.checker.close()

    def _stub(self, worker: pb.WorkerInfo) -> stubs.WorkerStub:
        return stubs.WorkerStub(self.channels.to(worker.id, worker.address))
