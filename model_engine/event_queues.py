"""Passes the scheduler's events to their requests, on the event loop.

An event goes into its request's queue, which wakes a task. That would cost too much for every token.
So while a request's task has nothing else to do, it *subscribes*: its plain tokens then go straight to
a sink, in one call for each step.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from serving_core.request import Request
from serving_core.sampling import Token
from serving_core.scheduling.outputs import Event, PlainTokens, Sampled
from serving_core.telemetry.request_metrics import ChoiceTimes


class TokenSink(Protocol):
    """Takes a step's plain tokens for some subscribed requests."""

    def put_tokens(self, subscriptions: Sequence["Subscription"], token_ids: Sequence[int]) -> None: ...


@dataclass(frozen=True, slots=True)
class Subscription:
    """Where one request's plain tokens go, and what the sink knows the request by."""

    sink: TokenSink
    tag: int
    times: ChoiceTimes


class EventQueue:
    """The events of one request and its children. It is bounded by their `max_tokens`."""

    def __init__(self) -> None:
        self.subscription: Subscription | None = None
        self._events = asyncio.Queue[Event]()

    def empty(self) -> bool:
        return self._events.empty()

    def put(self, event: Event) -> None:
        self.subscription = None  # or a later token would overtake this event
        self._events.put_nowait(event)

    async def get(self, subscription: Subscription | None = None) -> Event:
        """The next event. With a subscription, plain tokens that come before it go there."""
        if self._events.empty():
            self.subscription = subscription
        try:
            return await self._events.get()
        finally:
            self.subscription = None


def deliver(events: Iterable[Event | PlainTokens], queues: Mapping[Request, EventQueue]) -> None:
    for event in events:
        if isinstance(event, PlainTokens):
            _deliver_tokens(event, queues)
        else:
            _enqueue(event, queues)


def _deliver_tokens(tokens: PlainTokens, queues: Mapping[Request, EventQueue]) -> None:
    by_sink = defaultdict[TokenSink, tuple[list[Subscription], list[int]]](lambda: ([], []))
    for request, token_id in zip(tokens.requests, tokens.token_ids, strict=True):
        queue = queues.get(request)
        subscription = queue.subscription if queue else None
        if subscription is None:
            _enqueue(Sampled(request, Token(token_id), None, request.sampling.choice), queues)
            continue
        subscriptions, token_ids = by_sink[subscription.sink]
        subscriptions.append(subscription)
        token_ids.append(token_id)
    for sink, (subscriptions, token_ids) in by_sink.items():
        sink.put_tokens(subscriptions, token_ids)


def _enqueue(event: Event, queues: Mapping[Request, EventQueue]) -> None:
    queue = queues.get(event.request.parent or event.request)
    if queue:
        queue.put(event)
