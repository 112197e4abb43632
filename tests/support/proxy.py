"""A proxy without its HTTP server, for workers in this process."""

import time

from proxy.api.openai.protocol import Completion
from proxy.api.openai.to_request import to_request
from proxy.dispatch.dispatcher import Dispatcher
from proxy.generation import generate
from proxy.monitoring.request_stats import RequestObserver, RequestStats
from proxy.processing.events import Delta
from proxy.routing.router import Router
from proxy.routing.workers import Cluster
from serving_core.rpc import baton_pb2 as pb
from serving_core.slo import SLO
from serving_core.telemetry.tracing import Span
from tests.support.fake_runner import expected_answer
from tests.support.waiting import until
from tests.support.workers import VOCAB

PROMPT = list(range(10))


class InProcessProxy:
    def __init__(self, *, always_split=True):
        self.router = Router(always_split=always_split)
        self.cluster = Cluster(self.router)
        self.dispatcher = Dispatcher(self.cluster)
        self.request_stats = RequestStats(SLO())

    @property
    def attempts(self):
        return self.dispatcher.attempts._attempts

    async def watch(self):
        await self.cluster.watch(self.dispatcher.attempts)

    async def add(self, *workers):
        for worker in workers:
            self.cluster.mirror.apply(pb.Report(worker=worker.info, sequence=1), time.monotonic())
        await until(self.cluster.ready)

    def generate(self, count=4, prompt=PROMPT, **fields):
        """A completion's events."""
        request = to_request(Completion(prompt=prompt, max_tokens=count, **fields), *self.cluster.serving())
        observer = RequestObserver(self.request_stats, request, Span(), time.monotonic())
        return generate(request, self.dispatcher, observer)

    def states(self):
        return {name: self.cluster.state(entry) for name, entry in self.cluster.mirror.workers.items()}


async def deltas_of(events):
    return [event async for event in events if isinstance(event, Delta)]


async def route_of(events, count=4):
    """Reads an answer to PROMPT, and checks that it is the right one."""
    *earlier, finished = [event async for event in events]
    tokens = [token.id for event in earlier if isinstance(event, Delta) for token in event.tokens]
    assert tokens == expected_answer(PROMPT, count, VOCAB)
    return finished.route
