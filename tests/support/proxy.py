"""A proxy without its HTTP server, for workers in this process."""

import asyncio
import math
import time
from collections import deque

from proxy.api.openai.protocol import Completion
from proxy.api.openai.to_request import to_request
from proxy.dispatch.dispatcher import Dispatcher
from proxy.generation import generate
from proxy.monitoring.request_observer import Reporter, RequestObserver
from proxy.monitoring.request_stats import RequestStats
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
ACCEPTED = "accepted"


class Client:
    """A sink that is behind while it has more than `most_unread` events that the test has not read."""

    def __init__(self, most_unread):
        self.unread, self.changed, self._most_unread = deque(), asyncio.Event(), most_unread

    async def start(self):
        self.unread.appendleft(ACCEPTED)
        self.changed.set()
        self.has_started = True

    def add(self, delta):
        self.unread.append(delta)

    def flush(self):
        self.changed.set()
        return len(self.unread) <= self._most_unread

    async def wait_until_caught_up(self):
        await until(lambda: not self.unread)

    async def events(self, generating):
        """ACCEPTED, the deltas, and the route. Closing the generator hangs up."""
        self.has_started = False
        task = asyncio.create_task(generating)
        task.add_done_callback(lambda _: self.changed.set())
        try:
            while True:
                if self.has_started and self.unread:
                    yield self.unread.popleft()
                elif task.done():
                    yield task.result()
                    return
                else:
                    self.changed.clear()
                    await self.changed.wait()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)


class InProcessProxy:
    def __init__(self, *, always_split=True):
        self.router = Router(always_split=always_split)
        self.cluster = Cluster(self.router)
        self.dispatcher = Dispatcher(self.cluster)
        self.request_stats = RequestStats(SLO())
        self.reporter = Reporter(SLO(), lambda report: self.request_stats.add(report, self.cluster.model_name))

    @property
    def attempts(self):
        return self.dispatcher.attempts._attempts

    async def watch(self):
        await self.cluster.watch(self.dispatcher.attempts)

    async def add(self, *workers):
        for worker in workers:
            self.cluster.mirror.apply(pb.Report(worker=worker.info, sequence=1), time.monotonic())
        await until(self.cluster.ready)

    def generate(self, count=4, prompt=PROMPT, most_unread=math.inf, **fields):
        """A completion's events."""
        request = to_request(Completion(prompt=prompt, max_tokens=count, **fields), *self.cluster.serving())
        observer = RequestObserver(self.reporter, request, Span(), time.monotonic())
        client = Client(most_unread)
        return client.events(generate(request, self.dispatcher, observer, client))

    def states(self):
        return {name: self.cluster.state(entry) for name, entry in self.cluster.mirror.workers.items()}


async def deltas_of(events):
    return [event async for event in events if isinstance(event, Delta)]


async def route_of(events, count=4):
    """Reads an answer to PROMPT, and checks that it is the right one."""
    *earlier, route = [event async for event in events]
    assert [event.token_id for event in earlier if isinstance(event, Delta)] == expected_answer(PROMPT, count, VOCAB)
    return route
