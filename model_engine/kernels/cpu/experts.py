"""A mixture of experts: sort the rows by expert, let the linear kernel give each its own matrix, and add them up.

A row's choices are added in the order of their router_logits, so its bits do not depend on the batch.
"""

import numpy as np

from model_engine.kernels.cpu.op import Op
from model_engine.kernels.cpu.vectors import WIDTH, floats_at, fma, ints_at, kernel, load_below, splat, store_below


@kernel
def choose(op: Op, row: int) -> None:
    """From a row's router_logits, which it overwrites: its experts into `picks`, and their shares into `weight`."""
    router_logits, peak, total = floats_at(op.x + 4 * row * op.experts), -np.inf, 0.0
    picks, shares = ints_at(op.picks + 4 * row * op.chosen), floats_at(op.weight + 4 * row * op.chosen)
    for expert in range(op.experts):
        peak = max(peak, router_logits[expert])
    for expert in range(op.experts):
        router_logits[expert] = np.exp(router_logits[expert] - peak)
        total += router_logits[expert]
    kept = 0.0
    for rank in range(op.chosen):
        best = 0
        for expert in range(op.experts):
            if router_logits[expert] > router_logits[best]:
                best = expert
        picks[rank], shares[rank], router_logits[best] = best, router_logits[best], -1
        kept += shares[rank]
    for rank in range(op.chosen):
        shares[rank] /= kept if op.renormalised else total


@kernel
def sort(op: Op, rows: int) -> None:
    """Each pick becomes its row in the sorted order, and `ends` gets the end of each expert's rows."""
    picks, ends, start = ints_at(op.picks), ints_at(op.ends), 0
    for expert in range(op.experts):
        ends[expert] = 0
    for pick in range(rows * op.chosen):
        ends[picks[pick]] += 1
    for expert in range(op.experts):
        ends[expert], start = start, start + ends[expert]
    for pick in range(rows * op.chosen):
        expert = picks[pick]
        picks[pick] = ends[expert]
        ends[expert] += 1


@kernel
def spread(op: Op, row: int) -> None:
    for rank in range(op.chosen):
        out = op.out + 4 * op.width * ints_at(op.picks)[row * op.chosen + rank]
        for k in range(0, op.width, WIDTH):
            store_below(out, k, op.width, load_below(op.x + 4 * op.width * row, k, op.width))


@kernel
def combine(op: Op, row: int) -> None:
    for k in range(0, op.width, WIDTH):
        total = splat(0)
        for pick in range(row * op.chosen, (row + 1) * op.chosen):
            result = load_below(op.x + 4 * op.width * ints_at(op.picks)[pick], k, op.width)
            total = fma(splat(floats_at(op.weight)[pick]), result, total)
        store_below(op.out + 4 * op.width * row, k, op.width, total)
