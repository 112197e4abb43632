"""Reads request traces: Azure's, BurstGPT's, Mooncake's, and plain CSV or JSON with the usual column names."""

from pool_tuner.workloads.traces.columns import Meaning
from pool_tuner.workloads.traces.dates import DateOrder
from pool_tuner.workloads.traces.hash_ids import HASH_BLOCK_TOKENS
from pool_tuner.workloads.traces.reader import Row, Trace, read_trace
from pool_tuner.workloads.traces.times import TimeUnit

__all__ = ["HASH_BLOCK_TOKENS", "DateOrder", "Meaning", "Row", "TimeUnit", "Trace", "read_trace"]
