"""Calls between two ends of a socket, both in this process."""

import asyncio
import socket
from typing import Protocol

import pytest

from proxy.coordination.link import Link, takes_time
from proxy.errors import ApiError
from proxy.routing.decision import RouteRequest, RouteSearch


class Api(Protocol):
    def note(self, text: str) -> None: ...

    async def echo(self, search: RouteSearch) -> RouteSearch: ...

    async def fail(self, status: int) -> None: ...

    async def answer_and_call_back(self) -> None: ...

    @takes_time
    async def wait(self) -> None: ...


class Target:
    def __init__(self, link):
        self.link, self.other, self.notes = link, link.remote(Api), []
        self.serving = asyncio.create_task(link.serve(Api, self))

    def note(self, text):
        self.notes.append(text)

    async def echo(self, search):
        self.notes.append("echo")
        return search

    async def fail(self, status):
        raise ApiError(status, "It is\nfull.", "n", "full") if status else ValueError("a bug")

    async def answer_and_call_back(self):
        asyncio.get_running_loop().call_soon(self.other.note, "called back")  # in the same write as the reply

    async def wait(self):
        await asyncio.Event().wait()


@pytest.fixture
async def ends():
    ends = [Target(await Link.over(end)) for end in socket.socketpair()]
    yield ends
    for end in ends:
        end.serving.cancel()


SEARCH = RouteSearch(RouteRequest(9, 1, [bytes(range(256)), b"\n"], only_on="語"), ["w"])


async def test_calls_arrive_whole_in_order_and_in_one_write(ends, monkeypatch):
    near, far = ends
    writes, transport = [], near.link._writer.transport
    write = transport.write
    monkeypatch.setattr(transport, "write", lambda data: writes.append(data) or write(data))
    near.other.note("a\nb")
    near.other.note("c")
    assert await near.other.echo(SEARCH) == SEARCH
    assert (far.notes, len(writes)) == (["a\nb", "c", "echo"], 1)


async def test_an_error_reaches_the_caller_and_the_link_goes_on(ends, caplog):
    near, _ = ends
    with pytest.raises(ApiError) as refusal:
        await near.other.fail(429)
    assert refusal.value.body() == ApiError(429, "It is\nfull.", "n", "full").body()
    with pytest.raises(ApiError, match="See its log"):
        await near.other.fail(0)
    assert "a bug" in caplog.text and await near.other.echo(SEARCH) == SEARCH


async def test_a_call_does_not_overtake_the_reply_before_it(ends):
    near, _ = ends
    await near.other.answer_and_call_back()
    near.notes.append("answered")
    await near.other.echo(SEARCH)
    assert near.notes == ["answered", "called back"]


async def test_a_slow_call_holds_up_no_other_and_is_a_503_once_the_other_end_has_gone(ends):
    near, far = ends
    waiting = asyncio.create_task(near.other.wait())
    await asyncio.sleep(0)
    assert await near.other.echo(SEARCH) == SEARCH
    far.serving.cancel()
    await near.serving
    near.other.note("lost")
    for call in (waiting, near.other.echo(SEARCH)):
        with pytest.raises(ApiError) as failure:
            await call
        assert failure.value.status == 503
