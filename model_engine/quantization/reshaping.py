"""Cuts a quantized matrix down to a rank's part, and fuses several. No value changes: codes are only moved.

Where a cut goes through a group, the groups become smaller and their scales are repeated. With groups of 128
and a cut at column 288, the result has groups of gcd(128, 288) = 32.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from model_engine.quantization.weight import (
    GROUP_MULTIPLE,
    SYMMETRIC_ZERO,
    Code,
    QuantizedWeight,
    pack_nibbles,
    unpack_nibbles,
)

CODES_AT_ONCE = 1 << 20  # so that a large matrix is never in memory with a byte for each nibble


def cut_rows(weight: QuantizedWeight, rows: range) -> QuantizedWeight:
    scale_rows = math.gcd(weight.scale_rows, rows.start)
    return _with_rows(weight, rows, scale_rows)


def cut_columns(weight: QuantizedWeight, columns: range) -> QuantizedWeight:
    """Unless the code is INT4, a matrix with several groups in a row must be cut at a multiple of 16."""
    in_one_group = columns.start // weight.group_size == columns[-1] // weight.group_size
    group_size = len(columns) if in_one_group else math.gcd(weight.group_size, columns.start)
    per_byte = weight.code.per_byte
    in_whole_bytes = columns.start % per_byte == 0 and columns.stop % per_byte == 0
    if not in_whole_bytes or (group_size % GROUP_MULTIPLE and not in_one_group):
        groups = _indices(range(weight.columns), weight) // weight.group_size
        return sort_by_group(weight, columns, groups)
    groups = _indices(columns[::group_size], weight) // weight.group_size
    return replace(
        weight,
        codes=weight.codes[:, columns.start // per_byte : columns.stop // per_byte].contiguous(),
        scales=weight.scales[:, groups].contiguous(),
        zeros=None if weight.zeros is None else weight.zeros[:, groups].contiguous(),
        group_size=group_size,
    )


def sort_by_group(weight: QuantizedWeight, columns: range, groups: Tensor) -> QuantizedWeight:
    """These `columns` of an INT4 matrix whose column k really has the scale `groups[k]`, as with act-order.

    A rank has an uneven share of each group, so each share is padded to a multiple of 16. The total is the most
    that this can take. It is then the same for every layer and expert, whatever their orders.
    """
    assert weight.code is Code.INT4
    num_groups = weight.scales.shape[1]
    group_size = weight.group_size
    total = weight.columns
    if len(columns) < weight.columns:
        group_size = GROUP_MULTIPLE
        total = (len(columns) + (group_size - 1) * num_groups) // group_size * group_size

    own_groups, order = groups[columns.start : columns.stop].long().sort(stable=True)
    counts = own_groups.bincount(minlength=num_groups)
    padding = -counts % group_size
    padding_before = padding.cumsum(0) - padding
    places = _indices(range(len(columns)), weight) + padding_before[own_groups]  # of the sorted columns
    input_order = order.new_zeros(total).index_put_((places,), order)
    new_groups = order.new_zeros(-(-total // group_size)).index_put_((places // group_size,), own_groups)
    is_real = order.new_zeros(total, dtype=torch.bool).index_fill_(0, places, True)

    scales = weight.scales[:, new_groups].contiguous()
    zeros = None if weight.zeros is None else weight.zeros[:, new_groups].contiguous()
    codes = weight.codes.new_empty(weight.outputs, total // 2)
    rows_at_once = max(1, CODES_AT_ONCE // weight.columns)
    for start in range(0, weight.outputs, rows_at_once):
        rows = slice(start, start + rows_at_once)
        nibbles = unpack_nibbles(weight.codes[rows]).index_select(1, input_order + columns.start)
        if total > len(columns):
            worth_nothing = SYMMETRIC_ZERO if zeros is None else zeros[rows].repeat_interleave(group_size, dim=1)
            nibbles = nibbles.where(is_real, worth_nothing)
        codes[rows] = pack_nibbles(nibbles)
    return QuantizedWeight(Code.INT4, codes, scales, group_size, 1, zeros, input_order.int())


def fuse(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """One matrix's rows after another's. They must agree in all but their rows."""
    first = weights[0]
    if len(weights) == 1:
        return first
    scale_rows = math.gcd(*(weight.scale_rows for weight in weights), *(weight.outputs for weight in weights[:-1]))
    weights = [_with_rows(weight, range(weight.outputs), scale_rows) for weight in weights]
    zeros = [weight.zeros for weight in weights if weight.zeros is not None]
    return replace(
        first,
        codes=torch.cat([weight.codes for weight in weights]),
        scales=torch.cat([weight.scales for weight in weights]),
        zeros=torch.cat(zeros) if zeros else None,
        scale_rows=scale_rows,
    )


def pad_rows(weight: QuantizedWeight, outputs: int) -> QuantizedWeight:
    """Repeat the last row, up to this many."""
    if weight.outputs == outputs:
        return weight
    last = cut_rows(weight, range(weight.outputs - 1, weight.outputs))
    return fuse([weight, *[last] * (outputs - weight.outputs)])


def _with_rows(weight: QuantizedWeight, rows: range, scale_rows: int) -> QuantizedWeight:
    sources = _indices(rows[::scale_rows], weight) // weight.scale_rows
    return replace(
        weight,
        codes=weight.codes[rows.start : rows.stop],
        scales=weight.scales[sources],
        zeros=None if weight.zeros is None else weight.zeros[sources],
        scale_rows=scale_rows,
    )


def _indices(values: range, weight: QuantizedWeight) -> Tensor:
    return torch.arange(values.start, values.stop, values.step, device=weight.codes.device)
