"""Samples a token from a row of logits, by the rules of model_engine/sampling/sampler.py.

Nothing is sorted. The *candidates* are three arrays in the order of token ids: each token's *gap* below
the highest logit, its weight, and its id. Top-k and top-p each find by bisection the widest gap that
they keep, and drop the candidates beyond it. For them the arrays start with only the tokens near the
highest logit, and take in more if those are too few.
"""

from typing import Any

import numpy as np

from model_engine.kernels.cpu.dense import ceil_div
from model_engine.kernels.cpu.logits import MIN_P, SAMPLE_WIDTH, STATE_ROW, TEMPERATURE, TOP_K, TOP_P, UNIFORM, process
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

_SUM_BLOCK = 16 * WIDTH  # so many numbers are summed in float32, before they join a float64 total
_LARGEST_UNIFORM = 1 - 1e-12
_USUAL_GAP = 8.0  # in temperatures; as a rule it holds all that top-k or top-p keep
_ALL_LANES = (1 << WIDTH) - 1
_BY_COUNT = 0  # in place of the address of the weights: each candidate counts as 1

Candidates = tuple[int, int, int]  # the addresses of the gaps, the weights and the ids


def scratch_bytes(vocab: int) -> int:
    """For the candidates' three arrays, and the processed logits."""
    return 4 * 4 * (vocab + 2 * WIDTH)


@kernel
def _mass(gaps: int, weights: int, start: int, end: int, max_gap: float) -> float:
    """The total weight of the candidates within `max_gap`, or with `_BY_COUNT` their number."""
    limit = splat(max_gap)
    total = 0.0
    for first in range(start, end, _SUM_BLOCK):
        sums = splat(0)
        for i in range(first, min(end, first + _SUM_BLOCK), WIDTH):
            sums = sums + where_within(load(gaps, i), limit, load(weights, i) if weights else splat(1))
        total += lane_sum(sums)
    return total


@kernel
def _list_candidates(
    logits: int, vocab: int, peak: float, settings: Any, max_gap: float, candidates: Candidates
) -> tuple[int, float]:
    """List the tokens within `max_gap`. Returns their number, and the weight of the whole vocabulary.

    With a `max_gap` of 0 every token is listed, and no ids are written, as they equal the indices.
    """
    gaps, weights, ids = candidates
    slope = splat(-1 / settings[TEMPERATURE])
    min_p = splat(settings[MIN_P])
    limit = splat(max_gap)
    count = 0
    total = 0.0
    for first in range(0, vocab, _SUM_BLOCK):
        sums = splat(0)
        for i in range(first, min(vocab, first + _SUM_BLOCK), WIDTH):
            prefetch(logits + 4 * (vocab + i))  # the next row
            gap = splat(peak) - load_below(logits, i, vocab)
            if i + WIDTH > vocab:  # the lanes past the vocabulary's end become NaN
                store(gaps, count, gap)
                store(gaps, count + vocab - i, splat(np.nan))
                gap = load(gaps, count)
            weight = exp(gap * slope)
            weight = where_within(min_p, weight, weight)
            sums = sums + weight

            lanes = lanes_within(gap, limit)
            start = count
            if lanes or not max_gap:
                store(gaps, start, gap)
                store(weights, start, weight)
            while lanes and max_gap:  # move the kept lanes together
                lane = lowest_bit(lanes)
                lanes &= lanes - 1
                floats_at(gaps)[count] = floats_at(gaps)[start + lane]
                floats_at(weights)[count] = floats_at(weights)[start + lane]
                ints_at(ids)[count] = i + lane
                count += 1
            if not max_gap:
                count = min(vocab, i + WIDTH)
        total += lane_sum(sums)
    store(gaps, count, splat(np.nan))  # ends the list, since NaN is within no limit
    return count, total


@kernel
def _keep_within(candidates: Candidates, count: int, max_gap: float, max_ties: int) -> int:
    """Keep the candidates within `max_gap`, but only `max_ties` of those exactly at it. Returns how many."""
    gaps, weights, ids = candidates
    limit = np.float32(max_gap)
    kept = 0
    ties = 0
    for start in range(0, count, WIDTH):
        lanes = lanes_within(load(gaps, start), splat(limit))
        while lanes:
            i = start + lowest_bit(lanes)
            lanes &= lanes - 1
            if floats_at(gaps)[i] == limit:
                ties += 1
            if ties <= max_ties or floats_at(gaps)[i] < limit:
                floats_at(gaps)[kept] = floats_at(gaps)[i]
                floats_at(weights)[kept] = floats_at(weights)[i]
                ints_at(ids)[kept] = ints_at(ids)[i]
                kept += 1
    store(gaps, kept, splat(np.nan))
    return kept


