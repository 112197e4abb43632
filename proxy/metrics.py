"""The proxy's Prometheus metrics."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from proxy.balancing import Balancing
from proxy.cluster import Cluster


class PoolMetrics(Collector):
    def __init__(self, cluster: Cluster, balancing: Balancing) -> None:
        self._cluster, self._balancing = cluster, balancing

    def collect(self) -> Iterator[Metric]:
        balancing, rebalancer = self._balancing, self._balancing.rebalancer
        ready = Counter(worker.role for worker in self._cluster.ready())
        roles = ("prefill", "decode", "unified")
        yield _by_pool("baton_workers", "Workers that are ready.", {role: ready[role] for role in roles})
        yield _by_pool("baton_needed_workers", "Fully busy workers that the traffic amounts to.", rebalancer.needs)
        yield _by_pool("baton_recommended_workers", "The size that a pool should have.", rebalancer.recommended)
        yield GaugeMetricFamily("baton_rebalance_leader", "1 on the proxy that moves workers.", balancing.leads)
        yield CounterMetricFamily("baton_rebalance_moves", "Workers that this proxy has moved.", balancing.moves)


def _by_pool(name: str, meaning: str, values: Mapping[str, float]) -> Metric:
    gauge = GaugeMetricFamily(name, meaning, labels=["pool"])
    for pool, value in values.items():
        gauge.add_metric([pool], value)
    return gauge
