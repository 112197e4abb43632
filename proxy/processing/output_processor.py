"""Turns a worker's tokens into pieces of text, for each choice of one prompt."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from proxy.processing.detokenizer import IncrementalDetokenizer
from proxy.processing.request import GenerationRequest
from serving_core.rpc import baton_pb2 as pb

_SUMMED = ("transferred_tokens", "fetched_tokens", "recomputed_tokens")


@dataclass(frozen=True)
class FinishInfo:
    finish_reason: str
    cached_tokens: int
    route: dict[str, Any]  # the reply's `baton` object


@dataclass(frozen=True)
class OutputDelta:
    index: int = 0  # of the choice in the reply: a prompt's choices are neighbours
    text: str = ""
    tokens: Sequence[pb.Token] = ()
    ending: FinishInfo | None = None  # on a choice's last piece
    prompt_logprobs: Sequence[pb.Token] = ()  # on its first
    opening: pb.Route | None = None  # on the first of all a prompt's pieces: its way so far


class OutputProcessor:
    def __init__(self, order: GenerationRequest, ticket: int) -> None:
        self.ticket = order.prompts[ticket]
        self.cut_short: list[int] = []  # choices that a stop string has ended, which the worker is still to be told
        self._order, self._first_index = order, ticket * order.n
        self._open = {
            choice: IncrementalDetokenizer(order.model.tokenizer, self.ticket.engine_request.prompt, order.output)
            for choice in range(order.n)
        }
        self._answers = [array("I") for _ in self._open]
        self._moves = [0] * order.n
        self._routes: dict[object, pb.Route] = {}  # by leg, the first first
        self._scores, self._first_token_at = list[pb.Token](), 0.0
        self._decode_worker, self._read_at = "", 0.0

    @property
    def begun(self) -> bool:
        return bool(self._routes)

    @property
    def finished(self) -> bool:
        return not self._open

    def is_open(self, choice: int) -> bool:
        return choice in self._open

    def answer(self, choice: int) -> Sequence[int]:
        return self._answers[choice]

    def moved(self, choice: int | None) -> None:
        """That choice, or all, must go on elsewhere."""
        for each in self._open if choice is None else [choice]:
            self._moves[each] += 1

    def read(self, output: pb.Output, decode_worker: str, leg: object, now: float) -> Iterator[OutputDelta]:
        """`leg` stands for the call that brought the output. It is kept, so it should be small."""
        if opens := not self.begun:
            self._first_token_at, self._scores = now, list(output.prompt_logprobs)
        if output.HasField("route") or leg not in self._routes:
            self._routes[leg] = output.route
        for token in output.tokens:
            if token.choice in self._open:
                self._decode_worker, self._read_at, answer = decode_worker, now, self._answers[token.choice]
                answer.append(token.id)
                piece = self._piece(token, self._scores if len(answer) == 1 else ())
                yield replace(piece, opening=output.route) if opens else piece
                opens = False

    def _piece(self, token: pb.Token, scores: Sequence[pb.Token]) -> OutputDelta:
        index, text, reason = self._first_index + token.choice, self._open[token.choice], token.finish_reason
        if self._order.output.echo_only:
            return OutputDelta(index, ending=self._end(token.choice, "length"), prompt_logprobs=scores)
        fresh = "" if reason == "stop" else text.push(token.id)  # an end token is not text
        if not reason and not text.stopped:
            return OutputDelta(index, fresh, [token], None, scores)
        if not reason:
            self.cut_short.append(token.choice)
        fresh += text.finish()
        return OutputDelta(index, fresh, [token], self._end(token.choice, "stop" if text.stopped else reason), scores)

    def _end(self, choice: int, finish_reason: str) -> FinishInfo:
        del self._open[choice]
        routes, since_first_token_ms = list(self._routes.values()), 1e3 * (self._read_at - self._first_token_at)
        route = routes[0]
        told = {
            "prefill_worker": route.prefill_worker or None,
            "decode_worker": self._decode_worker,
            "transport": route.transport or None,
            **{name: sum(getattr(each, name) for each in routes) for name in _SUMMED},
            "migrations": max(self._moves),
            "queue_ms": round(route.queue_ms, 2),
            "prefill_ms": round(route.prefill_ms, 2),
            "handoff_ms": round(route.handoff_ms, 2),
            "room_ms": round(route.room_ms, 2),
            "decode_ms": round(max(0.0, since_first_token_ms - route.handoff_ms), 2),
        }
        return FinishInfo(finish_reason, route.cached_tokens, told)
