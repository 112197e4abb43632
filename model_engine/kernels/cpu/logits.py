"""Applies penalties, biases, `min_tokens` and a grammar's mask to a row of logits.

The state that it reads is described in model_engine/sampling/logits_state.py.
"""

from typing import Any

import numpy as np

from model_engine.kernels.cpu.op import Op
from model_engine.kernels.cpu.vectors import bytes_at, floats_at, ints_at, kernel

# These repeat `SampleRecord`'s columns and the state's flags, because compiled code is cached by this
# folder's contents alone. A test compares them.
TEMPERATURE, TOP_K, TOP_P, MIN_P, UNIFORM = range(5)
STATE_ROW, REPETITION_PENALTY, PRESENCE_PENALTY, FREQUENCY_PENALTY, UNCOUNTED = range(7, 12)
KEEPS_INPUT, BANS_STOP_TOKENS, MASKED = range(12, 15)
SAMPLE_WIDTH = 16
IS_STOP = 1
HAS_BIAS = 2
IN_PROMPT = 4
IN_OUTPUT = 8

_RUN_TOKENS = 32  # most runs of this many have no entry in the state, which vectors find out quickly


@kernel
def _processed(logit: np.float32, entry: int, bias_address: int, record: Any) -> np.float32:
    """One token's logit, where `entry` is its `token_counts`."""
    if entry & IS_STOP and record[BANS_STOP_TOKENS]:
        return np.float32(-np.inf)
    if entry >= IN_PROMPT:
        penalty = np.float32(record[REPETITION_PENALTY])
        logit = logit / penalty if logit > 0 else logit * penalty
    shift = np.float64(floats_at(bias_address)[0]) if entry & HAS_BIAS else 0.0
    count = entry // IN_OUTPUT
    if count:
        shift = shift - record[PRESENCE_PENALTY] - count * record[FREQUENCY_PENALTY]
    return logit + np.float32(shift)


@kernel
def _apply_mask(mask: int, vocab: int, out: int) -> None:
    for first in range(0, vocab, 8):
        allowed = bytes_at(mask)[first // 8]
        if allowed != 0xFF:
            for token in range(first, min(vocab, first + 8)):
                if not allowed >> (token - first) & 1:
                    floats_at(out)[token] = -np.inf


@kernel
def process(op: Op, sample: int, record: Any, out: int) -> None:
    """Write the processed logits of one sample to `out`."""
    vocab = op.depth
    logits = floats_at(op.x + 4 * sample * vocab)
    state_offset = 4 * int(record[STATE_ROW]) * vocab
    entries = ints_at(op.token_counts + state_offset)
    biases = op.bias + state_offset
    for first in range(0, vocab, _RUN_TOKENS):
        end = min(vocab, first + _RUN_TOKENS)
        any_entry = 0
        for token in range(first, end):
            floats_at(out)[token] = logits[token]
            any_entry |= entries[token]
        if any_entry:
            for token in range(first, end):
                if entries[token]:
                    floats_at(out)[token] = _processed(logits[token], entries[token], biases + 4 * token, record)

    # The last few tokens of the step's input, a decode's own or drafts, are not counted in the state.
    end = ints_at(op.sample_rows)[sample] + 1
    start = end - int(record[UNCOUNTED])
    token_ids = ints_at(op.token_ids)
    for row in range(start, end):
        token = token_ids[row]
        entry = np.int64(entries[token])
        for other in range(start, end):
            if token_ids[other] == token:
                entry += IN_OUTPUT
        floats_at(out)[token] = _processed(logits[token], entry, biases + 4 * token, record)
    if record[KEEPS_INPUT]:
        entries[token_ids[end - 1]] += IN_OUTPUT

    if record[MASKED]:
        _apply_mask(op.masks + sample * ((vocab + 7) // 8), vocab, out)
