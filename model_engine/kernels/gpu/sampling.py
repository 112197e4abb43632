"""Samples on the device, by the rules of model_engine/sampler.py. One program takes a row, so a graph serves any mix.

Nothing is sorted. Top-k and top-p each come down to a *cut*: a logit, and how many of the tokens that have just that
logit are kept, lowest ids first. The logit is found by bisection over its bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_engine.device import records
from model_engine.device.batch import DeviceBatch
from model_engine.kernels.gpu.launch import launch

_TILE = 8192
_UNUSED_BITS = {torch.float32: 0, torch.float16: 13, torch.bfloat16: 16}  # of the mantissa, once widened to float32

_TEMPERATURE, _TOP_K, _TOP_P = map(tl.constexpr, (records.TEMPERATURE, records.TOP_K, records.TOP_P))
_POINT, _ALTERNATIVES, _DRAW_WIDTH = map(tl.constexpr, (records.POINT, records.ALTERNATIVES, records.DRAW_WIDTH))
_MIN_P, _GIVEN = map(tl.constexpr, (records.MIN_P, records.GIVEN))
_TOKEN, _LOGPROB, _TOP_IDS = map(tl.constexpr, (records.TOKEN, records.LOGPROB, records.TOP_IDS))
_TOP_LOGPROBS, _PICK_WIDTH = map(tl.constexpr, (records.TOP_LOGPROBS, records.PICK_WIDTH))


def sample(logits: Tensor, batch: DeviceBatch, picks: Tensor, steered: Tensor | None) -> None:
    tile = min(_TILE, triton.next_power_of_2(logits.shape[1]))
    launch(
        _sample,
        (len(logits),),
        *(logits, steered, batch.draws, batch.counts, picks),
        VOCAB=logits.shape[1],
        UNUSED_BITS=_UNUSED_BITS[(logits if steered is None else steered).dtype],
        TILE=tile,
        num_warps=max(1, tile // 512),
    )


@triton.jit
def _sample(
    logits: tl.tensor,
    steered: tl.tensor,
    draws: tl.tensor,
    counts: tl.tensor,
    picks: tl.tensor,
    VOCAB: tl.constexpr,
    UNUSED_BITS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(counts + 1):
        return
    logits += row * VOCAB
    draws += row * _DRAW_WIDTH
    picks += row * _PICK_WIDTH
    peak, best = _next_best(logits, float("inf"), -1, VOCAB, TILE)
    log_total = tl.log(_mass(logits, float("-inf"), peak, 1.0, 0.0, VOCAB, TILE))  # NaN unless the logits are numbers

    source, source_peak, token = logits, peak, best
    if steered is not None:
        source = steered + row * VOCAB
        source_peak, token = _next_best(source, float("inf"), -1, VOCAB, TILE)
    log_total = tl.where(tl.abs(source_peak) < float("inf"), log_total, float("nan"))
    temperature, given = tl.load(draws + _TEMPERATURE), tl.load(draws + _GIVEN).to(tl.int32)
    token = tl.where(given < 0, tl.minimum(token, VOCAB - 1), given)
    if (given < 0) & (temperature > 0) & (log_total == log_total):
        token = _draw(source, draws, source_peak, 1 / temperature, VOCAB, UNUSED_BITS, TILE)
    tl.store(picks + _TOKEN, token.to(tl.float32))
    tl.store(picks + _LOGPROB, tl.load(logits + token).to(tl.float32) - peak - log_total)

    value = peak
    for rank in range(tl.load(draws + _ALTERNATIVES).to(tl.int32)):
        if rank > 0:
            value, best = _next_best(logits, value, best, VOCAB, TILE)
        tl.store(picks + _TOP_IDS + rank, best.to(tl.float32))
        tl.store(picks + _TOP_LOGPROBS + rank, tl.where(best < VOCAB, value - peak - log_total, float("nan")))


@triton.jit
def _draw(
    logits: tl.tensor,
    draws: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    VOCAB: tl.constexpr,
    UNUSED_BITS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    top_k, top_p, min_p = tl.load(draws + _TOP_K), tl.load(draws + _TOP_P), tl.load(draws + _MIN_P)
    floor, ties = tl.full([], float("-inf"), tl.float32), tl.full([], 0.0, tl.float32)
    if (top_k > 0) & (top_k < VOCAB):
        floor, above = _cut(logits, top_k, floor, peak, None, min_p, VOCAB, UNUSED_BITS, TILE)
        ties = top_k - above
    total = _mass(logits, floor, peak, sharpness, min_p, VOCAB, TILE) + ties * _weight(floor, peak, sharpness, min_p)
    if top_p < 1:
        goal = tl.maximum(top_p * total, 0.5)  # the likeliest token, whose weight is 1, is always kept
        new_floor, above = _cut(logits, goal, floor, peak, sharpness, min_p, VOCAB, UNUSED_BITS, TILE)
        each = tl.maximum(_weight(new_floor, peak, sharpness, min_p), 1e-30)
        ties = tl.minimum(tl.ceil((goal - above) / each), tl.where(new_floor == floor, ties, VOCAB))
        floor, total = new_floor, above + ties * each

    # The first kept token at which the running weight passes the point. Should rounding leave none, the last kept.
    point = tl.load(draws + _POINT) * total
    token, last = tl.full([], VOCAB, tl.int32), tl.full([], 0, tl.int32)
    for start in range(0, VOCAB, TILE):
        ids, values = _tile(logits, start, VOCAB, TILE)
        tied = (values == floor).to(tl.float32)
        kept = (values > floor) | ((values == floor) & (tl.cumsum(tied) <= ties))
        weights = tl.where(kept, _weight(values, peak, sharpness, min_p), 0.0)
        token = tl.minimum(token, tl.min(tl.where((weights > 0) & (tl.cumsum(weights) > point), ids, VOCAB)))
        last = tl.maximum(last, tl.max(tl.where(weights > 0, ids, 0)))
        point -= tl.sum(weights)
        ties -= tl.sum(tied)
    return tl.minimum(token, last)


@triton.jit
def _cut(
    logits: tl.tensor,
    goal: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    min_p: tl.tensor,
    VOCAB: tl.constexpr,
    UNUSED_BITS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The least logit from `floor` up with under `goal` of mass above it, and that mass."""
    low, high, above = _rank_of(floor, UNUSED_BITS), _rank_of(peak, UNUSED_BITS), tl.full([], 0.0, tl.float32)
    while low < high:
        middle = (low + high) >> 1
        mass = _mass(logits, _value_of(middle, UNUSED_BITS), peak, sharpness, min_p, VOCAB, TILE)
        low = tl.where(mass < goal, low, middle + 1)
        high = tl.where(mass < goal, middle, high)
        above = tl.where(mass < goal, mass, above)
    return _value_of(high, UNUSED_BITS), above


