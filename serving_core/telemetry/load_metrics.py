"""Workers' load reports as metrics. A worker gives its own, and a proxy those of all."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from serving_core.rpc import baton_pb2 as pb

Reports = Sequence[tuple[pb.WorkerInfo, pb.Load]]
Samples = Iterable[tuple[Mapping[str, str], float]]

FALLBACKS = ("hand_off", "prefix")


@dataclass(frozen=True, eq=False)
class _Collected(Collector):
    metrics: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


def exposition(*metrics: Iterable[Metric]) -> bytes:
    return b"".join(generate_latest(_Collected(each)) for each in metrics)


def family(name: str, meaning: str, samples: Samples) -> Metric:
    """A counter if the name ends in `_total`, else a gauge."""
    metric = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(name, meaning)
    for labels, value in samples:
        metric.add_sample(name, dict(labels), value)
    return metric


def as_one_engine(reports: Reports, labels: Mapping[str, str], preemptions: int) -> Iterator[Metric]:
    """vLLM's gauges, of all these workers together."""
    loads, blocks = [load for _, load in reports], sum(info.blocks_total for info, _ in reports)
    # A prefill pool's blocks are held only briefly, and would hide that the others are full.
    decoders = [(info, load) for info, load in reports if info.role != "prefill"] or reports
    usage = sum(load.blocks_held for _, load in decoders) / (sum(info.blocks_total for info, _ in decoders) or 1)
    for name, meaning, value in (
        ("num_requests_running", "Requests in a batch.", sum(load.running for load in loads)),
        ("num_requests_waiting", "Requests in a queue.", sum(load.waiting - load.receiving for load in loads)),
        ("kv_cache_usage_perc", "The share of KV blocks that requests hold; 1 is all.", usage),
        ("num_preemptions_total", "Requests that had to give their blocks back.", preemptions),
    ):
        yield family(f"vllm:{name}", meaning, [(labels, value)])
    sizes = [{"block_size": str(info.block_size), "num_gpu_blocks": str(blocks)} for info, _ in reports[:1]]
    yield family("vllm:cache_config_info", "The KV pool's size.", [({**labels, **size}, 1) for size in sizes])


def _received(info: pb.WorkerInfo, load: pb.Load) -> dict[str, pb.Received]:
    """By transport. One that is certain to be used is there from the start, at 0."""
    certain = {} if info.transport == "auto" else {info.transport: pb.Received()}
    return certain | dict(load.received)


def by_worker(reports: Reports) -> Iterator[Metric]:
    rows = [({"worker": info.id, "pool": info.role}, info, load) for info, load in reports]
    links = [
        (labels | {"transport": transport}, received)
        for labels, info, load in rows
        for transport, received in _received(info, load).items()
    ]
    for name, meaning, samples in (
        ("requests_running", "Requests in its batch.", [(at, load.running) for at, _, load in rows]),
        ("requests_waiting", "Requests in its queue.", [(at, load.waiting - load.receiving) for at, _, load in rows]),
        (
            "kv_usage",
            "The share of its KV blocks that requests hold.",
            [(at, load.blocks_held / (info.blocks_total or 1)) for at, info, load in rows],
        ),
        ("busy_seconds_total", "Time spent in steps.", [(at, load.busy_s) for at, _, load in rows]),
        ("drafted_tokens_total", "Guesses that it has checked.", [(at, load.drafted_tokens) for at, _, load in rows]),
        ("accepted_tokens_total", "Those that were right.", [(at, load.accepted_tokens) for at, _, load in rows]),
        ("offloaded_blocks", "KV blocks in its second tier.", [(at, load.blocks_offloaded) for at, _, load in rows]),
        (
            "restored_blocks_total",
            "Blocks that came back from it.",
            [(at, load.restored_blocks) for at, _, load in rows],
        ),
        ("received_bytes_total", "KV that came from other workers.", [(at, each.size_bytes) for at, each in links]),
        ("transfer_bytes_per_second", "How fast it came, lately.", [(at, each.bytes_s) for at, each in links]),
        (
            "fallbacks_total",
            "Transfers that failed, so that it computed the KV itself.",
            [(at | {"kind": kind}, load.fallbacks.get(kind, 0)) for at, _, load in rows for kind in FALLBACKS],
        ),
    ):
        yield family(f"baton_worker_{name}", meaning, samples)
