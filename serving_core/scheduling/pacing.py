"""How many prompt tokens a step can take beside its decodes, and still keep their gaps within the target."""

import math

from serving_core.cost_model.capacity import StepWork
from serving_core.cost_model.step_time import StepTime

_SHARE_OF_TARGET = 0.8  # the rest is for the error of the prediction, and for the token's way to the client
_GRAIN = 16  # tokens, as the kernels' tiles like. It is also the least, so that a prompt always advances.
_LEAST_SHARE = 0.25  # of the decodes' own time, which prompts get however near the target that is
_SHARE_PAST_TARGET = 1.0  # where the decodes alone miss it, so that short chunks would help nobody


def paced_tokens(step: StepTime, decodes: StepWork, start: int, tpot_s: float, most: int) -> int:
    """For a chunk that starts at position `start`. A later one gets fewer, as its attention has more keys."""
    decodes_s = step.of(decodes)
    share = _LEAST_SHARE if decodes_s < tpot_s else _SHARE_PAST_TARGET
    spare_s = max(_SHARE_OF_TARGET * tpot_s - decodes_s, share * decodes_s)
    # n tokens take n * token_s + n * n * pair_s / 2.
    token_s = step.token_s + step.pair_s * start
    if most * (token_s + step.pair_s * most / 2) <= spare_s:
        return most
    tokens = 2 * spare_s / (token_s + math.sqrt(token_s**2 + 2 * step.pair_s * spare_s))
    return min(most, max(_GRAIN, int(tokens) // _GRAIN * _GRAIN))
