"""A mixture of experts: sort the rows by expert, let the linear kernel give each its own matrix, and sum.

An *assignment* is one row with one of its top k experts. `op.indices` and `op.weight` have an entry
for each. A row's results are summed from its best expert down, so its bits do not depend on the batch.
"""

import numpy as np

from model_engine.kernels.cpu.op import Op
from model_engine.kernels.cpu.vectors import WIDTH, floats_at, fma, ints_at, kernel, load_below, splat, store_below


@kernel
def select(op: Op, row: int) -> None:
    """Find a row's top k experts and their weights. Its router logits are overwritten."""
    scores = floats_at(op.x + 4 * row * op.experts)
    topk_ids = ints_at(op.indices + 4 * row * op.top_k)
    topk_weights = floats_at(op.weight + 4 * row * op.top_k)

    peak = -np.inf
    for expert in range(op.experts):
        peak = max(peak, scores[expert])
    total = 0.0
    for expert in range(op.experts):
        scores[expert] = np.exp(scores[expert] - peak)
        total += scores[expert]

    topk_total = 0.0
    for rank in range(op.top_k):
        best = 0
        for expert in range(op.experts):
            if scores[expert] > scores[best]:
                best = expert
        topk_ids[rank] = best
        topk_weights[rank] = scores[best]
        scores[best] = -1  # so that it is not chosen again
        topk_total += topk_weights[rank]
    for rank in range(op.top_k):
        topk_weights[rank] /= topk_total if op.renormalised else total


@kernel
def sort(op: Op, rows: int) -> None:
    """A counting sort by expert. Each assignment's expert id is replaced by its row in the sorted order."""
    indices = ints_at(op.indices)
    ends = ints_at(op.expert_ends)  # each expert's count, then its start, and at last its end
    for expert in range(op.experts):
        ends[expert] = 0
    for assignment in range(rows * op.top_k):
        ends[indices[assignment]] += 1
    start = 0
    for expert in range(op.experts):
        count = ends[expert]
        ends[expert] = start
        start += count
    for assignment in range(rows * op.top_k):
        expert = indices[assignment]
        indices[assignment] = ends[expert]
        ends[expert] += 1


@kernel
def permute(op: Op, row: int) -> None:
    """Copy a row to the sorted row of each of its assignments."""
    for rank in range(op.top_k):
        out = op.out + 4 * op.width * ints_at(op.indices)[row * op.top_k + rank]
        for k in range(0, op.width, WIDTH):
            store_below(out, k, op.width, load_below(op.x + 4 * op.width * row, k, op.width))


@kernel
def combine(op: Op, row: int) -> None:
    """The weighted sum of a row's results, which lie in sorted order."""
    for k in range(0, op.width, WIDTH):
        total = splat(0)
        for assignment in range(row * op.top_k, (row + 1) * op.top_k):
            result = load_below(op.x + 4 * op.width * ints_at(op.indices)[assignment], k, op.width)
            total = fma(splat(floats_at(op.weight)[assignment]), result, total)
        store_below(op.out + 4 * op.width * row, k, op.width, total)
