"""The proxy's view of the workers: which of them can take a request now, and why the others cannot."""

import asyncio
import contextlib
import hmac
import secrets
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import grpc

from proxy.dispatch.output_stream import OutputStreams
from proxy.errors import ApiError
from proxy.monitoring.worker_events import WorkerEvents
from proxy.processing.served_model import ModelOverrides, ServedModel
from proxy.routing.cost_model import WorkerCosts, WorkerLoad
from proxy.routing.decision import RouteDecision, RouteRequest
from proxy.routing.model_adoption import ModelAdoption
from proxy.routing.router import Router
from serving_core.cost_model.step_time import StepTime
from serving_core.directory.mirror import Entry, Mirror
from serving_core.directory.release import OTHER_SECRET_FIX, ReleaseRecord, terms_of
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc import baton_pb2_grpc as stubs
from serving_core.rpc.auth import OPEN, ClusterAuth
from serving_core.rpc.channels import UNREACHABLE_FIX, Channels
from serving_core.rpc.convert import capacity_of
from serving_core.validation import Capacity

_STRANGER = "--cluster-secret is not this proxy's"
_STANDBY_FIX = (
    "Its release takes over once it has as many decoding workers as the present one. Start more, or drain those."
)
_WATCH_S = 0.25
_LOAD_TIMEOUT_S, _SILENT_TIMEOUT_S = 1.0, 2.0
_DESCRIBE_TIMEOUT_S, _CHANGE_TIMEOUT_S = 30.0, 5.0


@dataclass
class _Notes:
    """What this proxy has found out about one worker."""

    is_stranger: bool  # it is never called, as anyone who can write to Redis could have named that address
    difference: str | None = None  # from the release
    on_standby: bool = False  # it differs on purpose
    has_answered: bool = False
    failure: str | None = None  # of a call. A heartbeat does not clear it, only an answer.
    check: asyncio.Task[None] | None = None  # the last one


