"""Samples on the device, by the rules of sampling/sampler.py. One program takes a row, so a graph serves any mix.

Nothing is sorted. Top-k and top-p each come down to a *cut*: a logit, and how many of the tokens that have just that
logit are kept, lowest ids first. The logit is found by bisection over its bits.

There is one compiled kernel, and a row's way through it depends only on its own request. So its bits do too.
"""

import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.gpu.launch import launch
from model_engine.runners.gpu.batch import SAMPLES, GpuBatch
from model_engine.sampling import gpu_logits, gpu_records
from model_engine.sampling.gpu_logits import LogitsState

_TILE = 8192

_SAMPLES, _SAMPLE_WIDTH = tl.constexpr(SAMPLES), tl.constexpr(gpu_records.SAMPLE_WIDTH)
_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P, _POINT, _GIVEN, _ALTERNATIVES = (
    tl.constexpr(gpu_records.SampleRecord._fields.index(name))
    for name in ("temperature", "top_k", "top_p", "min_p", "uniform", "prompt_token", "top_logprobs")
)
_STATE_ROW, _UNCOUNTED, _BANS_STOP_TOKENS, _MASKED = (
    tl.constexpr(gpu_records.SampleRecord._fields.index(name))
    for name in ("state_row", "uncounted", "bans_stop_tokens", "masked")
)
_REPETITION, _PRESENCE, _FREQUENCY = (
    tl.constexpr(gpu_records.SampleRecord._fields.index(f"{name}_penalty"))
    for name in ("repetition", "presence", "frequency")
)
_IS_STOP, _IN_PROMPT = tl.constexpr(gpu_logits.IS_STOP), tl.constexpr(gpu_logits.IN_PROMPT)
_IN_OUTPUT = tl.constexpr(gpu_logits.IN_OUTPUT)
_TOKEN, _LOGPROB, _TOP_IDS = map(tl.constexpr, (gpu_records.TOKEN, gpu_records.LOGPROB, gpu_records.TOP_IDS))
_TOP_LOGPROBS, _RESULT_WIDTH = map(tl.constexpr, (gpu_records.TOP_LOGPROBS, gpu_records.RESULT_WIDTH))


