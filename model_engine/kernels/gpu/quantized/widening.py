"""Turns a tile of packed weights into 16-bit floats in registers. packing.py has the layout.

No integer is converted to a float, which a GPU does slowly. A code's bits are moved into a float's, two at a time. The
reshapes, joins and permutes move no data: the compiler folds them into the read from shared memory. It does so only if
a tile is made of nothing but loads and constants. An `arange` or a scalar would send each tile through shared memory.
"""

import math

import triton
import triton.language as tl

from model_engine.kernels.gpu.launch import INTERPRETED
from model_engine.kernels.gpu.quantized import packing
from model_engine.quantization.weight import SYMMETRIC_ZERO

PANEL_ROWS = tl.constexpr(packing.PANEL_ROWS)
_FRAGMENT_WORDS = tl.constexpr(packing.FRAGMENT_WORDS)
_SYMMETRIC_ZERO = tl.constexpr(SYMMETRIC_ZERO)
_SIGNS = tl.constexpr(0x80008000)
_INTERPRETED = tl.constexpr(INTERPRETED)
# lop3 takes the truth table of its function, which is that function of 0xF0, 0xCC and 0xAA.
_MASK_OR_AND_SPLIT = tl.constexpr(
    f"{{ .reg .b32 both; lop3.b32 both, $2, $3, $4, {0xF0 & 0xCC | 0xAA}; mov.b32 {{$0, $1}}, both; }}"
)


@triton.constexpr_function
def _gcd(first: int, second: int) -> int:
    return math.gcd(first, second)


