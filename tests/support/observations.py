"""Made-up pools and requests, for the search for a bottleneck."""

from dataclasses import replace

from proxy.monitoring.observations import Pool
from proxy.monitoring.reports import RequestRecord
from serving_core.cost_model.step_time import StepTime

CALM = Pool(
    workers=2,
    fewest_workers=2,
    running=1,
    waiting=0,
    kv_usage=0.1,
    backlog_s=0,
    preemptions=0,
    busy=1,
    load=0.3,
    step=StepTime(0.01, 0.001),
    batch_tokens=256,
)


def requests(count, tpot_ms=50, room_ms=0, length=9, **stages):
    """All at the same time."""
    stages = {"proxy": 1, "queue": 1, "prefill": 100, "handoff": 5, "decode": 1000} | stages
    ttft_ms = stages["proxy"] + stages["queue"] + stages["prefill"]
    outcome = "met" if ttft_ms <= 1000 and tpot_ms <= 100 else "missed"
    record = RequestRecord("", 0, outcome, length, 0, 9, ttft_ms, tpot_ms, stages, None, None, 0, room_ms)
    return [replace(record, total_ms=sum(stages.values()))] * count
