import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.monitoring.bottleneck import diagnose
from proxy.monitoring.observations import ProxyLoad, RecentRequests
from proxy.monitoring.reports import RequestRecord
from serving_core.cost_model.step_time import StepTime
from serving_core.slo import SLO
from tests.support.observations import CALM, requests

TARGETS = SLO(1, 0.1)
SLOW = StepTime(0.15, 0.001)
GIVEN_UP = RequestRecord("", 0, "cancelled", 9, 0, 0, None, 0, {}, None, None, 0, total_ms=5000)


def one_by_one(records):
    return [replace(record, ended_at=10 * index) for index, record in enumerate(records)]


def verdict_of(recent, prefill=(), decode=(), sizes=(1, 1), **events):
    pools = {"prefill": replace(CALM, **dict(prefill)), "decode": replace(CALM, **dict(decode))}
    return diagnose(pools, RecentRequests(recent, **events), TARGETS, {"prefill": sizes[0], "decode": sizes[1]})


@pytest.mark.parametrize(
    ("prefill", "decode", "recent", "cause", "words"),
    [
        ({}, {}, requests(19) + requests(1, queue=5000), "none", "19 of 20 recent requests met"),
        ({"running": 0}, {"running": 0}, [], "none", "Idle"),
        ({"waiting": 9, "backlog_s": 4}, {}, [], "prefill", "4.0 s of prompts"),
        ({}, {}, requests(5, queue=2000), "prefill", "2,000 ms in a queue"),
        ({}, {}, requests(5, prefill=2000, length=2000), "prompt_length", "not more"),
        ({}, {}, requests(5, 200), "decode", "100% of requests miss the TPOT"),
        ({}, {}, requests(5, 200, handoff=900), "kv_link", "900 ms hand-off"),
        ({}, {}, requests(5, 200, 890, handoff=900), "decode", "890 ms of waiting for a batch slot"),
        ({}, {"step": SLOW}, requests(5, 200), "step_time", "not more"),
        ({}, {}, one_by_one(requests(5, 200)), "step_time", "step takes 200 ms"),
        ({}, {}, requests(5, proxy=2000), "proxy", "2,000 ms in it"),
        ({}, {}, [*requests(3), replace(GIVEN_UP, outcome="failed")], "errors", "25% of requests failed"),
        ({}, {}, [GIVEN_UP] * 5, "errors", "given up before a first token. Add prefill workers"),
        ({}, {}, requests(1) + [replace(GIVEN_UP, outcome="refused")] * 9, "errors", "90% of requests were refused"),
        ({}, {"preemptions": 2}, requests(5, 200), "kv_memory", "2 were preempted"),
    ],
)
def test_the_cause(prefill, decode, recent, cause, words):
    verdict = verdict_of(recent, prefill, decode)
    assert verdict.cause == cause and words in verdict.text


def test_a_full_pool_is_named_before_any_request_misses():
    verdict = verdict_of(requests(5), {"load": 0.92}, {"load": 0.97}, sizes=(3, 3))
    assert (verdict.cause, verdict.add) == ("decode", ["prefill", "decode"]) and "97% of what it can" in verdict.text
    verdict = verdict_of(requests(5), {"load": 0.8}, sizes=(3, 1))
    assert (verdict.cause, verdict.level) == ("none", "warning")
    assert verdict.text.endswith("Add prefill workers (3 recommended), to leave room for bursts.")


def test_a_burst_of_short_prompts_that_shared_their_steps_needs_more_workers_not_faster_ones():
    verdict = verdict_of(requests(100, prefill=3000, length=30), sizes=(4, 1))
    assert verdict.cause == "prefill" and "aster" not in verdict.text
    assert verdict.text.endswith("Add prefill workers (4 recommended).")


def test_a_pool_that_is_named_as_too_small_is_not_recommended_to_shrink():
    verdict = verdict_of(requests(5, 200))
    assert verdict.recommended == {"prefill": 1, "decode": 3} and "Add decode workers (3 recommended)" in verdict.text


