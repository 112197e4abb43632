"""Picks a token from one row of logits.

A row is sampled alone, and its randomness is a function of the seed and the position. So the result does not depend
on the batch, or on which worker got this far.
"""

import struct

import numpy as np
from numpy.typing import NDArray

from serving_core.block_keys import hash_fields
from serving_core.request import Sampling, Token

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]

GREEDY_BELOW = 1e-5  # a temperature so small would overflow


def uniform(seed: int, position: int, choice: int = 0) -> float:
    """In [0, 1)."""
    digest = hash_fields(sample=struct.pack("<3Q", seed, choice, position))
    return (int.from_bytes(digest[:8], "little") >> 11) / 2**53


def sample(logits: Floats, sampling: Sampling, position: int) -> Token | None:
    """The token for `position`, or None if the logits are not numbers. Logprobs are the model's own, untempered."""
    greedy = sampling.temperature < GREEDY_BELOW
    return sample_at(logits, sampling, 0.0 if greedy else uniform(sampling.seed, position))


def sample_at(logits: Floats, sampling: Sampling, point: float) -> Token | None:
    """The token that covers `point`, with the kept tokens' probabilities laid end to end in the order of their ids."""
    chosen = int(logits.argmax())
    peak = logits[chosen]
    if not np.isfinite(peak):
        return None
    if sampling.temperature >= GREEDY_BELOW:
        chosen = _draw(logits - peak, sampling, point)
    if sampling.logprobs is None:
        return Token(chosen)
    log_total = float(peak) + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))
    top = tuple((int(i), float(logits[i]) - log_total) for i in _largest(logits, sampling.logprobs))
    return Token(chosen, float(logits[chosen]) - log_total, top)


def _draw(shifted: Floats, sampling: Sampling, point: float) -> int:
    """Temperature, then top-k, then top-p."""
    ids = np.sort(_largest(shifted, sampling.top_k)) if 0 < sampling.top_k < len(shifted) else None
    weights = np.exp((shifted if ids is None else shifted[ids]) / np.float32(sampling.temperature))
    if sampling.top_p < 1:
        nucleus = np.sort(_nucleus(weights, sampling.top_p))
        ids, weights = nucleus if ids is None else ids[nucleus], weights[nucleus]
    running = weights.cumsum(dtype=np.float64)
    index = min(int(running.searchsorted(point * running[-1], side="right")), len(running) - 1)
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
