"""All the attempts that are under way on one proxy, and what befalls several of them at once."""

import asyncio
import contextlib
import time
from collections.abc import Collection

from proxy.dispatch.attempt import Attempt, AttemptListener
from proxy.dispatch.endings import Recalled, WorkerLost
from proxy.dispatch.output_stream import OutputStreams
from proxy.dispatch.retry_policy import AttemptState
from proxy.errors import ApiError
from proxy.processing.request import GenerationRequest
from proxy.routing.decision import RouteDecision
from proxy.routing.workers import Cluster
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc import baton_pb2_grpc as stubs
from serving_core.rpc.channels import pairing_with

_SHUTTING_DOWN = "The server is shutting down."


class ActiveAttempts:
    """Opens and closes attempts, and ends those whose worker is lost or drains. It is `Cluster.watch`'s listener."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._output_streams = OutputStreams()
        self._attempts: set[Attempt] = set()
        self._prefill_ends: dict[RouteDecision, asyncio.Event] = {}  # of the prefills that another request waits for
        self._is_shutting_down = False

    def open(
        self,
        request: GenerationRequest,
        engine_request: pb.EngineRequest,
        state: AttemptState,
        listener: AttemptListener,
    ) -> Attempt:
        """An attempt that has not yet started. Give it to `close` however it ends."""
        decode = self._cluster.peer(state.decision.decode)
        stub = stubs.DecodeStub(self._cluster.channels.to(decode.id, decode.address))
        message = self._message(request, engine_request, state.decision)
        attempt = Attempt(request, state, message, stub, self._output_streams, listener)
        self._attempts.add(attempt)
        return attempt

    def close(self, attempt: Attempt, ending: Exception) -> None:
        """Free its worker, and take its load off the router. It is safe to call twice."""
        attempt.interrupt(ending)
        self._attempts.discard(attempt)
        self._cluster.router.finished(attempt.decision, time.monotonic())
        self._wake_waiters(attempt.decision)

    async def wait_for_prefill(self, decision: RouteDecision, timeout_s: float) -> None:
        """Until that other request has its first token or has ended, or the time is up."""
        ended = self._prefill_ends.setdefault(decision, asyncio.Event())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await ended.wait()

    def prefilled(self, decision: RouteDecision) -> None:
        self._cluster.router.prefilled(decision, time.monotonic())
        self._wake_waiters(decision)

    def on_worker_lost(self, worker_id: str) -> None:
        """The worker has fallen silent, though its connection may still answer pings."""
        for attempt in self._attempts:
            decodes_there = attempt.decision.decode == worker_id
            prefills_there = attempt.decision.prefill == worker_id and not attempt.state.num_tokens
            if decodes_there or prefills_there:
                attempt.interrupt(WorkerLost(worker_id, "silence"))

    def on_workers_migrating(self, worker_ids: Collection[str]) -> None:
        """Take off these draining workers each attempt that another could go on with. The rest finish there."""
        for attempt in self._attempts:
            if attempt.decision.decode in worker_ids and self._can_move(attempt):
                attempt.interrupt(Recalled())

    def shut_down(self) -> None:
        self._is_shutting_down = True
        for attempt in self._attempts:
            attempt.interrupt(ApiError(503, _SHUTTING_DOWN))

    def refuse_if_shutting_down(self) -> None:
        if self._is_shutting_down:
            raise ApiError(503, _SHUTTING_DOWN)

    def _can_move(self, attempt: Attempt) -> bool:
        route_request = attempt.decision.request
        is_last_resort = route_request.may_use_draining
        if not attempt.state.accepted or is_last_resort:
            return False
        return self._cluster.can_route(attempt.request.model, route_request)

    def _message(
        self, request: GenerationRequest, engine_request: pb.EngineRequest, decision: RouteDecision
    ) -> pb.GenerateRequest:
        cluster = self._cluster
        message = pb.GenerateRequest(
            pairing=pairing_with(decision.decode, request.model.info),
            engine_request=engine_request,
            prefill=cluster.peer(decision.prefill) if decision.prefill else None,
            source=cluster.peer(decision.source) if decision.source else None,
        )
        message.engine_request.origin = cluster.origin
        message.engine_request.tpot_s = cluster.router.targets.tpot_s
        return message

    def _wake_waiters(self, decision: RouteDecision) -> None:
        ended = self._prefill_ends.pop(decision, None)
        if ended:
            ended.set()
