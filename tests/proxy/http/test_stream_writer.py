"""A stream's bytes on their way to a client that keeps up, or does not."""

import asyncio
from types import SimpleNamespace

import pytest

from proxy.http import stream_writer
from proxy.http.stream_writer import DIRECT_WRITER, StreamWriter


class Connection:
    """It records each write, and takes none while `takes_more` is clear."""

    def __init__(self):
        self.writes, self.takes_more = [], asyncio.Event()
        self.takes_more.set()

    def write_chunk(self, data):
        if self.takes_more.is_set():
            self.writes.append(bytes(data))
        return self.takes_more.is_set()

    async def send(self, message):
        await self.takes_more.wait()
        if message.get("body") != b"":
            self.writes.append(message.get("body", "headers"))

    def writer(self, tasks, choices=1):
        """Its deltas are their own events."""
        encoder = SimpleNamespace(encode_delta=lambda delta: delta)
        return StreamWriter(encoder, choices, {DIRECT_WRITER: self}, self.send, tasks)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(stream_writer, "_REQUEST_BYTES", 4)
    monkeypatch.setattr(stream_writer, "_CHOICE_BYTES", 2)


def write(writer, *events):
    for event in events:
        writer.add(event)
    return writer.flush()


async def test_events_wait_for_the_headers_and_are_then_written_with_no_turn_of_the_loop():
    connection = Connection()
    writer = connection.writer(tasks=None)
    write(writer, b"a")
    await writer.start()
    write(writer, b"b", b"c")
    write(writer, b"")
    assert connection.writes == ["headers", b"a", b"bc"]
    writer.add(b"d")
    await writer.finish(b".")
    assert connection.writes[-1] == b"d."


@pytest.mark.parametrize(("choices", "limit"), [(1, 4), (3, 6)])
async def test_a_client_that_is_behind_pauses_its_answer_and_gets_what_it_is_owed_in_one_write(choices, limit):
    connection = Connection()
    async with asyncio.TaskGroup() as tasks:
        await (writer := connection.writer(tasks, choices)).start()
        connection.takes_more.clear()
        keeps_up = []
        for _ in range(limit + 1):
            keeps_up.append(write(writer, b"x"))
            await asyncio.sleep(0)
        connection.takes_more.set()
        await writer.wait_until_caught_up()
        assert keeps_up == [True] * limit + [False] and write(writer, b"y")
    assert connection.writes == ["headers", b"x" * (limit + 1), b"y"]


async def test_a_long_event_keeps_its_place_and_does_not_count_as_falling_behind():
    async def prompt_logprobs():
        await asyncio.sleep(0)
        return b"L" * 9

    connection = Connection()
    async with asyncio.TaskGroup() as tasks:
        await (writer := connection.writer(tasks)).start()
        assert write(writer, b"a", prompt_logprobs, b"b", prompt_logprobs) and write(writer, b"cd")
        assert not write(writer, b"e")
    assert connection.writes == ["headers", b"aLLLLLLLLL", b"bLLLLLLLLL", b"cde"]
