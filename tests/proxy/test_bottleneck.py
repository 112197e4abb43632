from dataclasses import replace

import pytest

from proxy.bottleneck import Lately, Pool, diagnose
from proxy.ledger import Record
from proxy.router import Targets

CALM = Pool(workers=2, running=1, waiting=0, kv_usage=0.1, backlog_s=0, preemptions=0, busy=1, load=0.3)
GIVEN_UP = Record("", 0, "cancelled", 9, 0, 0, None, 0, {}, None, None, 0, total_ms=5000)


def requests(count, tpot_ms=50, room_ms=0, **stages):
    stages = {"proxy": 1, "queue": 1, "prefill": 100, "handoff": 5, "decode": 1000} | stages
    ttft_ms = stages["proxy"] + stages["queue"] + stages["prefill"]
    outcome = "met" if ttft_ms <= 1000 and tpot_ms <= 100 else "missed"
    return [Record("", 0, outcome, 9, 0, 9, ttft_ms, tpot_ms, stages, None, None, 0, room_ms)] * count


@pytest.mark.parametrize(
    ("prefill", "decode", "recent", "cause", "words"),
    [
        ({}, {}, requests(19) + requests(1, queue=5000), "none", "95% of requests meet"),
        ({"running": 0}, {"running": 0}, [], "none", "Idle"),
        ({"waiting": 9, "backlog_s": 4}, {}, [], "prefill", "4.0 s of prompts"),
        ({}, {}, requests(5, queue=2000), "prefill", "2,000 ms in a queue"),
        ({}, {}, requests(5, prefill=2000), "prompt_length", "not more"),
        ({}, {}, requests(5, 200), "decode", "100% of requests miss the TPOT"),
        ({}, {}, requests(5, 200, handoff=900), "kv_link", "900 ms hand-off"),
        ({}, {}, requests(5, 200, 890, handoff=900), "decode", "890 ms of waiting for a seat"),
        ({}, {"step_s": 0.15}, requests(5, 200), "step_time", "not more"),
        ({}, {}, requests(5, proxy=2000), "proxy", "2,000 ms in it"),
        ({}, {}, [*requests(3), replace(GIVEN_UP, outcome="failed")], "errors", "25% of requests failed"),
        ({}, {}, [GIVEN_UP], "errors", "given up"),
        ({}, {"preemptions": 2}, requests(5, 200), "kv_memory", "2 were preempted"),
        ({"load": 0.92}, {"load": 0.97}, requests(5), "decode", "97% of what it can take"),
    ],
)
def test_the_cause(prefill, decode, recent, cause, words):
    verdict = diagnose(
        {"prefill": replace(CALM, **prefill), "decode": replace(CALM, **decode)}, Lately(recent), Targets(1, 0.1)
    )
    assert verdict.cause == cause and words in verdict.text


def test_with_one_pool_or_none():
    pools = {"unified": replace(CALM, load=None)}
    assert [diagnose(pools, Lately(requests(5, ms)), Targets(1, 0.1)).cause for ms in (50, 200)] == ["none", "unified"]
    assert diagnose({}, Lately([]), Targets()).cause == "no_workers"
    assert diagnose({"prefill": CALM}, Lately([], lost_pool="decode"), Targets()).cause == "decode"
    assert "90% of requests were refused" in diagnose(pools, Lately(requests(1), refused=9), Targets()).text