@triton.jit
def widened_tile(
    weights: tl.tuple,
    panels: tl.tensor,
    panel_mask: tl.tensor,
    step: tl.tensor,
    DTYPE: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """[16 * panels, STEP] weights from column `step * STEP` on, but for their row scales. Padding is finite."""
    HALF: tl.constexpr = tl.bfloat16 if DTYPE.is_bf16() else tl.float16
    # Twice the bits of the least float whose last place is worth 1. A small integer is added to it by an OR.
    UNITS: tl.constexpr = 0x43004300 if HALF.is_bf16() else 0x64006400
    if weights.group_scales is not None:
        scales = _load_groups(
            weights.group_scales, weights.depth, panels, panel_mask, step, DTYPE, CODE == "fp4", GROUP, STEP
        )
    if weights.zeros is not None:  # they are stored with the unit added
        zeros = _load_groups(weights.zeros, weights.depth, panels, panel_mask, step, HALF, False, GROUP, STEP)
    # The codes come last, as the compiler lays a tile out to suit the last of its loads.
    pairs = _load_pairs(weights, panels, panel_mask, step, 4 if CODE == "int4" or CODE == "fp4" else 8, STEP)

    if CODE == "int4":
        if weights.zeros is None:
            zeros = tl.full((pairs.shape[0], STEP), 2**HALF.fp_mantissa_width + _SYMMETRIC_ZERO, HALF)
        values = _floats(pairs, 0x000F000F, UNITS, HALF) - zeros
    elif CODE == "int8":  # in two's complement, the top bit is worth -128
        values = _floats(pairs, 0x007F007F, UNITS, HALF) - _floats(pairs, 0x00800080, UNITS, HALF)
    elif CODE == "fp8":
        values = _floats(pairs << 8, _SIGNS, (pairs & 0x007F007F) << (HALF.fp_mantissa_width - 3), HALF)
    else:
        values = _floats(pairs << 12, _SIGNS, (pairs & 0x00070007) << (HALF.fp_mantissa_width - 1), HALF)
    values = values.to(DTYPE)

    # A small float's exponent still has its own bias. Group scales make up for that, where there are any.
    if weights.group_scales is not None:
        values *= scales
    elif CODE == "fp8" or CODE == "fp4":
        values *= tl.full(values.shape, 2.0 ** (HALF.exponent_bias - (7 if CODE == "fp8" else 1)), DTYPE)
    return values


@triton.jit
def _load_pairs(
    weights: tl.tuple,
    panels: tl.tensor,
    panel_mask: tl.tensor,
    step: tl.tensor,
    BITS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """uint32 [rows, STEP / 2], with the codes of two neighbouring columns at bits 0 and 16."""
    PANELS: tl.constexpr = panels.shape[0]
    PAIRS: tl.constexpr = 16 // BITS  # in a word
    FRAGMENTS: tl.constexpr = STEP // (16 * PAIRS)
    panel_words = tl.cdiv(weights.depth, 16 * PAIRS) * _FRAGMENT_WORDS
    offsets = tl.arange(0, FRAGMENTS * _FRAGMENT_WORDS)[None, :]
    first_word = step * (FRAGMENTS * _FRAGMENT_WORDS)
    pointers = weights.codes + panels.to(tl.int64)[:, None] * panel_words + offsets
    words = tl.load(pointers + first_word, panel_mask[:, None] & (offsets < panel_words - first_word), 0)

    # [panel, fragment, r, q, column // 8, row // 8] to [panel, row // 8, r, fragment, column // 8, q]
    words = words.to(tl.uint32, bitcast=True).reshape(PANELS, FRAGMENTS, 8, 4, 2, 2).permute(0, 5, 2, 1, 4, 3)
    words = words.reshape(PANELS * PANEL_ROWS, FRAGMENTS, 8)
    return _shifted(words, BITS, PAIRS).permute(0, 1, 3, 2).reshape(PANELS * PANEL_ROWS, STEP // 2)


@triton.jit
def _load_groups(
    words: tl.tensor,
    depth: tl.tensor,
    panels: tl.tensor,
    panel_mask: tl.tensor,
    step: tl.tensor,
    DTYPE: tl.constexpr,
    EXPONENTS: tl.constexpr,  # each number is a power of two, stored as a byte
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """[rows, STEP]: each weight's scale or zero, which is loaded once for a run of columns."""
    PANELS: tl.constexpr = panels.shape[0]
    BITS: tl.constexpr = 8 if EXPONENTS else DTYPE.primitive_bitwidth
    GROUPS: tl.constexpr = 2 if EXPONENTS else 1  # in a record, which has a number for each of them and of 16 rows
    RECORD_WORDS: tl.constexpr = GROUPS * PANEL_ROWS * BITS // 32
    RUN: tl.constexpr = _gcd(GROUP, STEP)
    LOADS: tl.constexpr = STEP // (RUN * GROUPS)
    panel_records = tl.cdiv(depth, GROUP * GROUPS)
    records = ((step * LOADS + tl.arange(0, LOADS)) // (GROUP // RUN))[None, :, None]
    pointers = (
        words + (panels * panel_records * RECORD_WORDS)[:, None, None] + tl.arange(0, RECORD_WORDS)[None, None, :]
    )
    loaded = tl.load(pointers + records * RECORD_WORDS, panel_mask[:, None, None] & (records < panel_records), 0)

    bits = _shifted(loaded.to(tl.uint32, bitcast=True), BITS, 32 // BITS)
    if EXPONENTS:
        bits = (bits & 0xFF) << DTYPE.fp_mantissa_width
    numbers = bits.to(tl.uint32 if DTYPE.is_fp32() else tl.uint16).to(DTYPE, bitcast=True)
    # [panel, record, r, group, row // 8] to [panel, row // 8, r, record, group]
    numbers = numbers.reshape(PANELS, LOADS, 8, GROUPS, 2).permute(0, 4, 2, 1, 3)
    numbers = numbers.reshape(PANELS * PANEL_ROWS, STEP // RUN, 1)
    return numbers.broadcast_to(PANELS * PANEL_ROWS, STEP // RUN, RUN).reshape(PANELS * PANEL_ROWS, STEP)


@triton.jit
def _shifted(words: tl.tensor, BITS: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """Adds a fourth dimension, along which each word is shifted right by 0, BITS, 2 * BITS and so on."""
    if COUNT == 1:
        fields = words
    elif COUNT == 2:
        fields = tl.join(words, words >> BITS)
    else:
        fields = tl.join(tl.join(words, words >> 2 * BITS), tl.join(words >> BITS, words >> 3 * BITS))
    return fields.reshape(words.shape[0], words.shape[1], words.shape[2], COUNT)


@triton.jit
def _floats(words: tl.tensor, MASK: tl.constexpr, others: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """The two 16-bit floats in each of `words & MASK | others`, side by side.

    As PTX it is one instruction. The compiler would make four of it, as it takes the halves apart and joins them again.
    """
    mask = tl.full(words.shape, MASK, tl.uint32)
    others += tl.zeros(words.shape, tl.uint32)
    if _INTERPRETED:
        both = words & mask | others
        low, high = both.to(tl.uint16), (both >> 16).to(tl.uint16)
    else:
        low, high = tl.inline_asm_elementwise(
            _MASK_OR_AND_SPLIT, "=h,=h,r,r,r", [words, mask, others], (tl.uint16, tl.uint16), is_pure=True, pack=1
        )
    return tl.join(low, high).reshape(words.shape[0], 2 * words.shape[1]).to(HALF, bitcast=True)