@triton.jit
def _mass(
    logits: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    min_p: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The weight of the tokens above `floor`; without a sharpness, their number."""
    sums = tl.zeros([TILE], tl.float32)
    for start in range(0, VOCAB, TILE):
        _, values = _tile(logits, start, VOCAB, TILE)
        if sharpness is None:
            sums += tl.where(values <= floor, 0.0, 1.0)
        else:
            sums += tl.where(values <= floor, 0.0, _weight(values, peak, sharpness, min_p))
    return tl.sum(sums)


@triton.jit
def _weight(values: tl.tensor, peak: tl.tensor, sharpness: tl.tensor, min_p: tl.tensor) -> tl.tensor:
    weight = tl.exp((values - peak) * sharpness)
    return tl.where(weight < min_p, 0.0, weight)


@triton.jit
def _next_best(
    logits: tl.tensor, value: tl.tensor, token: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """The logit and id that follow (value, token) when sorted by falling logit, then by id. VOCAB: none does."""
    best_values, best_ids = tl.full([TILE], float("-inf"), tl.float32), tl.full([TILE], VOCAB, tl.int32)
    for start in range(0, VOCAB, TILE):
        ids, values = _tile(logits, start, VOCAB, TILE)
        follows = (ids < VOCAB) & ((values < value) | ((values == value) & (ids > token)))
        better = follows & ((values > best_values) | (best_ids == VOCAB))
        best_values, best_ids = tl.where(better, values, best_values), tl.where(better, ids, best_ids)
    best = tl.max(best_values)
    return best, tl.min(tl.where(best_values == best, best_ids, VOCAB))


@triton.jit
def _tile(logits: tl.tensor, start: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    ids = start + tl.arange(0, TILE)
    return ids, tl.load(logits + ids, ids < VOCAB, float("-inf")).to(tl.float32)


@triton.jit
def _rank_of(value: tl.tensor, UNUSED_BITS: tl.constexpr) -> tl.tensor:
    """Integers in the order of the floats, with neighbours one apart."""
    bits = value.to(tl.int32, bitcast=True)
    magnitude = ((bits & 0x7FFFFFFF) >> UNUSED_BITS).to(tl.int64)
    return tl.where(bits < 0, -magnitude, magnitude)


@triton.jit
def _value_of(rank: tl.tensor, UNUSED_BITS: tl.constexpr) -> tl.tensor:
    magnitude = (tl.abs(rank).to(tl.int32) << UNUSED_BITS).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -magnitude, magnitude)