class Cluster:
    """Judges the mirror's workers, and keeps the router's table to those that may get requests."""

    def __init__(
        self, mirror: Mirror, router: Router, auth: ClusterAuth = OPEN, overrides: ModelOverrides | None = None
    ) -> None:
        self.mirror, self.router, self.channels = mirror, router, Channels(auth)
        self.output_streams = OutputStreams()
        self.events = WorkerEvents()
        self.origin = secrets.token_hex(8)  # workers report their load by proxy, so that each can count the others'
        self.on_silence: Callable[[str], None] = lambda worker_id: None
        self.on_handing_back: Callable[[Collection[str]], None] = lambda worker_ids: None
        self.suspects: set[str] = set()  # whose hand-off failed. They are called at once, and not only when silent.
        self._auth = auth
        self._capacities: dict[str, Capacity] = {}  # of the ready workers
        self._former_workers: set[str] = set()  # of the release before, which only its own streams may move to
        self._told_states: dict[str, str] = {}  # as the events last had them
        # It goes by the entry, as an id can leave and come back with another address.
        self._notes = WeakKeyDictionary[Entry, _Notes]()
        self._revised = asyncio.Event()
        mirror.on_revision = self._revised.set
        mirror.record = ReleaseRecord(auth)
        self._choice = ModelAdoption(
            mirror.record, overrides or ModelOverrides(), self._text_model, self.events, self._judge_afresh
        )

    @property
    def model_name(self) -> str | None:
        return self._choice.model.names[0] if self._choice.model else None

    @property
    def release_label(self) -> str | None:
        return self._choice.release.label if self._choice.release else None

    @property
    def has_random_weights(self) -> bool:
        return self._choice.model is not None and self._choice.model.info.random_weights

    async def watch(self) -> None:
        """Until cancelled: follow the release, call the doubtful workers, and move streams off those that leave."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_release())
            while True:
                self._revised.clear()
                for entry in self._doubtful():
                    self._notes_on(entry).check = tasks.create_task(self._check_on(entry))
                self._catch_up()
                if leaving := {name for name, entry in self.mirror.workers.items() if entry.info.migrating}:
                    self.on_handing_back(leaving)
                await self._pause()

    def mismatch(self, entry: Entry) -> str | None:
        notes = self._notes_on(entry)
        if notes.is_stranger:
            return _STRANGER
        return None if notes.on_standby else notes.difference

    def state(self, entry: Entry) -> str:
        notes = self._notes_on(entry)
        if self.mismatch(entry):
            return "mismatched"
        if notes.failure:
            return "unreachable"
        if entry.load.stalled:
            return "stalled"
        if entry.info.draining:
            return "draining"
        if self._choice.model is None:
            return "starting"
        return "standby" if notes.on_standby else "ready"

    def fix(self, entry: Entry) -> str | None:
        """What the operator can do about a worker that gets no requests."""
        if self._notes_on(entry).is_stranger:
            return OTHER_SECRET_FIX
        state = self.state(entry)
        if state == "mismatched" and self._choice.release:
            return self._choice.release.fix()
        return {"unreachable": UNREACHABLE_FIX, "standby": _STANDBY_FIX}.get(state)

    def ready(self) -> list[pb.WorkerInfo]:
        return [entry.info for entry in self.mirror.workers.values() if self.state(entry) == "ready"]

    def report_failure(self, worker_id: str, reason: str | None) -> None:
        """The worker gets no requests until it answers a call again."""
        if entry := self.mirror.workers.get(worker_id):
            cause = (reason or "no reason given").rstrip(".")
            self._notes_on(entry).failure = f"No answer at {entry.info.address}: {cause}."
            self.mirror.changed.add(worker_id)

    def serving(self) -> tuple[ServedModel, set[Capacity]]:
        """The model, and the sizes of the workers that would decode it. A 503 if no request can be served now."""
        self._catch_up()
        if self._choice.model is None or not self._capacities:
            raise ApiError(503, self._why_none_is_ready())
        workers = self.mirror.workers
        decoders = {size for name, size in self._capacities.items() if workers[name].info.role != "prefill"}
        return self._choice.model, decoders or set(self._capacities.values())

    def route(self, model: ServedModel, ask: RouteRequest, excluded: Collection[str]) -> RouteDecision | None:
        self._catch_up()
        excluded = {*excluded, *self._workers_not_for(model)}
        return self.router.route(ask, self.mirror.prefix_lengths(ask.block_hashes), time.monotonic(), excluded)

    def can_route(self, model: ServedModel, ask: RouteRequest) -> bool:
        self._catch_up()
        return self.router.can_route(ask, self._workers_not_for(model))

    def peer(self, worker_id: str) -> pb.Peer:
        return pb.Peer(id=worker_id, address=self.mirror.workers[worker_id].info.address)

    async def change(self, worker_id: str, *, role: str = "", drain: bool = False) -> Entry:
        entry = self.mirror.workers.get(worker_id)
        if entry is None or self.mismatch(entry) == _STRANGER:
            raise ApiError(404, f"There is no worker {worker_id[:100]!r}. See /cluster.", "id")
        try:
            change = pb.ChangeRequest(worker_id=worker_id, role=role, drain=drain)
            self.mirror.revise(await self._stub(entry.info).Change(change, timeout=_CHANGE_TIMEOUT_S))
        except grpc.aio.AioRpcError as error:
            raise ApiError(503, f"Worker {worker_id} did not answer ({error.details()}).") from None
        return entry

    async def refresh_load(self, entry: Entry) -> None:
        """Ask the worker for its load, as a heartbeat's can be a second old."""
        await self._ask_load(entry, _LOAD_TIMEOUT_S)

    def failure(self, entry: Entry) -> str | None:
        """Why the last call to the worker failed, until it answers another."""
        return self._notes_on(entry).failure

    async def close(self) -> None:
        await self.channels.close()
        await self._choice.close()

    def costs_of(self, entry: Entry) -> WorkerCosts:
        info, load, capacity, others = entry.info, entry.load, capacity_of(entry.info), WorkerLoad(as_of=entry.heard_at)
        for origin, share in load.shares.items():
            if origin != self.origin:
                others.backlog_s += share.backlog_s
                others.streams, others.context = others.streams + share.streams, others.context + share.context
        step = load.step_time
        return WorkerCosts(
            info.id,
            info.role,
            routable=not info.draining,
            room=capacity.room(0),
            slots=capacity.slots,
            max_num_seqs=info.max_num_seqs,
            batch_tokens=info.batch_tokens,
            mixed_tokens=info.mixed_tokens,
            step=StepTime(step.fixed_s, step.token_s, step.pair_s, step.key_s) if step.ByteSize() else StepTime(),
            transfer_s=load.transfer_s,
            others=others,
        )

    def _why_none_is_ready(self) -> str:
        """Anyone may read this at /health, so what differs is left to /cluster."""
        entries = list(self.mirror.workers.values())
        if entries and all(self.state(entry) == "mismatched" for entry in entries):
            return f"No worker is ready, as each one is mismatched. {self.fix(entries[0])} See /cluster."
        return "No worker is ready. See /cluster."

    def _notes_on(self, entry: Entry) -> _Notes:
        if entry not in self._notes:
            worker = entry.info
            is_member = hmac.compare_digest(worker.signature, self._auth.signature(worker.id, worker.address))
            self._notes[entry] = _Notes(is_stranger=not is_member)
            self._judge(entry)
        return self._notes[entry]

    def _judge(self, entry: Entry) -> None:
        if release := self._choice.release:
            notes = self._notes_on(entry)
            notes.difference = release.difference(entry.info)
            notes.on_standby = bool(notes.difference) and release.is_new(entry.info.release)

    def _judge_afresh(self) -> None:
        for entry in self.mirror.workers.values():
            self._judge(entry)
        self.mirror.changed.update(self.mirror.workers)

    def _workers_not_for(self, model: ServedModel) -> Collection[str]:
        """A request stays with the weights that it began on."""
        if model is self._choice.model:
            return self._former_workers
        if model is self._choice.former:
            return self.mirror.workers.keys() - self._former_workers
        return self.mirror.workers.keys()

    def _catch_up(self) -> None:
        """Tell the router and the log of the workers that have news."""
        while self.mirror.changed:
            name = self.mirror.changed.pop()
            self._capacities.pop(name, None)
            self._former_workers.discard(name)
            if entry := self.mirror.workers.get(name):
                self._tell_state(entry)
                self._tell_router(entry)
                continue
            self.router.forget(name)
            if self._told_states.pop(name, None):
                self.events.note("left", name, f"{name} has left.")

    def _tell_router(self, entry: Entry) -> None:
        notes, worker = self._notes_on(entry), entry.info
        is_sound = not (notes.is_stranger or notes.failure or entry.load.stalled)
        former = self._choice.former
        if is_sound and self._choice.model and not notes.difference:
            if not worker.draining:
                self._capacities[worker.id] = capacity_of(worker)
        elif is_sound and former and terms_of(former.info) == terms_of(worker):
            self._former_workers.add(worker.id)
        else:
            self.router.forget(worker.id)
            return
        self.router.observe(self.costs_of(entry))

    def _tell_state(self, entry: Entry) -> None:
        worker, state = entry.info, self.state(entry)
        before = self._told_states.get(worker.id)
        if state == before:
            return
        self._told_states[worker.id] = state
        if before is None:
            self.events.note("joined", worker.id, f"{worker.id} has joined at {worker.address}.")
        if state == "mismatched":
            text = f"{worker.id} gets no requests: its {self.mismatch(entry)}. {self.fix(entry)}"
            self.events.note("mismatched", worker.id, text)
        elif state == "unreachable":
            notes = self._notes_on(entry)
            advice = "" if notes.has_answered else f" {UNREACHABLE_FIX}"
            self.events.note("unreachable", worker.id, f"{worker.id} is unreachable. {notes.failure}{advice}")
        elif state == "stalled":
            self.events.note("stalled", worker.id, f"{worker.id} gets no requests, as a step has hung.")
        elif state == "draining":
            self.events.note("draining", worker.id, f"{worker.id} is draining.")
        elif before in ("unreachable", "stalled"):
            self.events.note("reachable", worker.id, f"{worker.id} answers again.")

    async def _pause(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_WATCH_S):
                await self._revised.wait()

    async def _follow_release(self) -> None:
        while True:
            await self._choice.update(
                [entry.info for entry in self.mirror.workers.values() if self._could_serve(entry)]
            )
            await asyncio.sleep(_WATCH_S / 5 if self._choice.model is None else _WATCH_S)

    def _could_serve(self, entry: Entry) -> bool:
        notes = self._notes_on(entry)
        return not (notes.is_stranger or notes.failure or entry.load.stalled or entry.info.draining)

    def _doubtful(self) -> list[Entry]:
        """The workers to call: new ones, failed ones, suspects and silent ones."""
        silent = set(self.mirror.silent(time.monotonic()))
        doubtful = []
        for name, entry in self.mirror.workers.items():
            notes = self._notes_on(entry)
            is_unproven = not notes.is_stranger and (notes.failure or not notes.has_answered)
            is_being_checked = notes.check is not None and not notes.check.done()
            if not is_being_checked and (is_unproven or name in self.suspects or entry in silent):
                doubtful.append(entry)
        self.suspects.clear()
        return doubtful

    async def _check_on(self, entry: Entry) -> None:
        """A worker that still answers stays, so that no fault of the directory's can empty the cluster."""
        notes, name = self._notes_on(entry), entry.info.id
        if await self._ask_load(entry, _SILENT_TIMEOUT_S):
            return
        if entry in self.mirror.silent(time.monotonic()):
            self._told_states.pop(name, None)
            self.events.note("lost", name, f"{name} was lost: it neither reports nor answers.")
            self.mirror.remove(name)
            self.on_silence(name)
        elif not notes.has_answered and not notes.failure:
            self.report_failure(name, f"timed out after {_SILENT_TIMEOUT_S:g} s")

    async def _ask_load(self, entry: Entry, timeout_s: float) -> bool:
        notes = self._notes_on(entry)
        if notes.is_stranger:
            return False
        failure_before = notes.failure
        try:
            entry.load = await self._stub(entry.info).GetLoad(pb.Peer(id=entry.info.id), timeout=timeout_s)
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:  # it may only be busy
                self.report_failure(entry.info.id, error.details())
            return False
        notes.has_answered = True
        if notes.failure is failure_before:  # else a call has failed since this one began
            notes.failure = None
        entry.heard_at = time.monotonic()
        self.mirror.changed.add(entry.info.id)
        return True

    async def _text_model(self, worker: pb.WorkerInfo) -> pb.TextModel | None:
        try:
            text_model: pb.TextModel = await self._stub(worker).Describe(
                pb.Peer(id=worker.id), timeout=_DESCRIBE_TIMEOUT_S
            )
        except grpc.aio.AioRpcError as error:
            self.report_failure(worker.id, error.details())
            return None
        return text_model

    def _stub(self, worker: pb.WorkerInfo) -> stubs.WorkerStub:
        return stubs.WorkerStub(self.channels.to(worker.id, worker.address))
