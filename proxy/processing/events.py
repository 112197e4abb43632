"""What comes back for a request. None of it knows a wire format.

The dispatcher gives `WorkerOutput`s, which are tokens. An API's adapter gets `Event`s: one `Accepted`, a `Delta` for
each token, and one `Finished`. A request that fails raises `ApiError` in place of the rest.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from serving_core.rpc import baton_pb2 as pb


class WorkerOutput(NamedTuple):
    """Some tokens of one prompt's choices, and where they came from."""

    prompt_index: int
    tokens: Sequence[pb.Token]
    message: pb.Output  # that brought them. It may also have a route, and the prompt's logprobs.
    decode_worker: str
    attempt: int  # which of the prompt's attempts
    migrations: int  # the prompt's, so far
    read_at: float


@dataclass(frozen=True)
class RouteInfo:
    """Where a prompt ran, and where its time went. Clients get these fields, under these names, as `baton`."""

    prefill_worker: str | None
    decode_worker: str
    transport: str | None
    transferred_tokens: int
    fetched_tokens: int
    recomputed_tokens: int
    migrations: int
    queue_ms: float
    prefill_ms: float
    handoff_ms: float
    room_ms: float
    decode_ms: float


@dataclass(frozen=True)
class FinishInfo:
    """How one choice has ended."""

    finish_reason: str  # "stop" or "length"
    cached_tokens: int  # of its prompt
    route: RouteInfo


@dataclass(frozen=True)
class Accepted:
    """Workers have accepted every prompt, so the request can no longer be refused."""


class Delta(NamedTuple):
    """One more token of one choice. It is a tuple because that is the quickest record to make."""

    choice: int  # its index in the whole request, where a prompt's choices are neighbours
    text: str  # that is now safe to show
    tokens: Sequence[pb.Token]  # one, or none if only the prompt is wanted
    finish: FinishInfo | None  # on a choice's last delta
    prompt_logprobs: Sequence[pb.Token]  # on a choice's first delta, where they were asked for
    first_route: pb.Route | None  # on the first delta of a prompt: its queue, its prefill and its cache hit


@dataclass(frozen=True)
class Finished:
    """Every choice has ended, and the request no longer counts as in flight."""

    route: RouteInfo  # of its first prompt


Event = Accepted | Delta | Finished
