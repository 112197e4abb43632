"""What `/cluster` tells of a worker from that worker's own reports."""

from typing import Any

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


def facts_of(entry: Entry) -> dict[str, Any]:
    worker, load = entry.info, entry.load
    return {
        **{name: getattr(worker, name) for name in _IDENTITY},
        "transport_reason": worker.transport_reason or None,
        "release": worker.release or None,
        **{name: getattr(load, name) for name in _COUNTERS},
        "step_time": {field.name: getattr(load.step_time, field.name) for field in pb.StepTime.DESCRIPTOR.fields},
        **{name: getattr(worker, name) for name in _SIZES},
        "seats": worker.max_num_seqs,
        "blocks_indexed": len(entry.keys),
    }
