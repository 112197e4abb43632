"""Draws a token from a row of logits, by the rules of model_engine/sampling/sampler.py.

Nothing is sorted. The candidates are three lists in the order of their ids: each one's gap below the highest logit, its
weight and its id. Top-k and top-p each find the widest gap that they keep, by bisection, and shorten the lists to it.
For them the lists start with only the tokens near the highest logit, and reach further if those are too few.
"""

from typing import Any

import numpy as np

from model_engine.kernels.cpu.dense import ceil_div
from model_engine.kernels.cpu.op import Op
from model_engine.kernels.cpu.vectors import (
    WIDTH,
    doubles_at,
    exp,
    floats_at,
    ints_at,
    kernel,
    lane_max,
    lane_sum,
    lanes_within,
    load,
    load_below,
    lowest_bit,
    maximum,
    prefetch,
    splat,
    store,
    where_within,
)

SETTINGS = 5  # doubles for each row: temperature (0: greedy), top-k, top-p, min-p, and the point to draw at
_RUN = 16 * WIDTH  # numbers that are added up in float32, before they join a float64 total
_LAST_POINT = 1 - 1e-12
_NEAR = 8.0  # a gap, in temperatures, that as a rule holds all that top-k or top-p keep

Lists = tuple[int, int, int]  # the addresses of the gaps, the weights and the ids


def scratch_bytes(vocab: int) -> int:
    return 3 * 4 * (vocab + 2 * WIDTH)


@kernel
def _mass(gaps: int, weights: int, start: int, end: int, reach: float) -> float:
    """The weight of the candidates within `reach`; without `weights`, their number."""
    total, edge = 0.0, splat(reach)
    for first in range(start, end, _RUN):
        sums = splat(0)
        for i in range(first, min(end, first + _RUN), WIDTH):
            sums = sums + where_within(load(gaps, i), edge, load(weights, i) if weights else splat(1))
        total += lane_sum(sums)
    return total


@kernel
def _gather(logits: int, vocab: int, peak: float, how: Any, reach: float, lists: Lists) -> tuple[int, float]:
    """List the tokens within `reach`, or with 0 all, whose ids are then their places. Returns the weight of all too."""
    (gaps, weights, ids), count, total = lists, 0, 0.0
    slope, least, edge = splat(-1 / how[0]), splat(how[3]), splat(reach)
    for first in range(0, vocab, _RUN):
        sums = splat(0)
        for i in range(first, min(vocab, first + _RUN), WIDTH):
            prefetch(logits + 4 * (vocab + i))  # the next row
            gap = splat(peak) - load_below(logits, i, vocab)
            if i + WIDTH > vocab:
                store(gaps, count, gap)
                store(gaps, count + vocab - i, splat(np.nan))
                gap = load(gaps, count)
            weight = exp(gap * slope)
            weight = where_within(least, weight, weight)
            sums, lanes, start = sums + weight, lanes_within(gap, edge), count
            if lanes or not reach:
                store(gaps, start, gap)
                store(weights, start, weight)
            while lanes and reach:
                lane, lanes = lowest_bit(lanes), lanes & (lanes - 1)
                floats_at(gaps)[count] = floats_at(gaps)[start + lane]
                floats_at(weights)[count] = floats_at(weights)[start + lane]
                ints_at(ids)[count], count = i + lane, count + 1
            if not reach:
                count = min(vocab, i + WIDTH)
        total += lane_sum(sums)
    store(gaps, count, splat(np.nan))  # which is within no reach
    return count, total


@kernel
def _keep(lists: Lists, count: int, reach: float, ties: int) -> int:
    """Keep those within `reach`, but only so many that are just at it."""
    gaps, weights, ids = lists
    kept, met, edge = 0, 0, np.float32(reach)
    for start in range(0, count, WIDTH):
        lanes = lanes_within(load(gaps, start), splat(edge))
        while lanes:
            i, lanes = start + lowest_bit(lanes), lanes & (lanes - 1)
            if floats_at(gaps)[i] == edge:
                met += 1
            if met <= ties or floats_at(gaps)[i] < edge:
                floats_at(gaps)[kept], floats_at(weights)[kept] = floats_at(gaps)[i], floats_at(weights)[i]
                ints_at(ids)[kept] = ints_at(ids)[i]
                kept += 1
    store(gaps, kept, splat(np.nan))
    return kept


