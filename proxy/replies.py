"""Pieces of an answer in OpenAI's shapes. A whole reply is written as if each choice had come in one piece."""

import secrets
import time
import uuid
from collections.abc import Sequence

import orjson

from proxy.choices import Ending, Piece
from proxy.intake import Order, Ticket
from proxy.logprobs import CompletionLogprobs, chat_logprobs, joined
from proxy.reasoning import ReasoningReader
from proxy.schema import Chat, Completion, Json
from proxy.tool_calls import CallPart, CallReader, Found


class _CompletionChoice:
    def __init__(self, order: Order, body: Completion, ticket: Ticket) -> None:
        self._to_echo = ticket if body.echo else None
        self._logprobs = (
            None if body.logprobs is None else CompletionLogprobs(order.model.codec, body.skip_special_tokens)
        )

    def write(self, piece: Piece) -> Json:
        ticket, self._to_echo, logprobs = self._to_echo, None, None
        if self._logprobs and ticket:
            prompt = self._logprobs.of_prompt(ticket.echo, ticket.job.prompt[0], piece.prompt_scores)
            logprobs = joined(prompt, self._logprobs.of(piece.tokens))
        elif self._logprobs:
            logprobs = self._logprobs.of(piece.tokens)
        reason = piece.ending.finish_reason if piece.ending else None
        return {"text": (ticket.echo if ticket else "") + piece.text, "logprobs": logprobs, "finish_reason": reason}


class _ChatChoice:
    def __init__(self, order: Order, body: Chat) -> None:
        self._body, self._codec, self._started = body, order.model.codec, False
        self._thoughts = order.thinking and ReasoningReader(opened=order.thinking.opened)
        self._calls = order.calling and CallReader(order.calling.form, {f.name for f in order.calling.functions})

    def write(self, piece: Piece) -> Json:
        body, last = self._body, piece.ending is not None
        thought, text = self._thoughts.push(piece.text, last=last) if self._thoughts else ("", piece.text)
        found = self._calls.push(text) if self._calls else Found(text)
        content = found.content + (self._calls.finish() if self._calls and last else "")
        message: Json = {} if self._started else {"role": "assistant"}
        self._started = True
        message["content"] = None if found.calls and not content else content
        if thought and body.include_reasoning:
            message["reasoning_content"] = thought
        if found.calls:
            message["tool_calls"] = [self._call(part) for part in found.calls]
        reason = piece.ending.finish_reason if piece.ending else None
        return {
            **({"delta": message} if body.stream else {"message": message | {"refusal": None}}),
            "logprobs": chat_logprobs(self._codec, piece.tokens) if body.logprobs else None,
            "finish_reason": "tool_calls" if reason == "stop" and self._calls and self._calls.complete else reason,
        }

    def _call(self, part: CallPart) -> Json:
        call: Json = {"index": part.index} if self._body.stream else {}
        if part.name is None:
            return call | {"function": {"arguments": part.arguments}}
        function = {"name": part.name, "arguments": part.arguments}
        return call | {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


class Reply:
    def __init__(self, order: Order, request_id: str = "") -> None:
        body, self._order = order.body, order
        tickets = [ticket for ticket in order.tickets for _ in range(body.n)]
        self._choices: Sequence[_ChatChoice | _CompletionChoice]
        if isinstance(body, Chat):
            prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
            self._choices = [_ChatChoice(order, body) for _ in tickets]
        else:
            prefix, kind = "cmpl", "text_completion"
            self._choices = [_CompletionChoice(order, body, ticket) for ticket in tickets]
        self._head = {
            "id": f"{prefix}-{request_id or uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": body.model or order.model.names[0],
        }
        self._prompt_tokens = sum(len(ticket.job.prompt) for ticket in order.tickets)
        self._completion_tokens, self._unfinished = 0, len(tickets)
        self._endings: dict[int, Ending] = {}  # each prompt's latest

    @property
    def finished(self) -> bool:
        return not self._unfinished

    def whole(self, pieces: Sequence[Piece]) -> Json:
        by_choice: list[list[Piece]] = [[] for _ in self._choices]
        for piece in pieces:
            by_choice[piece.index].append(piece)
            self._count(piece)
        choices = []
        for index, own in enumerate(by_choice):
            text, tokens = "".join(piece.text for piece in own), [token for piece in own for token in piece.tokens]
            choice = self._choice(Piece(index, text, tokens, own[-1].ending, own[0].prompt_scores))
            choices.append(orjson.Fragment(orjson.dumps(choice)))  # one at a time, as writing holds the GIL
        return {**self._head, "choices": choices, "usage": self._usage(), "baton": self._endings[0].route}

    def chunks(self, piece: Piece) -> list[Json]:
        """The stream's events for a piece. The last of all tells the route."""
        self._count(piece)
        options = self._order.body.stream_options
        chunks: list[Json] = [{**self._head, "choices": [self._choice(piece)]}]
        if options.include_usage:
            chunks[0]["usage"] = self._usage() if options.continuous_usage_stats else None
            if self.finished:
                chunks.append({**self._head, "choices": [], "usage": self._usage()})
        if self.finished:
            chunks[-1]["baton"] = self._endings[0].route
        return chunks

    def _count(self, piece: Piece) -> None:
        self._completion_tokens += len(piece.tokens)
        if piece.ending:
            self._endings[piece.index // self._order.body.n] = piece.ending
            self._unfinished -= 1

    def _choice(self, piece: Piece) -> Json:
        choice = {"index": piece.index, **self._choices[piece.index].write(piece)}
        if self._order.body.return_token_ids:
            choice["token_ids"] = [token.id for token in piece.tokens]
        return choice

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(ending.cached_tokens for ending in self._endings.values())},
        }
