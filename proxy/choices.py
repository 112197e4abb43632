"""Turns a worker's tokens into pieces of text, for each choice of one prompt."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from proxy.intake import Order
from proxy.text_stream import TextStream
from serving_core.messages import baton_pb2 as pb


@dataclass(frozen=True)
class Ending:
    finish_reason: str
    cached_tokens: int
    route: dict[str, Any]  # the reply's `baton` object


@dataclass(frozen=True)
class Piece:
    index: int = 0  # of the choice in the reply: a prompt's choices are neighbours
    text: str = ""
    tokens: Sequence[pb.Token] = ()
    ending: Ending | None = None  # on a choice's last piece
    prompt_scores: Sequence[pb.Token] = ()  # on its first


class Choices:
    def __init__(self, order: Order, ticket: int, decode_worker: str) -> None:
        body, prompt = order.body, order.tickets[ticket].job.prompt
        self.cut_short: list[int] = []  # choices that a stop string has ended, which the worker is still to be told
        self._order, self._first_index, self._decode_worker = order, ticket * body.n, decode_worker
        decode = order.model.codec.decode if body.skip_special_tokens else order.model.codec.spell
        self._open = {
            choice: TextStream(decode, prompt, body.stop, body.min_tokens, keep_stop=body.include_stop_str_in_output)
            for choice in range(body.n)
        }
        self._unscored, self._scores = set(self._open), list[pb.Token]()
        self._route, self._first_token_at = pb.Route(), 0.0

    @property
    def finished(self) -> bool:
        return not self._open

    def read(self, output: pb.Output) -> Iterator[Piece]:
        if output.HasField("route"):
            self._route = output.route
        if not self._first_token_at:
            self._first_token_at, self._scores = time.monotonic(), list(output.prompt_scores)
        for token in output.tokens:
            if token.choice in self._open:
                scores = self._scores if token.choice in self._unscored else ()
                self._unscored.discard(token.choice)
                yield self._piece(token, scores)

    def _piece(self, token: pb.Token, scores: Sequence[pb.Token]) -> Piece:
        index, text, reason = self._first_index + token.choice, self._open[token.choice], token.finish_reason
        if self._order.echo_only:
            return Piece(index, ending=self._end(token.choice, "length"), prompt_scores=scores)
        fresh = "" if reason == "stop" else text.push(token.id)  # an end token is not text
        if not reason and not text.stopped:
            return Piece(index, fresh, [token], None, scores)
        if not reason:
            self.cut_short.append(token.choice)
        fresh += text.finish()
        return Piece(index, fresh, [token], self._end(token.choice, "stop" if text.stopped else reason), scores)

    def _end(self, choice: int, finish_reason: str) -> Ending:
        del self._open[choice]
        route, since_first_token_ms = self._route, 1e3 * (time.monotonic() - self._first_token_at)
        told = {
            "prefill_worker": route.prefill_worker or None,
            "decode_worker": self._decode_worker,
            "transport": route.transport or None,
            "transferred_tokens": route.transferred_tokens,
            "recomputed_tokens": route.recomputed_tokens,
            "migrations": 0,  # a request that has begun to answer is not moved
            "queue_ms": round(route.queue_ms, 2),
            "prefill_ms": round(route.prefill_ms, 2),
            "handoff_ms": round(route.handoff_ms, 2),
            "decode_ms": round(max(0.0, since_first_token_ms - route.handoff_ms), 2),
        }
        return Ending(finish_reason, route.cached_tokens, told)