def sample(logits: Tensor, batch: GpuBatch, state: LogitsState, picks: Tensor, *, masked: bool) -> None:
    assert logits.shape[1] == state.token_counts.shape[1]
    tile = min(_TILE, triton.next_power_of_2(logits.shape[1]))
    launch(
        _sample,
        (len(logits),),
        *(logits, batch.sample_records, batch.counts, batch.sample_rows, batch.token_ids),
        *(state.token_counts, state.biases, state.masks, state.processed, picks, int(masked)),
        VOCAB=logits.shape[1],
        TILE=tile,
        num_warps=max(1, tile // 512),
    )


@triton.jit(do_not_specialize=["masked"])
def _sample(
    logits: tl.tensor,
    draws: tl.tensor,
    counts: tl.tensor,
    sample_rows: tl.tensor,
    token_ids: tl.tensor,
    token_counts: tl.tensor,
    biases: tl.tensor,
    masks: tl.tensor,
    adjusted: tl.tensor,
    picks: tl.tensor,
    masked: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    draws += row * _SAMPLE_WIDTH
    if (row >= tl.load(counts + _SAMPLES)) | (tl.load(draws + _MASKED) != masked):
        return
    logits += row * VOCAB
    picks += row * _RESULT_WIDTH
    peak, best = _next_best(logits, float("inf"), -1, VOCAB, TILE)
    log_total = tl.log(_mass(logits, float("-inf"), peak, 1.0, 0.0, VOCAB, TILE))  # NaN unless the logits are numbers
    log_total = tl.where(tl.abs(peak) < float("inf"), log_total, float("nan"))

    state_row = tl.load(draws + _STATE_ROW).to(tl.int64)
    if state_row < 0:
        token = _choose(logits, draws, peak, best, log_total, VOCAB, TILE)
    else:
        own = adjusted + row * VOCAB
        _adjust(
            logits, draws, token_ids + tl.load(sample_rows + row), token_counts + state_row * VOCAB,
            biases + state_row * VOCAB, masks + row * ((VOCAB + 7) // 8), own, VOCAB, TILE,
        )  # fmt: skip
        tl.debug_barrier()  # a thread may read what another has stored
        own_peak, own_best = _next_best(own, float("inf"), -1, VOCAB, TILE)
        log_total = tl.where(tl.abs(own_peak) < float("inf"), log_total, float("nan"))
        token = _choose(own, draws, own_peak, own_best, log_total, VOCAB, TILE)
    tl.store(picks + _TOKEN, token.to(tl.float32))
    tl.store(picks + _LOGPROB, tl.load(logits + token).to(tl.float32) - peak - log_total)

    value = peak
    for rank in range(tl.load(draws + _ALTERNATIVES).to(tl.int32)):
        if rank > 0:
            value, best = _next_best(logits, value, best, VOCAB, TILE)
        tl.store(picks + _TOP_IDS + rank, best.to(tl.float32))
        tl.store(picks + _TOP_LOGPROBS + rank, tl.where(best < VOCAB, value - peak - log_total, float("nan")))


@triton.jit
def _adjust(
    logits: tl.tensor,
    draws: tl.tensor,
    last_input: tl.tensor,  # the address of the token at the draw's row
    token_counts: tl.tensor,
    biases: tl.tensor,
    mask: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    repetition, presence = tl.load(draws + _REPETITION), tl.load(draws + _PRESENCE)
    frequency, uncounted = tl.load(draws + _FREQUENCY), tl.load(draws + _UNCOUNTED).to(tl.int32)
    barred_tally = tl.load(draws + _BANS_STOP_TOKENS).to(tl.int32) * _IS_STOP
    is_masked = tl.load(draws + _MASKED).to(tl.int32) != 0
    for start in range(0, VOCAB, TILE):
        ids, values = _tile(logits, start, VOCAB, TILE)
        tally = tl.load(token_counts + ids, ids < VOCAB, 0)
        for back in range(uncounted):
            tally += tl.where(ids == tl.load(last_input - back), _IN_OUTPUT, 0)
        count = (tally // _IN_OUTPUT).to(tl.float32)
        values = tl.where(tally >= _IN_PROMPT, tl.where(values > 0, values / repetition, values * repetition), values)
        values += tl.load(biases + ids, ids < VOCAB, 0.0) - tl.where(count > 0, presence, 0.0) - count * frequency
        allowed = (tl.load(mask + ids // 8, is_masked & (ids < VOCAB), 0xFF).to(tl.int32) >> (ids % 8)) & 1
        barred = (allowed == 0) | ((tally & barred_tally) != 0)
        tl.store(out + ids, tl.where(barred, float("-inf"), values), ids < VOCAB)


@triton.jit
def _choose(
    logits: tl.tensor,
    draws: tl.tensor,
    peak: tl.tensor,
    best: tl.tensor,
    log_total: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    temperature, given = tl.load(draws + _TEMPERATURE), tl.load(draws + _GIVEN).to(tl.int32)
    token = tl.where(given < 0, tl.minimum(best, VOCAB - 1), given)
    if (given < 0) & (temperature > 0) & (log_total == log_total):
        token = _draw(logits, draws, peak, 1 / temperature, VOCAB, TILE)
    return token


@triton.jit
def _draw(
    logits: tl.tensor,
    draws: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    top_k, top_p, min_p = tl.load(draws + _TOP_K), tl.load(draws + _TOP_P), tl.load(draws + _MIN_P)
    floor, ties = tl.full([], float("-inf"), tl.float32), tl.full([], 0.0, tl.float32)
    if (top_k > 0) & (top_k < VOCAB):
        floor, above = _cut(logits, top_k, floor, peak, None, min_p, VOCAB, TILE)
        ties = top_k - above
    total = _mass(logits, floor, peak, sharpness, min_p, VOCAB, TILE) + ties * _weight(floor, peak, sharpness, min_p)
    if top_p < 1:
        goal = tl.maximum(top_p * total, 0.5)  # the likeliest token, whose weight is 1, is always kept
        new_floor, above = _cut(logits, goal, floor, peak, sharpness, min_p, VOCAB, TILE)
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
    TILE: tl.constexpr,
) -> tl.tensor:
    """The least logit from `floor` up with under `goal` of mass above it, and that mass."""
    low, high, above = _rank_of(floor), _rank_of(peak), tl.full([], 0.0, tl.float32)
    while low < high:
        middle = (low + high) >> 1
        mass, before, after = _probe(logits, _value_of(middle), peak, sharpness, min_p, VOCAB, TILE)
        if mass < goal:  # each bound moves on to the nearest logit, as those of 16 bits lie far apart in float32
            high = tl.maximum(tl.minimum(_rank_of(before), middle), low)
            above = mass
        else:
            low = tl.minimum(tl.maximum(_rank_of(after), middle + 1), high)
    return _value_of(high), above


@triton.jit
def _probe(
    logits: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    min_p: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The weight of the tokens above `floor`, or without a sharpness their number; and the logits on either side."""
    sums = tl.zeros([TILE], tl.float32)
    before, after = tl.full([TILE], float("-inf"), tl.float32), tl.full([TILE], float("inf"), tl.float32)
    for start in range(0, VOCAB, TILE):
        _, values = _tile(logits, start, VOCAB, TILE)
        below = values <= floor
        if sharpness is None:
            sums += tl.where(below, 0.0, 1.0)
        else:
            sums += tl.where(below, 0.0, _weight(values, peak, sharpness, min_p))
        before = tl.where(below, tl.maximum(before, values), before)
        after = tl.where(below, after, tl.minimum(after, values))
    return tl.sum(sums), tl.max(before), tl.min(after)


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
    """The weight of the tokens above `floor`. The compiler drops the rest of the probe."""
    return _probe(logits, floor, peak, sharpness, min_p, VOCAB, TILE)[0]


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
def _rank_of(value: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats, with neighbours one apart."""
    bits = value.to(tl.int32, bitcast=True)
    magnitude = (bits & 0x7FFFFFFF).to(tl.int64)
    return tl.where(bits < 0, -magnitude, magnitude)


@triton.jit
def _value_of(rank: tl.tensor) -> tl.tensor:
    magnitude = tl.abs(rank).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -magnitude, magnitude)