@kernel
def _cut(lists: Lists, count: int, goal: float, unit: float, measure: int) -> int:
    """Keep the fewest likeliest candidates whose `measure` comes to `goal`. `unit` is a gap of ordinary size."""
    (gaps, weights, _), reach = lists, np.float32(3 * unit)
    while reach < np.inf and _mass(gaps, measure, 0, count, reach) < goal:
        reach = reach * np.float32(1.5) if reach < 64 * unit else np.float32(np.inf)
    count = _keep(lists, count, reach, count)
    low, high = 0, int(np.float32(reach).view(np.int32))  # floats from 0 up are in the order of their bits
    while low < high:
        middle = (low + high) // 2
        if _mass(gaps, measure, 0, count, np.int32(middle).view(np.float32)) < goal:
            low = middle + 1
        else:
            high = middle
    edge, ties = np.int32(high).view(np.float32), 0
    held = _mass(gaps, measure, 0, count, np.int32(high - 1).view(np.float32)) if high else 0.0
    for i in range(count):
        if floats_at(gaps)[i] == edge and (held < goal or not ties):
            held, ties = held + (floats_at(weights)[i] if measure else 1.0), ties + 1
    return _keep(lists, count, edge, ties)


@kernel
def _cover(gaps: int, weights: int, count: int, point: float) -> int:
    """The place at which the running weight passes `point`. Should rounding leave none, the last with any weight."""
    left, start = min(point, _LAST_POINT) * _mass(gaps, weights, 0, count, np.inf), 0
    while start + _RUN < count:
        run = _mass(gaps, weights, start, start + _RUN, np.inf)
        if run > left:
            break
        left, start = left - run, start + _RUN
    for i in range(start, count):
        left -= floats_at(weights)[i]
        if left < 0:
            return i
    last = count - 1
    while last > 0 and floats_at(weights)[last] == 0:
        last -= 1
    return last


@kernel
def _peak(logits: int, vocab: int) -> np.float32:
    """NaN if any is."""
    whole, peaks, sound = vocab - vocab % WIDTH, splat(-np.inf), (1 << WIDTH) - 1
    for i in range(0, whole, WIDTH):
        peaks = maximum(load(logits, i), peaks)
        sound &= lanes_within(load(logits, i), splat(np.inf))
    peak = lane_max(peaks) if sound == (1 << WIDTH) - 1 else np.float32(np.nan)
    for i in range(whole, vocab):
        peak = np.maximum(peak, floats_at(logits)[i])
    return peak


@kernel
def _token(logits: int, vocab: int, settings: int, scratch: int) -> int:
    how, peak = doubles_at(settings), _peak(logits, vocab)
    temperature, top_k, top_p, point = how[0], how[1] if how[1] < vocab else 0, how[2], how[4]
    if not np.isfinite(peak):
        return -1
    if not temperature:
        for i in range(0, vocab, WIDTH):
            lanes = lanes_within(splat(peak), load_below(logits, i, vocab))
            if lanes:
                return i + lowest_bit(lanes)
    room = 4 * WIDTH * (ceil_div(vocab, WIDTH) + 1)
    gaps, weights, ids = lists = scratch, scratch + room, scratch + 2 * room
    reach = _NEAR * max(1.0, temperature) if top_k else _NEAR * temperature if top_p < 1 else 0.0
    for wider in (2 * reach, np.inf, np.inf):
        count, total = _gather(logits, vocab, peak, how, reach, lists)
        if not reach or (count >= top_k if top_k else _mass(gaps, weights, 0, count, np.inf) >= top_p * total):
            break
        reach = wider
    if top_k:
        count = _cut(lists, count, top_k, 1.0, 0)
        total = _mass(gaps, weights, 0, count, np.inf)
    if top_p < 1:
        count = _cut(lists, count, top_p * total, temperature, weights)
    place = _cover(gaps, weights, count, point)
    return ints_at(ids)[place] if reach else place


@kernel
def draw(op: Op, row: int, scratch: int) -> None:
    """-1 if the logits are not numbers."""
    ints_at(op.picks)[row] = _token(op.x + 4 * row * op.depth, op.depth, op.weight + 8 * SETTINGS * row, scratch)
