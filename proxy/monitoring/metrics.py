"""The proxy's `/metrics`: its own requests, the whole cluster as if it were one vLLM engine, and each worker."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from prometheus_client.core import Metric

from proxy.monitoring.evidence import Cause
from proxy.monitoring.history import MetricsHistory
from proxy.monitoring.request_stats import RequestStats
from proxy.routing.rebalance_loop import RebalanceLoop
from proxy.routing.workers import Cluster
from serving_core.telemetry.load_metrics import as_one_engine, by_worker, family


def collect(
    cluster: Cluster,
    rebalance_loop: RebalanceLoop,
    request_stats: RequestStats,
    history: MetricsHistory,
    in_flight: int,
) -> Iterator[Metric]:
    reports = [(entry.info, entry.load) for entry in cluster.mirror.workers.values() if not cluster.mismatch(entry)]
    request_metrics = request_stats.meters(cluster.model_name)
    if request_metrics:
        yield from request_metrics.registry.collect()
        yield from as_one_engine(reports, request_metrics.labels, history.preemptions)
    yield from by_worker(reports)
    yield from _worker_counts(cluster)
    yield from _pool_sizing(rebalance_loop, history)

    yield _by_label("status", "baton_http_responses_total", "Answers to completions and chats.", request_stats.statuses)
    yield _single("baton_requests_in_flight", "Requests on this proxy.", in_flight)
    load = history.proxy_load()
    busy = {"http": load.http, "coordinator": load.coordinator}
    yield _by_label("part", "baton_proxy_busy", "The share of the time that an event loop is busy.", busy)
    yield _single("baton_rebalance_leader", "1 on the proxy that moves workers.", rebalance_loop.is_leader)
    yield _single("baton_rebalance_moves_total", "Workers that this proxy has moved.", rebalance_loop.moves)


def _worker_counts(cluster: Cluster) -> Iterator[Metric]:
    ready = Counter(prefill=0, decode=0, unified=0)
    ready.update(worker.role for worker in cluster.ready())
    yield _by_label("pool", "baton_workers", "Workers that are ready.", ready)

    states = Counter(cluster.state(entry) for entry in cluster.mirror.workers.values())
    unusable = {state: states[state] for state in ("mismatched", "unreachable", "stalled")}
    yield _by_label("state", "baton_unusable_workers", "Workers that are registered but get no requests.", unusable)


def _pool_sizing(rebalance_loop: RebalanceLoop, history: MetricsHistory) -> Iterator[Metric]:
    needs = rebalance_loop.rebalancer.needs
    verdict = history.verdict()
    loads = {name: pool.load for name, pool in history.pools().items() if pool.load is not None}
    causes = {cause: cause == verdict.cause for cause in get_args(Cause)}
    yield _by_label("pool", "baton_needed_workers", "Fully busy workers that the traffic amounts to.", needs)
    yield _by_label("pool", "baton_recommended_workers", "The size that a pool should have.", verdict.recommended)
    yield _by_label("pool", "baton_pool_load", "The traffic over what the pool can take within the targets.", loads)
    yield _by_label("cause", "baton_bottleneck", "1 on what is the limit.", causes)


def _by_label(label: str, name: str, meaning: str, values: Mapping[Any, float]) -> Metric:
    return family(name, meaning, [({label: str(key)}, value) for key, value in values.items()])


def _single(name: str, meaning: str, value: float) -> Metric:
    return family(name, meaning, [({}, value)])
