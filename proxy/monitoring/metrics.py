"""The proxy's `/metrics`: its own requests, the whole cluster as if it were one vLLM engine, and each worker."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from prometheus_client.core import Metric

from proxy.monitoring.bottleneck import Cause
from proxy.monitoring.history import MetricsHistory
from proxy.monitoring.request_stats import RequestStats
from proxy.routing.rebalance_loop import RebalanceLoop
from proxy.routing.workers import Cluster
from serving_core.telemetry.load_metrics import as_one_engine, by_worker, family


def collect(
    cluster: Cluster,
    balancing: RebalanceLoop,
    request_stats: RequestStats,
    metrics_history: MetricsHistory,
    in_flight: int,
) -> Iterator[Metric]:
    entries = [entry for entry in cluster.mirror.workers.values() if not cluster.mismatch(entry)]
    reports, rebalancer = [(entry.info, entry.load) for entry in entries], balancing.rebalancer
    if meters := request_stats.meters(cluster.model_name):
        yield from meters.registry.collect()
        yield from as_one_engine(reports, meters.labels, metrics_history.preemptions)
    yield from by_worker(reports)

    ready = Counter(dict.fromkeys(("prefill", "decode", "unified"), 0))
    ready.update(worker.role for worker in cluster.ready())
    loads = {name: pool.load for name, pool in metrics_history.pools().items() if pool.load is not None}
    yield _by("pool", "baton_workers", "Workers that are ready.", ready)
    states = Counter(map(cluster.state, cluster.mirror.workers.values()))
    unusable = {state: states[state] for state in ("mismatched", "unreachable", "stalled")}
    yield _by("state", "baton_unusable_workers", "Workers that are registered but get no requests.", unusable)
    yield _by("pool", "baton_needed_workers", "Fully busy workers that the traffic amounts to.", rebalancer.needs)
    verdict = metrics_history.verdict()
    yield _by("pool", "baton_recommended_workers", "The size that a pool should have.", verdict.recommended)
    yield _by("pool", "baton_pool_load", "The traffic over what the pool can take within the targets.", loads)
    cause = verdict.cause
    yield _by("cause", "baton_bottleneck", "1 on what is the limit.", {c: c == cause for c in get_args(Cause)})
    yield _by("status", "baton_http_responses_total", "Answers to completions and chats.", request_stats.statuses)
    yield family("baton_requests_in_flight", "Requests on this proxy.", [({}, in_flight)])
    yield family("baton_rebalance_leader", "1 on the proxy that moves workers.", [({}, balancing.is_leader)])
    yield family("baton_rebalance_moves_total", "Workers that this proxy has moved.", [({}, balancing.moves)])


def _by(label: str, name: str, meaning: str, values: Mapping[Any, float]) -> Metric:
    return family(name, meaning, [({label: str(key)}, value) for key, value in values.items()])
