"""Lists a step's samples as arrays, for the sampling kernels of either device.

A decoding request's settings are written once, into its row of a table. A step gathers its rows, and
fills in the few columns that change with each token.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from model_engine.sampling.logits_state import LogitsState
from model_engine.sampling.records import (
    BANS_STOP_TOKENS,
    MASKED,
    SAMPLE_WIDTH,
    STATE_ROW,
    TEMPERATURE,
    UNCOUNTED,
    UNIFORM,
    WANTS_LOGPROBS,
    sample_record,
)
from model_engine.sampling.request_rows import RequestRows
from model_engine.sampling.rows import SampleRow, sample_rows_of
from model_engine.sampling.sampler import seeded_uniforms
from serving_core.request import Request
from serving_core.scheduling.step import Decodes, Step

Rows = NDArray[np.intp]


@dataclass(frozen=True)
class Samples:
    """Some samples of one step. Each array has an entry for each."""

    batch_rows: Rows
    records: NDArray[np.float64]  # rows of `SampleRecord`
    is_regular: NDArray[np.bool_]  # as in `SampleRow`
    with_grammar: Mapping[int, SampleRow]  # by index

    @classmethod
    def of(cls, rows: Sequence[SampleRow], state_rows: Mapping[Request, int]) -> "Samples":
        """`state_rows` has the row in the `LogitsState` of each request that has a logits processor."""
        records = [sample_record(row, state_rows) for row in rows]
        return cls(
            np.array([row.row for row in rows], np.intp),
            np.array(records, np.float64).reshape(len(rows), SAMPLE_WIDTH),
            np.array([row.is_regular for row in rows], np.bool_),
            {index: row for index, row in enumerate(rows) if row.has_grammar},
        )

    def __len__(self) -> int:
        return len(self.batch_rows)

    @property
    def with_logprobs(self) -> list[int]:
        """The indices of the samples whose logprobs are wanted."""
        indices: list[int] = np.flatnonzero(self.records[:, WANTS_LOGPROBS]).tolist()
        return indices

    def followed_by(self, other: "Samples") -> "Samples":
        return Samples(
            np.concatenate([self.batch_rows, other.batch_rows]),
            np.concatenate([self.records, other.records]),
            np.concatenate([self.is_regular, other.is_regular]),
            {**self.with_grammar, **{len(self) + index: row for index, row in other.with_grammar.items()}},
        )

    def take(self, indices: Rows) -> "Samples":
        grammars = self.with_grammar
        with_grammar = {new: grammars[old] for new, old in enumerate(indices.tolist()) if old in grammars}
        return Samples(self.batch_rows[indices], self.records[indices], self.is_regular[indices], with_grammar)

    def in_groups(self, size: int) -> list["Samples"]:
        """These samples in order, in groups of at most `size`."""
        if 0 < len(self) <= size:
            return [self]
        indices = np.arange(len(self))
        return [self.take(indices[start : start + size]) for start in range(0, len(self), size)]


class SamplePlanner:
    """Keeps a row for each request that a runner samples for, on the host and in the `LogitsState`."""

    def __init__(self, max_num_seqs: int, state: LogitsState) -> None:
        self._state = state
        self._request_rows = RequestRows(max_num_seqs)
        self._records = np.zeros((max_num_seqs, SAMPLE_WIDTH))
        self._seeds = np.zeros((max_num_seqs, 2), np.uint64)  # the seed and the choice
        self._min_lens = np.zeros(max_num_seqs, np.intp)  # stop tokens are banned while a request is shorter
        self._num_counted = np.zeros(max_num_seqs, np.intp)  # the leading tokens that the state has taken in

    def plan(self, step: Step) -> Samples:
        """The step's samples, in the order of `StepOutput`. It queues the writes that they need in the state."""
        decodes = step.decodes
        with_state = [chunk.request for chunk in step.chunks if chunk.sampling and chunk.request.logits_processor]
        rows, newcomers = self._request_rows.assign([*decodes.requests, *with_state])
        for request, row in newcomers:
            self._write_row(request, row)

        samples = self._plan_decodes(decodes, rows[: len(decodes)])
        if not step.chunks:
            return samples
        state_rows = dict(zip(with_state, rows[len(decodes) :].tolist(), strict=True))
        for request, row in state_rows.items():
            self._count_all(request, row)
        return samples.followed_by(Samples.of(sample_rows_of(step.chunks, len(decodes)), state_rows))

    def _write_row(self, request: Request, row: int) -> None:
        sampling = request.sampling
        sample = SampleRow(0, sampling, request=request if request.logits_processor else None)
        self._records[row] = sample_record(sample, {request: row})
        self._seeds[row] = (sampling.seed, sampling.choice)
        # A grammar's mask enforces `min_tokens` itself.
        self._min_lens[row] = 0 if sample.has_grammar else request.answer_start + sampling.min_tokens
        self._num_counted[row] = request.answer_start
        if request.logits_processor:
            self._state.reset_row(row, request)

    def _plan_decodes(self, decodes: Decodes, rows: Rows) -> Samples:
        lengths = np.array(decodes.positions, np.intp) + 1  # each request's, with the token that it computes
        records = self._records[rows]
        random = np.flatnonzero(records[:, TEMPERATURE])
        if len(random):
            records[random, UNIFORM] = seeded_uniforms(self._seeds[rows[random]], lengths[random])

        with_grammar = {}
        has_state = records[:, STATE_ROW] >= 0
        if has_state.any():
            is_in_flight = np.array([index is not None for index in decodes.in_flight_samples])
            records[:, UNCOUNTED] = is_in_flight
            records[:, BANS_STOP_TOKENS] = lengths < self._min_lens[rows]
            num_uncounted = has_state * (lengths - is_in_flight - self._num_counted[rows])
            self._count_new_tokens(decodes, rows, num_uncounted)
            with_grammar = _grammar_rows(decodes, np.flatnonzero(records[:, MASKED]).tolist())
        return Samples(np.arange(len(rows)), records, np.ones(len(rows), np.bool_), with_grammar)

    def _count_new_tokens(self, decodes: Decodes, rows: Rows, num_uncounted: Rows) -> None:
        """As a rule, a request has one new token since its last step."""
        usual = np.flatnonzero(num_uncounted == 1)
        if len(usual):
            self._state.count(rows[usual], np.array(decodes.token_ids, np.intp)[usual])
            self._num_counted[rows[usual]] += 1
        for index in np.flatnonzero(num_uncounted > 1).tolist():
            self._count_all(decodes.requests[index], int(rows[index]))

    def _count_all(self, request: Request, row: int) -> None:
        new_tokens = request.tokens[self._num_counted[row] :]
        if new_tokens:
            self._state.count(np.full(len(new_tokens), row), np.array(new_tokens, np.intp))
            self._num_counted[row] = len(request.tokens)


def _grammar_rows(decodes: Decodes, indices: Sequence[int]) -> dict[int, SampleRow]:
    rows = {}
    for index in indices:
        request = decodes.requests[index]
        in_flight_sample = decodes.in_flight_samples[index]
        rows[index] = SampleRow(index, request.sampling, request=request, in_flight_sample=in_flight_sample)
    return rows
