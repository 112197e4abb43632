"""What the host tells the device about each sample, and what it gets back. Both are rows of float32.

float32 holds every id below 2**24 exactly, and one type means one copy each way.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from model_engine.sampling.rows import SampleRow
from model_engine.sampling.sampler import GREEDY_BELOW
from serving_core.request import Request
from serving_core.sampling import MAX_LOGPROBS, SamplingParams, Token


class SampleRecord(NamedTuple):
    """How the device is to make one draw."""

    temperature: float  # 0: greedy
    top_k: float
    top_p: float
    min_p: float
    uniform: float
    given: float  # the token to score, or -1 where one is to be sampled
    alternatives: float
    state_row: float = -1  # the request's row of the `LogitsState`. -1: its logits are not adjusted.
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    uncounted: float = 0  # the step's input tokens, up to the draw's own row, that the state does not have yet
    bars_stops: float = 0  # 1 while the answer is short of `min_tokens`
    masked: float = 0  # 1: it waits for a grammar's mask, which also sees to `min_tokens`


SAMPLE_WIDTH = len(SampleRecord._fields)

TOKEN, LOGPROB, TOP_IDS = range(3)  # the logprob is NaN where the logits are not numbers; the token is always an id
TOP_LOGPROBS = TOP_IDS + MAX_LOGPROBS
RESULT_WIDTH = TOP_LOGPROBS + MAX_LOGPROBS


def sample_record(draw: SampleRow, state_rows: Mapping[Request, int]) -> SampleRecord:
    how, request = draw.sampling, draw.steered
    temperature = how.temperature if how.temperature >= GREEDY_BELOW else 0
    given = -1 if draw.given is None else draw.given
    plain = temperature, min(how.top_k, 1 << 24), how.top_p, how.min_p, draw.uniform, given, how.logprobs or 0
    if request is None:
        return SampleRecord(*plain)
    uncounted = len(draw.drafts) + draw.follows
    answer_length = how.num_resumed_tokens + request.num_output_tokens + uncounted
    return SampleRecord(
        *plain,
        state_row=state_rows[request],
        repetition_penalty=how.repetition_penalty,
        presence_penalty=how.presence_penalty,
        frequency_penalty=how.frequency_penalty,
        uncounted=uncounted,
        bars_stops=answer_length < how.min_tokens and not draw.masked,
        masked=draw.masked,
    )


def result_record(token: Token | None) -> Sequence[float]:
    row = [0.0] + [math.nan] * (RESULT_WIDTH - 1)
    if token and token.logprob is not None:
        row[TOKEN], row[LOGPROB] = token.id, token.logprob
        for rank, (alternative, logprob) in enumerate(token.top):
            row[TOP_IDS + rank], row[TOP_LOGPROBS + rank] = alternative, logprob
    return row


def read_results(picks: NDArray[np.float32], samplings: Sequence[SamplingParams]) -> list[Token | None]:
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
