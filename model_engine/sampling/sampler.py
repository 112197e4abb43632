"""Picks a token from one row of logits.

A row is sampled alone, and its randomness is a function of the seed and the position. So the result does not depend
on the batch, or on which worker got this far.
"""

import struct

import numpy as np
from numpy.typing import NDArray

from serving_core.kv.block_hash import hash_fields
from serving_core.logits.processors import LogitsUpdate
from serving_core.sampling import SamplingParams, Token

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]

GREEDY_BELOW = 1e-5  # a temperature so small would overflow
_LAST_POINT = 1 - 1e-12  # rounding must not carry a point past the last token that has any weight


def uniform(seed: int, position: int, choice: int = 0) -> float:
    """In [0, 1)."""
    digest = hash_fields(sample=struct.pack("<3Q", seed, choice, position))
    return (int.from_bytes(digest[:8], "little") >> 11) / 2**53


def sample(logits: Floats, sampling: SamplingParams, position: int) -> Token | None:
    return sample_at(logits, sampling, uniform(sampling.seed, position, sampling.choice))


def sample_at(
    logits: Floats, sampling: SamplingParams, point: float, steered: Floats | None = None, given: int | None = None
) -> Token | None:
    """The token that covers `point`, with the kept tokens' probabilities laid end to end in the order of their ids.

    It is drawn from the `steered` logits, if there are any, but its logprobs are the model's own, untempered.
    None if the logits are not numbers.
    """
    chosen = choose(logits if steered is None else steered, sampling, point)
    if chosen < 0 or not np.isfinite(logits.max()):
        return None
    return with_logprobs(chosen if given is None else given, logits, sampling.logprobs)


def choose(logits: Floats, sampling: SamplingParams, point: float) -> int:
    """-1 if the logits are not numbers."""
    if not np.isfinite(logits[best := int(logits.argmax())]):
        return -1
    return best if sampling.temperature < GREEDY_BELOW else _draw(logits - logits[best], sampling, point)


def with_logprobs(token: int, logits: Floats, alternatives: int | None) -> Token:
    if alternatives is None:
        return Token(token)
    log_total = float(peak := logits.max()) + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))
    top = tuple((int(i), float(logits[i]) - log_total) for i in _largest(logits, alternatives))
    return Token(token, float(logits[token]) - log_total, top)


def apply_logits_update(logits: Floats, how: LogitsUpdate) -> Floats:
    steered, repeated, penalty = logits.copy(), logits[how.repeated], np.float32(how.repetition_penalty)
    steered[how.repeated] = np.where(repeated > 0, repeated / penalty, repeated * penalty)
    steered[how.shifted] += how.shifts
    if how.allowed is not None:
        steered[np.unpackbits(how.allowed, count=len(logits), bitorder="little") == 0] = -np.inf
    return steered


def _draw(shifted: Floats, sampling: SamplingParams, point: float) -> int:
    """Temperature, then min-p, top-k and top-p."""
    ids = np.sort(_largest(shifted, sampling.top_k)) if 0 < sampling.top_k < len(shifted) else None
    weights = np.exp((shifted if ids is None else shifted[ids]) / np.float32(sampling.temperature))
    if sampling.min_p:
        weights[weights < sampling.min_p] = 0  # the likeliest token's weight is 1
    if sampling.top_p < 1:
        nucleus = np.sort(_nucleus(weights, sampling.top_p))
        ids, weights = nucleus if ids is None else ids[nucleus], weights[nucleus]
    running = weights.cumsum(dtype=np.float64)
    index = int(running.searchsorted(min(point, _LAST_POINT) * running[-1], side="right"))
    return index if ids is None else int(ids[index])


def _nucleus(weights: Floats, share: float) -> Ids:
    """The fewest tokens that hold `share` of the weight."""
    total = weights.sum(dtype=np.float64)
    # Tokens under this bound cannot add up to the part that is cut, so they are all cut, and need no sorting.
    candidates = np.flatnonzero(weights >= np.float32(0.99 * (1 - share) * total / len(weights)))
    ranked = _ranked(weights, candidates)
    return ranked[: weights[ranked].cumsum(dtype=np.float64).searchsorted(share * total) + 1]


def _largest(values: Floats, count: int) -> Ids:
    if count == 0:
        return np.empty(0, np.intp)
    count = min(count, len(values))
    return _ranked(values, np.flatnonzero(values >= np.partition(values, -count)[-count]))[:count]


def _ranked(values: Floats, ids: Ids) -> Ids:
    """Largest first. Of equals the lowest id comes first, as with argmax."""
    return ids[np.argsort(-values[ids], kind="stable")]
