"""Sends one streamed request and times its answer."""

import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import aiohttp
import orjson

from pool_tuner.bench.content import Content
from pool_tuner.report.results import Outcome, Stages
from pool_tuner.report.terminal import plain
from pool_tuner.workloads.workload import Turn

_ERROR_BYTES, _ERROR_CHARS = 1 << 16, 200
_LINE_BYTES = 64 << 20  # vLLM's first event repeats the prompt's ids


@dataclass(frozen=True)
class Dialect:
    chat: bool = False
    ids: bool = True  # prompts are token ids, so that their lengths are exact
    extras: bool = True  # `ignore_eos` and `return_token_ids`, which are not OpenAI's
    usage: bool = True  # `stream_options`

    @property
    def route(self) -> str:
        return "/chat/completions" if self.chat else "/completions"


@dataclass
class TimedResponse:
    status: int = 0
    times_s: list[float] = field(default_factory=list)  # of the events that had tokens
    texts: list[str] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    usage: dict[str, Any] = field(default_factory=dict)
    route: dict[str, Any] | None = None
    finished: bool = False

    @property
    def gaps_s(self) -> list[float]:
        return [after - before for before, after in pairwise(self.times_s)]


class _Failed(Exception):
    pass


@dataclass(frozen=True)
class Client:
    session: aiohttp.ClientSession
    base: str  # what precedes /completions
    model: str
    dialect: Dialect

    def body(self, call: Turn, content: Content) -> bytes:
        dialect, body = self.dialect, dict[str, Any](model=self.model, stream=True, temperature=0)
        if dialect.chat:
            body |= {"messages": content.messages(call)}
        else:
            body |= {"prompt": content.ids(call) if dialect.ids else content.text(call)}
        if dialect.extras:
            body |= {"ignore_eos": True} | ({"return_token_ids": True} if dialect.ids else {})
        if dialect.usage:
            body |= {"stream_options": {"include_usage": True}}
        return orjson.dumps(body | {"max_tokens": call.output_len})

    async def send(self, call: Turn, body: bytes) -> tuple[Outcome, TimedResponse]:
        """Whatever the server does, the outcome says so."""
        answer, sent_at = TimedResponse(), time.monotonic()
        try:
            await self._read(body, answer)
            return _outcome(call, answer, sent_at), answer
        except _Failed as failure:
            error = str(failure)
        except TimeoutError:
            error = "timed out (--request-timeout)"
        except (aiohttp.ClientError, OSError) as failure:
            error = f"{type(failure).__name__}: {failure}"
        except (ValueError, TypeError, AttributeError, LookupError) as failure:
            error = f"the stream is not OpenAI's ({type(failure).__name__})"
        return Outcome(sent_at, time.monotonic() - sent_at, " ".join(plain(error).split())[:_ERROR_CHARS]), answer

    async def _read(self, body: bytes, answer: TimedResponse) -> None:
        url, headers = self.base + self.dialect.route, {"Content-Type": "application/json"}
        async with self.session.post(url, data=body, headers=headers, allow_redirects=False) as response:
            answer.status = response.status
            if response.status != 200:
                raise _Failed(f"{response.status}: {_message(await response.content.read(_ERROR_BYTES))}")
            async for data, at_s in _events(response):
                if data == b"[DONE]":
                    continue
                if (event := orjson.loads(data)).get("error"):
                    raise _Failed(f"in the stream: {_message(data)}")
                self._take(event, at_s, answer)
        if not answer.finished:
            raise _Failed("the stream ended with no finish_reason" if answer.times_s else "no event stream came")

    def _take(self, event: dict[str, Any], at_s: float, answer: TimedResponse) -> None:
        answer.usage, answer.route = event.get("usage") or answer.usage, event.get("baton") or answer.route
        for choice in event.get("choices") or ():
            delta, ids, reason = choice.get("delta") or {}, choice.get("token_ids") or (), choice.get("finish_reason")
            text = choice.get("text") or delta.get("content") or ""
            # A token can come with no text, as half a character. But so can a chat's role, and the reason for an end.
            bare = not reason and not delta.get("role")
            if text or ids or bare or delta.get("reasoning_content") or (reason and not answer.times_s):
                answer.times_s.append(at_s)
                answer.texts.append(str(text))
                answer.ids += map(int, ids)
            answer.finished |= bool(reason)


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[tuple[bytes, float]]:
    rest = b""
    async for data in response.content.iter_any():
        at_s = time.monotonic()
        *lines, rest = (rest + data).split(b"\n")
        if len(rest) > _LINE_BYTES:
            raise _Failed("a line of the stream has no end")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()):
                yield payload, at_s


def _outcome(call: Turn, answer: TimedResponse, sent_at: float) -> Outcome:
    usage, route, stages = answer.usage, answer.route, None
    if route:  # all the wait before the prefill counts as the queue, that in the proxy too
        prefill_s, *later_s = (route[f"{stage}_ms"] / 1e3 for stage in Stages._fields[1:])
        stages = Stages(max(0.0, answer.times_s[0] - sent_at - prefill_s), prefill_s, *later_s)
    return Outcome(
        sent_at,
        e2el_s=answer.times_s[-1] - sent_at,
        ttft_s=answer.times_s[0] - sent_at,
        input_len=int(usage.get("prompt_tokens") or call.input_len),
        output_len=int(usage.get("completion_tokens") or len(answer.ids) or len(answer.times_s)),
        cached_tokens=int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0),
        stages=stages,
        split=bool(route and route["prefill_worker"]),
    )


def _message(body: bytes) -> str:
    with contextlib.suppress(ValueError, TypeError, LookupError):
        return str(orjson.loads(body)["error"]["message"])
    return body.decode(errors="replace")
