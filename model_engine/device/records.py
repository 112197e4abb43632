"""What the host tells the device about each sample, and what it gets back. Both are rows of float32.

float32 holds every id below 2**24 exactly, and one type means one copy each way.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from model_engine.draws import Draw
from model_engine.sampler import GREEDY_BELOW
from serving_core.request import MAX_LOGPROBS, Sampling, Token

# A temperature of 0 is greedy. GIVEN is the token to score, or -1 where one is to be sampled.
TEMPERATURE, TOP_K, TOP_P, MIN_P, POINT, GIVEN, ALTERNATIVES, DRAW_WIDTH = range(8)

TOKEN, LOGPROB, TOP_IDS = range(3)  # the logprob is NaN where the logits are not numbers; the token is always an id
TOP_LOGPROBS = TOP_IDS + MAX_LOGPROBS
PICK_WIDTH = TOP_LOGPROBS + MAX_LOGPROBS


def draw_row(draw: Draw) -> Sequence[float]:
    how, given = draw.sampling, -1 if draw.given is None else draw.given
    temperature = how.temperature if how.temperature >= GREEDY_BELOW else 0
    return temperature, min(how.top_k, 1 << 24), how.top_p, how.min_p, draw.point, given, how.logprobs or 0


def pick_row(token: Token | None) -> Sequence[float]:
    row = [0.0] + [math.nan] * (PICK_WIDTH - 1)
    if token and token.logprob is not None:
        row[TOKEN], row[LOGPROB] = token.id, token.logprob
        for rank, (alternative, logprob) in enumerate(token.top):
            row[TOP_IDS + rank], row[TOP_LOGPROBS + rank] = alternative, logprob
    return row


def read_picks(picks: NDArray[np.float32], samplings: Sequence[Sampling]) -> list[Token | None]:
    tokens: list[Token | None] = []
    for index, ((token, logprob), sampling) in enumerate(zip(picks[:, :TOP_IDS].tolist(), samplings, strict=True)):
        if math.isnan(logprob):
            tokens.append(None)
        elif sampling.logprobs is None:
            tokens.append(Token(int(token)))
        else:
            ids, logprobs = picks[index, TOP_IDS:].reshape(2, -1)[:, : sampling.logprobs].tolist()
            top = tuple((int(i), value) for i, value in zip(ids, logprobs, strict=True) if not math.isnan(value))
            tokens.append(Token(int(token), logprob, top))
    return tokens
