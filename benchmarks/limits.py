"""What this CPU can do at best: read memory, and multiply and add.

python benchmarks/limits.py [--threads N]
"""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numba
import typer

from model_engine.kernels.cpu import emit
from model_engine.kernels.cpu.emit import F32, I32, Builder, Value, primitive
from model_engine.kernels.cpu.host import QUICK_PAIRS, SHAPE
from model_engine.kernels.cpu.vectors import WIDTH, Float, Int, lane_sum, load, prefetch, splat
from model_engine.kv_cache.host_memory import allocate_bytes

READ_BYTES, TURNS, TRIALS = 1 << 29, 10_000_000, 15
STREAMS = 1, 2, 4  # that a thread reads side by side. Which is quickest depends on the CPU's prefetchers.


@numba.njit(nogil=True)
def read(address: int, size_bytes: int, streams: int) -> float:
    total, each = splat(0), size_bytes // streams
    for line in range(0, each, 4 * WIDTH):
        for stream in range(streams):
            prefetch(address + stream * each + line + 4096)
            total = total + load(address + stream * each + line, 0)
    return lane_sum(total)


def multiplier(pairs: bool) -> Callable[[int, float], float]:
    @primitive(Float, Int, Float)
    def chains(builder: Builder, turns: Value, seed: Value) -> Value:
        """As many independent chains as a tile has."""
        factor = emit.splat(builder, seed, SHAPE.lanes)
        words = builder.bitcast(factor, emit.vector(I32, SHAPE.lanes))
        slots = [numba.core.cgutils.alloca_once(builder, factor.type) for _ in range(SHAPE.accumulators)]
        for index, slot in enumerate(slots):
            builder.store(emit.constant(F32, SHAPE.lanes, index), slot)
        with emit.repeat(builder, turns):
            for slot in slots:
                sums = builder.load(slot)
                sums = emit.dot_pairs(builder, words, words, sums) if pairs else emit.fma(builder, sums, factor, factor)
                builder.store(sums, slot)
        for slot in slots:
            factor = builder.fadd(factor, builder.load(slot))
        return emit.call(builder, f"llvm.vector.reduce.fmax.v{SHAPE.lanes}f32", F32, factor)

    return numba.njit(nogil=True)(lambda turns, seed: chains(turns, seed))


def median_s(threads: int, work: Callable[[int], object]) -> float:
    times_s = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(TRIALS):
            start_s = time.perf_counter()
            list(pool.map(work, range(threads)))
            times_s.append(time.perf_counter() - start_s)
    return statistics.median(times_s)


def bytes_s(threads: int) -> float:
    memory, share = allocate_bytes(READ_BYTES).fill_(0), READ_BYTES // threads
    return READ_BYTES / min(
        median_s(threads, lambda thread, streams=streams: read(memory.data_ptr() + thread * share, share, streams))
        for streams in STREAMS
    )


def flops(threads: int, *, pairs: bool = False) -> float:
    multiply, each = multiplier(pairs), (4 if pairs else 2) * TURNS * SHAPE.accumulators * SHAPE.lanes
    return threads * each / median_s(threads, lambda _: multiply(TURNS, 0.5))


def main(threads: int = 1) -> None:
    print(f"{SHAPE.name}, {threads=}: {bytes_s(threads) / 1e9:.1f} GB/s, {flops(threads) / 1e9:.0f} GFLOP/s in float32")
    if QUICK_PAIRS:
        print(f"{flops(threads, pairs=True) / 1e9:.0f} GFLOP/s in bfloat16")


if __name__ == "__main__":
    typer.run(main)