@kernel
def _keep_likeliest(candidates: Candidates, count: int, goal: float, unit: float, measure: int) -> int:
    """Keep the fewest of the likeliest candidates whose mass comes to `goal`. Returns how many.

    `measure` is the address of the weights, or `_BY_COUNT`. `unit` is a gap of ordinary size.
    """
    gaps, weights, _ = candidates
    # First a rough cut, so that the bisection has a short list.
    max_gap = np.float32(3 * unit)
    while max_gap < np.inf and _mass(gaps, measure, 0, count, max_gap) < goal:
        max_gap = max_gap * np.float32(1.5) if max_gap < 64 * unit else np.float32(np.inf)
    count = _keep_within(candidates, count, max_gap, count)

    # Bisect on the bits: floats from 0 up are in the same order as their bits.
    low = 0
    high = int(np.float32(max_gap).view(np.int32))
    while low < high:
        middle = (low + high) // 2
        if _mass(gaps, measure, 0, count, np.int32(middle).view(np.float32)) < goal:
            low = middle + 1
        else:
            high = middle
    limit = np.int32(high).view(np.float32)

    # Of the candidates exactly at the limit, take the lowest ids until the goal is met.
    mass = _mass(gaps, measure, 0, count, np.int32(high - 1).view(np.float32)) if high else 0.0
    ties = 0
    for i in range(count):
        if floats_at(gaps)[i] == limit and (mass < goal or not ties):
            mass += floats_at(weights)[i] if measure else 1.0
            ties += 1
    return _keep_within(candidates, count, limit, ties)


@kernel
def _inverse_cdf(gaps: int, weights: int, count: int, uniform: float) -> int:
    """The index at which the running share of the weight passes `uniform`.

    If rounding leaves none, it is the last index with any weight.
    """
    remaining = min(uniform, _LARGEST_UNIFORM) * _mass(gaps, weights, 0, count, np.inf)
    start = 0
    while start + _SUM_BLOCK < count:
        block_mass = _mass(gaps, weights, start, start + _SUM_BLOCK, np.inf)
        if block_mass > remaining:
            break
        remaining -= block_mass
        start += _SUM_BLOCK
    for i in range(start, count):
        remaining -= floats_at(weights)[i]
        if remaining < 0:
            return i
    last = count - 1
    while last > 0 and floats_at(weights)[last] == 0:
        last -= 1
    return last


@kernel
def _max_logit(logits: int, vocab: int) -> np.float32:
    """NaN if any logit is."""
    whole_vectors_end = vocab - vocab % WIDTH
    peaks = splat(-np.inf)
    lanes_without_nan = _ALL_LANES
    for i in range(0, whole_vectors_end, WIDTH):
        peaks = maximum(load(logits, i), peaks)
        lanes_without_nan &= lanes_within(load(logits, i), splat(np.inf))
    peak = lane_max(peaks) if lanes_without_nan == _ALL_LANES else np.float32(np.nan)
    for i in range(whole_vectors_end, vocab):
        peak = np.maximum(peak, floats_at(logits)[i])
    return peak


@kernel
def _sample_token(logits: int, vocab: int, settings_address: int, scratch: int) -> int:
    settings = doubles_at(settings_address)
    temperature = settings[TEMPERATURE]
    top_k = settings[TOP_K] if settings[TOP_K] < vocab else 0
    top_p = settings[TOP_P]
    peak = _max_logit(logits, vocab)
    if not np.isfinite(peak):
        return -1
    if not temperature:
        for i in range(0, vocab, WIDTH):
            lanes = lanes_within(splat(peak), load_below(logits, i, vocab))
            if lanes:
                return i + lowest_bit(lanes)

    array_bytes = 4 * WIDTH * (ceil_div(vocab, WIDTH) + 1)
    candidates = (scratch, scratch + array_bytes, scratch + 2 * array_bytes)
    gaps, weights, ids = candidates
    max_gap = 0.0  # list every token
    if top_k:
        max_gap = _USUAL_GAP * max(1.0, temperature)
    elif top_p < 1:
        max_gap = _USUAL_GAP * temperature
    for wider_gap in (2 * max_gap, np.inf, np.inf):
        count, total = _list_candidates(logits, vocab, peak, settings, max_gap, candidates)
        if not max_gap:
            break
        has_enough = count >= top_k if top_k else _mass(gaps, weights, 0, count, np.inf) >= top_p * total
        if has_enough:
            break
        max_gap = wider_gap

    if top_k:
        count = _keep_likeliest(candidates, count, top_k, 1.0, _BY_COUNT)
        total = _mass(gaps, weights, 0, count, np.inf)
    if top_p < 1:
        count = _keep_likeliest(candidates, count, top_p * total, temperature, weights)
    index = _inverse_cdf(gaps, weights, count, settings[UNIFORM])
    return ints_at(ids)[index] if max_gap else index


@kernel
def sample(op: Op, row: int, scratch: int) -> None:
    """Write one row's token, or -1 if its logits are not numbers."""
    logits = op.x + 4 * row * op.depth
    settings = op.weight + 8 * SAMPLE_WIDTH * row
    record = doubles_at(settings)
    if record[STATE_ROW] >= 0 and np.isfinite(_max_logit(logits, op.depth)):
        logits = scratch
        process(op, row, record, logits)
        scratch += 4 * WIDTH * (ceil_div(op.depth, WIDTH) + 1)
    ints_at(op.indices)[row] = _sample_token(logits, op.depth, settings, scratch)
