"""Runs a recorded pass on several threads, without the GIL and with no Python between its kernels.

Each op is cut into work items, and each thread starts on its own share and then takes from the others'. An op is done
when its items are, not when every thread has arrived. So a thread that the system has set aside delays the others
only by the one item it is in.
"""

import functools
from array import array
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from model_engine.kernels.cpu import attention, dense, emit, experts, sampling
from model_engine.kernels.cpu.compile_cache import load_or_compile
from model_engine.kernels.cpu.dense import ceil_div
from model_engine.kernels.cpu.emit import I32, I64, Builder, Value, primitive
from model_engine.kernels.cpu.op import (
    ADD,
    ATTEND,
    CHOOSE,
    COMBINE,
    DRAW,
    EMBED,
    LINEAR,
    NORM_HEADS,
    OP,
    RMS_NORM,
    ROPE_AND_STORE,
    ROUND,
    SORT,
    SPREAD,
    Op,
)
from model_engine.kernels.cpu.vectors import Int, inlined_kernel, kernel, longs_at

_LINE_BYTES = 64  # each counter has a cache line to itself
_SPINS = 4000  # a few microseconds; after that a waiting thread offers its core to whoever else wants it


@primitive(Int, Int, Int)
def _fetch_add(builder: Builder, address: Value, amount: Value) -> Value:
    return builder.atomic_rmw("add", builder.inttoptr(address, I64.as_pointer()), amount, "acq_rel")


@primitive(Int, Int)
def _peek(builder: Builder, address: Value) -> Value:
    return builder.load_atomic(builder.inttoptr(address, I64.as_pointer()), "acquire", 8)


@primitive(numba.types.void)
def _yield_core(builder: Builder) -> None:
    emit.call(builder, "sched_yield", I32)


@kernel
def _count_items(op: Op, rows: int) -> int:
    if op.kind == LINEAR:
        return dense.linear_items(op, rows)
    if op.kind == ROUND:
        return ceil_div(dense.round_count(op, rows), dense.ROUND_NUMBERS)
    if op.kind == RMS_NORM:
        return ceil_div(rows, dense.NORM_ROWS)
    if op.kind == ROPE_AND_STORE:
        return op.kv_heads * ceil_div(rows, attention.ROPE_ROWS)
    if op.kind == SORT:
        return 1
    return op.kv_heads * rows if op.kind == ATTEND else rows


@inlined_kernel
def _do_item(op: Op, rows: int, item: int, scratch: int) -> None:
    if op.kind == LINEAR:
        dense.linear(op, rows, item, scratch)
    elif op.kind == ROUND:
        dense.round_input(op, rows, item)
    elif op.kind == ATTEND:
        attention.attend(op, rows, item, scratch)
    elif op.kind == RMS_NORM:
        dense.rms_norm(op, rows, item)
    elif op.kind == ROPE_AND_STORE:
        attention.rope_and_store(op, rows, item, scratch)
    elif op.kind == EMBED:
        dense.embed(op, item, scratch)
    elif op.kind == DRAW:
        sampling.draw(op, item, scratch)
    elif op.kind == ADD:
        dense.add(op, item)
    elif op.kind == NORM_HEADS:
        dense.norm_heads(op, item)
    elif op.kind == CHOOSE:
        experts.choose(op, item)
    elif op.kind == SORT:
        experts.sort(op, rows)
    elif op.kind == SPREAD:
        experts.spread(op, item)
    elif op.kind == COMBINE:
        experts.combine(op, item)


def _work(ops: NDArray[Any], row_counts: int, thread: int, threads: int, counters: int, scratch: int) -> None:
    """`counters` is [op, threads + 1]: the items claimed from each thread's share, then the items finished."""
    for index in range(len(ops)):
        op, claimed = ops[index], counters + index * (threads + 1) * _LINE_BYTES
        rows = longs_at(row_counts)[op.part]
        items, mine = _count_items(op, rows), 0
        for turn in range(threads):
            share = (thread + turn) % threads
            first, end = share * items // threads, (share + 1) * items // threads
            counter = claimed + share * _LINE_BYTES
            while first + _peek(counter) < end:
                item = first + _fetch_add(counter, 1)
                if item < end:
                    _do_item(op, rows, item, scratch)
                    mine += 1
        finished, spins = claimed + threads * _LINE_BYTES, 0
        _fetch_add(finished, mine)
        while _peek(finished) < items:
            spins += 1
            if spins > _SPINS:
                _yield_core()


@functools.cache
def compiled_work(*, compile_here: bool = False) -> Any:
    """`_work` as machine code, from the cache on disk if it is there."""
    signature = (numba.from_dtype(OP)[::1], *[Int] * 5)
    return load_or_compile(_work, signature, compile_here=compile_here)


class ThreadPool:
    """The calling thread and `threads - 1` helpers, which sleep between passes. One pass runs at a time."""

    def __init__(self, threads: int) -> None:
        self._threads, self._work = threads, compiled_work()
        self._helpers = ThreadPoolExecutor(max(1, threads - 1), "baton-kernels")
        self._scratch, self._counters, self._rows = _Buffer(), _Buffer(), _Buffer()

    def run(self, ops: NDArray[Any], rows: int | Sequence[int], scratch_bytes: int) -> None:
        """`rows` is for all the ops, or for each part."""
        threads, each = self._threads, scratch_bytes + -scratch_bytes % _LINE_BYTES
        self._scratch.take(threads * each)
        # NumPy would let go of the GIL, and the step would then wait while the event loop passed the last tokens on.
        self._counters.put(bytes(len(ops) * (threads + 1) * _LINE_BYTES))
        self._rows.put(array("q", [rows] if isinstance(rows, int) else rows).tobytes())
        calls = [
            (ops, self._rows.address, thread, threads, self._counters.address, self._scratch.address + thread * each)
            for thread in range(threads)
        ]
        helpers = [self._helpers.submit(self._work, *call) for call in calls[1:]]
        self._work(*calls[0])
        for helper in helpers:
            if not helper.cancel():  # one that never got a core has missed the whole pass
                helper.result()


class _Buffer:
    """It starts on a cache line, and moves only to grow."""

    def __init__(self) -> None:
        self._bytes, self.address = memoryview(bytearray()), 0

    def take(self, size_bytes: int) -> memoryview:
        if size_bytes > len(self._bytes):
            memory = np.empty(size_bytes + _LINE_BYTES, np.uint8)
            skipped = -memory.ctypes.data % _LINE_BYTES
            self._bytes, self.address = memory.data[skipped:], memory.ctypes.data + skipped
        return self._bytes[:size_bytes]

    def put(self, contents: bytes) -> None:
        self.take(len(contents))[:] = contents