def test_old_misses_do_not_ask_again_for_a_worker_that_has_come():
    verdict = verdict_of(requests(5, 200), decode={"workers": 3})
    assert (verdict.recommended["decode"], verdict.add) == (3, []) and "have been added" in verdict.text


@pytest.mark.parametrize(
    ("prefill", "recent"),
    [
        ({}, [GIVEN_UP]),
        ({}, one_by_one([GIVEN_UP] * 5)),
        ({"running": 0, "waiting": 1, "backlog_s": 300, "load": 1}, []),
        ({"running": 1, "backlog_s": 300, "load": 1}, []),
        ({"load": 1}, requests(1, prefill=300_000, length=8000)),
    ],
)
def test_a_lone_request_asks_for_no_workers(prefill, recent):
    verdict = verdict_of(recent, {"workers": 1, "fewest_workers": 1} | prefill)
    assert "Add" not in verdict.text and verdict.recommended == {"prefill": 1, "decode": 1}
    assert verdict.level == "ok" or len(recent) > 1


@st.composite
def pool_states(draw):
    workers = draw(st.integers(1, 4))
    choices = {
        "waiting": (0, 9),
        "backlog_s": (0, 4),
        "preemptions": (0, 0, 5),
        "load": (0.1, 0.8, 3),
        "step": (CALM.step, SLOW),
        "fewest_workers": (1, workers),
    }
    return {name: draw(st.sampled_from(values)) for name, values in choices.items()} | {"workers": workers}


KINDS = [requests(5), requests(5, 200), requests(5, queue=2000), requests(5, prefill=3000, length=2000), [GIVEN_UP] * 5]


@settings(max_examples=200)
@given(pool_states(), pool_states(), st.lists(st.sampled_from(KINDS), max_size=3), st.tuples(*[st.integers(1, 5)] * 2))
def test_the_words_never_contradict_the_recommendation(prefill, decode, kinds, sizes):
    verdict = verdict_of([record for kind in kinds for record in kind], prefill, decode, sizes)
    ready = {"prefill": prefill["workers"], "decode": decode["workers"]}
    grown = {name: str(size) for name, size in verdict.recommended.items() if size > ready[name]}
    assert dict(re.findall(r"(\w+) workers \((\d+) recommended\)", verdict.text)) == grown
    assert ("Add " in verdict.text) == bool(grown)
    assert not (grown and "not more" in verdict.text)
    if share := re.search(r"(\d+)% of requests", verdict.text):
        assert int(share[1]) + round(100 * verdict.met / verdict.requests) <= 101


def test_with_one_pool_or_none():
    def of(pools, recent=(), **events):
        return diagnose(pools, RecentRequests(recent, **events), TARGETS, {"prefill": 1, "decode": 1})

    unified = {"unified": replace(CALM, load=None)}
    assert (of(unified, requests(5)).cause, of(unified, requests(5)).add) == ("none", [])
    assert of(unified, requests(5, 200)).text.endswith("Add unified workers.")
    assert (of({}).cause, of({}).level, of({}, starting=True).level) == ("no_workers", "problem", "starting")
    assert of({"prefill": CALM}, lost_pool="decode").add == ["decode"]
    assert of({"prefill": CALM}, lost_pool="decode", starting=True).level == "starting"


def test_a_lost_worker_is_said_though_the_rest_cope():
    verdict = verdict_of(requests(5), lost_workers=["decode-1"])
    assert verdict.level == "warning" and verdict.text.startswith("Worker decode-1 was lost. No bottleneck")
    verdict = verdict_of(requests(5), unusable_workers=["decode-1", "decode-2"])
    assert verdict.level == "warning" and verdict.text.startswith("2 workers get no requests.")


def test_a_busy_coordinator_calls_for_another_proxy_and_not_for_more_processes():
    verdict = verdict_of(requests(5), proxy=ProxyLoad(processes=8, http=0.5, coordinator=0.95))
    assert (verdict.cause, verdict.text.endswith("95% of the time. Run another proxy.")) == ("proxy", True)
