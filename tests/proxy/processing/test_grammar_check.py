"""Who waits for whom when grammars are compiled. test_structured_output.py runs the real helper."""

import asyncio
import threading

import pytest

from proxy.errors import ApiError
from proxy.http.sse import unless_hung_up
from proxy.processing.grammar_check import GrammarChecker
from proxy.processing.grammar_process import OUT_OF_TIME, GrammarProcess
from serving_core.rpc import baton_pb2 as pb
from tests.support.waiting import until


class FakeHelpers:
    """A grammar that starts with "slow" is too much for the quick helper, and holds the other until `gate` opens."""

    def __init__(self, monkeypatch):
        self.checker = GrammarChecker(pb.TextModel(), 9)
        self.gate = threading.Event()
        self.quick, self.slow = [], []
        monkeypatch.setattr(GrammarProcess, "try_compile", lambda helper, grammar: self._try_compile(helper, grammar))

    def check(self, grammar):
        return asyncio.ensure_future(self.checker.check(grammar, "schema"))

    def _try_compile(self, helper, grammar):
        if helper is self.checker._quick_lane.process:
            self.quick.append(grammar)
            return OUT_OF_TIME if grammar.startswith("slow") else "it is bad" * (grammar == "bad")
        self.slow.append(grammar)
        self.gate.wait()
        return ""


@pytest.fixture
def helpers(monkeypatch):
    helpers = FakeHelpers(monkeypatch)
    yield helpers
    helpers.gate.set()


async def test_a_schema_is_compiled_once_for_all_who_bring_it(helpers):
    checks = [helpers.check("slow") for _ in range(48)]
    await until(lambda: helpers.slow)
    checks.pop(0).cancel()
    helpers.gate.set()
    await asyncio.gather(*checks)
    await helpers.check("slow")
    for _ in range(2):
        with pytest.raises(ApiError, match="schema: it is bad"):
            await helpers.check("bad")
    assert (helpers.quick, helpers.slow) == (["slow", "bad"], ["slow"])


async def test_a_quick_schema_does_not_wait_for_slow_ones(helpers):
    slow = [helpers.check(f"slow {n}") for n in range(48)]
    await helpers.check("a")
    assert helpers.quick[0] == "a"
    await until(lambda: helpers.slow)
    await helpers.check("a longer one, but quick")
    helpers.gate.set()
    await asyncio.gather(*slow)


async def test_a_schema_whose_clients_have_hung_up_is_not_compiled(helpers):
    hung_up = asyncio.Event()

    async def receive():
        await hung_up.wait()
        return {"type": "http.disconnect"}

    first = helpers.check("slow 1")
    leaving = asyncio.ensure_future(unless_hung_up(receive, helpers.checker.check("slow 2", "schema")))
    await until(lambda: helpers.checker._slow_lane.queue and len(helpers.quick) == 2 and helpers.slow)
    hung_up.set()
    with pytest.raises(ApiError, match="hung up"):
        await leaving
    helpers.gate.set()
    await asyncio.gather(first, helpers.check("slow 3"))
    assert helpers.slow == ["slow 1", "slow 3"]
