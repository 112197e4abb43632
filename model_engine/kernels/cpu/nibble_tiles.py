"""The inner loops for four-bit weights, which multiply in integers.

Widening a code to float32 would take longer than reading it from memory. So the input is stored as int16s (see
inputs.py), a code less its zero is an int16 too, and one instruction multiplies two steps of depth. A *span* is a run
of the depth with one scale for the input and one for the weights. Its int32 sum is exact in any order, and the spans
join a float32 sum one after another. So a row's bits depend on neither the tile nor the instruction set.

A word holds a column's codes 0 to 3 in its lower half and 4 to 7 in its upper, so its pairs are (0, 4) to (3, 7).
"""

from collections.abc import Callable, Iterator, Sequence

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from model_engine.kernels.cpu import emit
from model_engine.kernels.cpu.emit import F32, FP4, I8, I16, I32, I64, INT4, Builder, Value, offset, primitive
from model_engine.kernels.cpu.host import HAS_VNNI, INTEGER_BYTES, IS_ARM, SHAPE
from model_engine.kernels.cpu.op import OpType, read_field
from model_engine.kernels.cpu.tiles import LANES, STRIP, TILE_COLUMNS, TILE_ROWS, Prefetch, prefetch_turn
from model_engine.kernels.cpu.vectors import Int

MAX_SPAN = 128
WORD_CODES = 8
FUSED_ROWS = 4  # up to so many rows leave enough registers to unpack the codes as they are used
UNPACKED = -1  # in place of INT4 or FP4: the tile reads the int16s that `unpack` has left
FP4_FACTOR = 2  # every e2m1 number times this is an integer

_PAIRS = WORD_CODES // 2  # in a word
_ROW_BYTES = 4 * TILE_COLUMNS  # one word, or one pair, of each column of a panel
_FIRST_COLUMNS = range(0, TILE_COLUMNS, LANES)  # of each register
_WORDS = emit.vector(I32, LANES)
_SHORTS = emit.vector(I16, 2 * LANES)
_FLOATS = emit.vector(F32, LANES)
_SCALE_BYTES = {emit.FLOAT32: 4, emit.FLOAT16: 2, emit.BFLOAT16: 2, emit.EXPONENT: 1}

# On x86 a column's two weights lie side by side. NEON multiplies half a register at a time, so there the first weights
# of all columns come before the second.
_IN_HALVES = IS_ARM or SHAPE.name == "neon"
_HALVES_ORDER = [*range(0, 2 * LANES, 2), *range(1, 2 * LANES, 2)]

_SYMMETRIC_ZERO = 8
_FP4_INTEGERS = [0, 1, 2, 3, 4, 6, 8, 12]
_FP4_BIAS = 12
_FP4_TABLE = [_FP4_BIAS + sign * magnitude for sign in (1, -1) for magnitude in _FP4_INTEGERS]
_FP4_ZERO = 0x0101 * _FP4_BIAS  # an int16's upper byte is looked up too, as code 0

# By the width of a register in bytes.
_MULTIPLY_PAIRS = {32: "llvm.x86.avx2.pmadd.wd", 64: "llvm.x86.avx512.pmaddw.d.512"}
_LOOK_UP = {16: "llvm.x86.ssse3.pshuf.b.128", 32: "llvm.x86.avx2.pshuf.b", 64: "llvm.x86.avx512.pshuf.b.512"}


