"""What `/cluster` tells of each worker."""

import asyncio
from typing import Any

from proxy.routing.workers import Cluster
from serving_core.directory.mirror import Entry
from serving_core.rpc import baton_pb2 as pb

_IDENTITY = ("id", "role", "pid", "address", "device", "transport", "kernels", "threads", "tp", "pp", "random_weights")
_SIZES = ("blocks_total", "block_size", "block_bytes", "max_model_len", "batch_tokens", "mixed_tokens")
_COUNTERS = (
    "running",
    "waiting",
    "receiving",
    "blocks_held",
    "preemptions",
    "steps",
    "computed_tokens",
    "largest_batch",
    "drafted_tokens",
    "accepted_tokens",
    "blocks_offloaded",
    "restored_blocks",
    "transfer_s",
    "received_bytes_s",
)


async def describe_workers(cluster: Cluster) -> list[dict[str, Any]]:
    """Describe every worker, with the load that it reports now."""
    entries = list(cluster.mirror.workers.values())
    await asyncio.gather(*(cluster.refresh_load(entry) for entry in entries))
    return [describe_worker(cluster, entry) for entry in entries]


def describe_worker(cluster: Cluster, entry: Entry) -> dict[str, Any]:
    """The worker's own reports, and what this proxy has found out about it."""
    state = cluster.state(entry)
    return _reported_facts(entry) | {
        "state": state,
        "mismatch": cluster.mismatch(entry),
        "unreachable": cluster.failure(entry) if state == "unreachable" else None,
        "fix": cluster.fix(entry),
    }


def _reported_facts(entry: Entry) -> dict[str, Any]:
    worker = entry.info
    load = entry.load
    return {
        **{name: getattr(worker, name) for name in _IDENTITY},
        "transport_reason": worker.transport_reason or None,
        "release": worker.release or None,
        **{name: getattr(load, name) for name in _COUNTERS},
        "step_time": {field.name: getattr(load.step_time, field.name) for field in pb.StepTime.DESCRIPTOR.fields},
        **{name: getattr(worker, name) for name in _SIZES},
        "seats": worker.max_num_seqs,
        "blocks_indexed": len(entry.block_hashes),
    }