def _by_register(builder: Builder, instruction: Callable[..., Value], *vectors: Value) -> Value:
    """Apply an instruction of the host's to vectors that may be wider than its registers."""
    count = vectors[0].type.count
    if count * vectors[0].type.element.width == 8 * INTEGER_BYTES:
        return instruction(*vectors)
    low, high = (
        _by_register(builder, instruction, *(emit.lanes_of(builder, vector, half) for vector in vectors))
        for half in (range(count // 2), range(count // 2, count))
    )
    joined = 2 * low.type.count
    return builder.shuffle_vector(low, high, ir.Constant(emit.vector(I32, joined), list(range(joined))))


def _in_product_order(builder: Builder, shorts: Value) -> Value:
    return emit.lanes_of(builder, shorts, _HALVES_ORDER) if _IN_HALVES else shorts


def _add_products(builder: Builder, sums: Value, pair: Value, weights: Value) -> Value:
    """Add to each column's sum its two weights times `pair`, which is two int16s in a word."""
    if _IN_HALVES:
        factors = builder.bitcast(pair, emit.vector(I16, 2))
        for i in range(2):
            factor = emit.splat(builder, builder.extract_element(factors, I32(i)), LANES)
            half = emit.lanes_of(builder, weights, range(i * LANES, (i + 1) * LANES))
            sums = builder.add(sums, builder.mul(builder.sext(factor, _WORDS), builder.sext(half, _WORDS)))
        return sums

    factors = builder.bitcast(emit.splat(builder, pair, LANES), _SHORTS)
    if HAS_VNNI:  # as assembly, because LLVM would cut most of them in two for the sake of latency
        binding.initialize_native_asmparser()
        kind = ir.FunctionType(_WORDS, [_WORDS, _SHORTS, _SHORTS])
        return builder.asm(kind, "vpdpwssd $3, $2, $0", "=v,0,v,v", [sums, factors, weights], side_effect=False)

    def multiply(a: Value, b: Value) -> Value:
        return emit.call(builder, _MULTIPLY_PAIRS[INTEGER_BYTES], emit.vector(I32, INTEGER_BYTES // 4), a, b)

    return builder.add(sums, _by_register(builder, multiply, factors, weights))


def _look_up_fp4(builder: Builder, codes: Value) -> Value:
    table = ir.Constant(emit.vector(I8, INTEGER_BYTES), _FP4_TABLE * (INTEGER_BYTES // 16))
    name = "llvm.aarch64.neon.tbl1.v16i8" if IS_ARM else _LOOK_UP[INTEGER_BYTES]
    indices = builder.bitcast(codes, emit.vector(I8, 4 * LANES))
    entries = _by_register(builder, lambda part: emit.call(builder, name, table.type, table, part), indices)
    return builder.bitcast(entries, _SHORTS)


class _Panel:
    """Reads one panel of a four-bit matrix. packing.py has its layout."""

    def __init__(self, builder: Builder, op: Value, address: Value) -> None:
        self._builder = builder
        self._address = address
        self._span = read_field(builder, op, "span")
        self._group_size = read_field(builder, op, "group_size")
        self._scales_as = read_field(builder, op, "scales_as")
        self._scale_offset = read_field(builder, op, "scale_offset")
        self._zero_offset = read_field(builder, op, "zero_offset")

    def _divide(self, a: Value, b: Value) -> Value:
        """In 32 bits, which older CPUs divide several times faster."""
        builder = self._builder
        return builder.zext(builder.udiv(builder.trunc(a, I32), builder.trunc(b, I32)), I64)

    def spans(self, start: Value, end: Value) -> Iterator[tuple[Value, Value, Value, Value]]:
        """A loop over the spans of this part of the depth. It gives each one's index, group, first word and words."""
        builder = self._builder
        first = self._divide(start, self._span)
        count = self._divide(builder.add(builder.sub(end, start), builder.sub(self._span, I64(1))), self._span)
        with emit.repeat(builder, count) as turn:
            k = offset(builder, start, turn, self._span)
            length = emit.call(builder, "llvm.smin.i64", I64, self._span, builder.sub(end, k))
            first_word, words = (builder.udiv(codes, I64(WORD_CODES)) for codes in (k, length))
            yield builder.add(first, turn), self._divide(k, self._group_size), first_word, words

    def zeros(self, kind: int, group: Value) -> list[Value]:
        builder = self._builder
        if kind == FP4:
            return [emit.constant(I16, 2 * LANES, _FP4_ZERO)] * len(_FIRST_COLUMNS)
        slots = [cgutils.alloca_once_value(builder, emit.constant(I32, LANES, _SYMMETRIC_ZERO)) for _ in _FIRST_COLUMNS]
        with builder.if_then(builder.icmp_signed("!=", self._zero_offset, I64(0))):
            row = offset(builder, builder.add(self._address, self._zero_offset), group, TILE_COLUMNS)
            for slot, column in zip(slots, _FIRST_COLUMNS, strict=True):
                stored = emit.load(builder, offset(builder, row, column), emit.vector(I8, LANES))
                builder.store(builder.zext(stored, _WORDS), slot)
        lows = [builder.load(slot) for slot in slots]
        both = [builder.or_(low, builder.shl(low, emit.constant(I32, LANES, 16))) for low in lows]
        return [_in_product_order(builder, builder.bitcast(words, _SHORTS)) for words in both]

    def scales(self, group: Value) -> list[Value]:
        builder = self._builder
        slots = [cgutils.alloca_once(builder, _FLOATS) for _ in _FIRST_COLUMNS]
        for kind in emit.cases(builder, self._scales_as, _SCALE_BYTES):
            size = _SCALE_BYTES[kind]
            row = offset(builder, builder.add(self._address, self._scale_offset), group, TILE_COLUMNS * size)
            for slot, column in zip(slots, _FIRST_COLUMNS, strict=True):
                builder.store(emit.widen(builder, offset(builder, row, column, size), kind, LANES), slot)
        return [builder.load(slot) for slot in slots]

    def pairs(self, kind: int, word: Value, zeros: Sequence[Value]) -> Iterator[list[Value]]:
        """For each of a word's pairs, the weights of all columns as int16s."""
        builder = self._builder
        row = offset(builder, self._address, word, _ROW_BYTES)
        stored = [emit.load(builder, offset(builder, row, column, 4), _SHORTS) for column in _FIRST_COLUMNS]
        stored = [_in_product_order(builder, shorts) for shorts in stored]
        for pair in range(_PAIRS):
            weights = []
            for shorts, zero in zip(stored, zeros, strict=True):
                shifted = builder.lshr(shorts, emit.constant(I16, 2 * LANES, 4 * pair))
                codes = builder.and_(shifted, emit.constant(I16, 2 * LANES, 0xF))
                weights.append(builder.sub(_look_up_fp4(builder, codes) if kind == FP4 else codes, zero))
            yield weights


def _unpacked_addresses(builder: Builder, unpacked: Value, word: Value) -> list[list[Value]]:
    """For each of a word's pairs, where each register lies in the buffer. `word` counts from the slice's first."""
    row = offset(builder, unpacked, word, _PAIRS * _ROW_BYTES)
    return [[offset(builder, row, pair * _ROW_BYTES + 4 * i) for i in _FIRST_COLUMNS] for pair in range(_PAIRS)]


class _SpanSums:
    """A tile's int32 sums over one span, in registers."""

    def __init__(self, builder: Builder, x_rows: Sequence[Value]) -> None:
        self._builder = builder
        self._x_rows = x_rows
        zero = emit.constant(I32, LANES, 0)
        self._slots = [[cgutils.alloca_once_value(builder, zero) for _ in _FIRST_COLUMNS] for _ in x_rows]

    def add(self, pair_index: Value, weights: Sequence[Value]) -> None:
        builder = self._builder
        for x, slots in zip(self._x_rows, self._slots, strict=True):
            pair = builder.load(builder.gep(builder.inttoptr(x, I32.as_pointer()), [pair_index]), align=1)
            for slot, vector in zip(slots, weights, strict=True):
                builder.store(_add_products(builder, builder.load(slot), pair, vector), slot)

    def add_to(self, out: Value, x_scale_offset: Value, scales: Sequence[Value]) -> None:
        """out[row] += sums[row] * scales * the scale of x[row]"""
        builder = self._builder
        for row, (x, slots) in enumerate(zip(self._x_rows, self._slots, strict=True)):
            x_scale = emit.splat(builder, emit.load(builder, builder.add(x, x_scale_offset), F32), LANES)
            for slot, scale, column in zip(slots, scales, _FIRST_COLUMNS, strict=True):
                address = offset(builder, out, row * STRIP + column, 4)
                scaled = builder.fmul(builder.sitofp(builder.load(slot), _FLOATS), scale)
                emit.store(builder, address, emit.fma(builder, scaled, x_scale, emit.load(builder, address, _FLOATS)))


@primitive(types.void, OpType, *[Int] * 4)
@emit.never_inlined
def unpack(builder: Builder, op: Value, address: Value, start: Value, end: Value, unpacked: Value) -> None:
    """Write the panel's weights from depth `start` to `end` as int16s, [pair, TILE_COLUMNS, 2]."""
    panel = _Panel(builder, op, address)
    start_word = builder.udiv(start, I64(WORD_CODES))
    for kind in emit.cases(builder, read_field(builder, op, "stored_as"), (INT4, FP4)):
        for _, group, first_word, words in panel.spans(start, end):
            zeros = panel.zeros(kind, group)
            with emit.repeat(builder, words) as turn:
                word = builder.add(first_word, turn)
                rows = _unpacked_addresses(builder, unpacked, builder.sub(word, start_word))
                for targets, weights in zip(rows, panel.pairs(kind, word, zeros), strict=True):
                    for target, vector in zip(targets, weights, strict=True):
                        emit.store(builder, target, vector)


@primitive(types.void, OpType, *[Int] * 9, Prefetch)
@emit.never_inlined
def nibble_tile(
    builder: Builder,
    op: Value,
    rows: Value,
    x: Value,
    x_stride: Value,
    address: Value,
    start: Value,
    end: Value,
    read_as: Value,
    unpacked: Value,
    out: Value,
    prefetch: Value,
) -> None:
    """out[rows, TILE_COLUMNS] += x[rows, start:end] @ panel[start:end]. The rows of `out` are STRIP wide.

    `start` is the start of a span. Each word is a turn of `prefetch`.
    """
    panel = _Panel(builder, op, address)
    start_word = builder.udiv(start, I64(WORD_CODES))
    x_scales = builder.mul(read_field(builder, op, "depth"), I64(2))
    for kind in emit.cases(builder, read_as, (INT4, FP4, UNPACKED)):
        most_rows = TILE_ROWS if kind == UNPACKED else FUSED_ROWS
        for height in emit.cases(builder, rows, range(1, most_rows + 1)):
            # One line more is for the scales. A tile of the full height is mostly one of several, which share the rest.
            prefetch_bytes = (_ROW_BYTES // 2 if height == TILE_ROWS else _ROW_BYTES) + emit.LINE_BYTES
            x_rows = [offset(builder, x, row, x_stride) for row in range(height)]
            for span, group, first_word, words in panel.spans(start, end):
                sums = _SpanSums(builder, x_rows)
                zeros = [] if kind == UNPACKED else panel.zeros(kind, group)
                with emit.repeat(builder, words) as turn:
                    word = builder.add(first_word, turn)
                    words_done = builder.sub(word, start_word)
                    prefetch_turn(builder, prefetch, words_done, prefetch_bytes)
                    pairs: Iterator[list[Value]]
                    if kind == UNPACKED:
                        sources = _unpacked_addresses(builder, unpacked, words_done)
                        pairs = ([emit.load(builder, source, _SHORTS) for source in row] for row in sources)
                    else:
                        pairs = panel.pairs(kind, word, zeros)
                    for pair, weights in enumerate(pairs):
                        sums.add(offset(builder, I64(pair), word, _PAIRS), weights)
                sums.add_to(out, offset(builder, x_scales, span, 4), panel.scales(group))
