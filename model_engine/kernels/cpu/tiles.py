"""The inner loops: a few rows times a few vectors of sums, held in registers.

All three have one form. For k = 0, 1, 2, ... each row's k-th number is broadcast, and multiplied into the k-th vectors
of the other operand. A sum thus runs along k in its own lane, whatever the tile's size.
"""

from collections.abc import Sequence

from numba import types
from numba.core import cgutils

from model_engine.kernels.cpu import emit
from model_engine.kernels.cpu.emit import F32, I32, I64, ITEM_BYTES, PAIRS, Builder, Value, offset, primitive
from model_engine.kernels.cpu.host import FAST_BF16_DOT, SHAPE
from model_engine.kernels.cpu.vectors import WIDTH, Int

LANES = SHAPE.lanes
PANEL = SHAPE.panel
STRIP = SHAPE.strip
# The most rows in one tile.
LINEAR_ROWS = 6
ATTENTION_ROWS = min(12, SHAPE.accumulators * LANES // WIDTH)

_REGISTER = emit.vector(F32, LANES)
_STEP_BYTES = ITEM_BYTES | ({PAIRS: 4} if FAST_BF16_DOT else {})  # of a matrix, for one column and one k


class _Accumulators:
    """A tile's sums, [rows, vectors], in registers. They start at zero, or with `resume` at what `out` holds."""

    def __init__(
        self, builder: Builder, rows: int, vectors: int, out: Value, out_stride: Value | int, *, resume: bool = False
    ) -> None:
        self._builder = builder
        self._slots = [[cgutils.alloca_once(builder, _REGISTER) for _ in range(vectors)] for _ in range(rows)]
        self._addresses = [
            (slot, offset(builder, offset(builder, out, row, out_stride), 4 * LANES * column))
            for row, slots in enumerate(self._slots)
            for column, slot in enumerate(slots)
        ]
        for slot, address in self._addresses:
            builder.store(emit.load(builder, address, _REGISTER) if resume else emit.constant(F32, LANES, 0), slot)

    def add(self, x: Value, x_stride: Value, k: Value, vectors: Sequence[Value]) -> None:
        """sums[row] += x[row, k] * vectors. Both hold float32s, or both hold words of bfloat16 pairs."""
        builder = self._builder
        element = vectors[0].type.element
        multiply_add = emit.fma if element == F32 else emit.dot_pairs
        for row, slots in enumerate(self._slots):
            scalar = emit.load(builder, offset(builder, offset(builder, x, row, x_stride), k, 4), element)
            factor = emit.splat(builder, scalar, LANES)
            for slot, vector in zip(slots, vectors, strict=True):
                builder.store(multiply_add(builder, factor, vector, builder.load(slot)), slot)

    def write(self) -> None:
        for slot, address in self._addresses:
            emit.store(self._builder, address, self._builder.load(slot))


def _load_row(builder: Builder, address: Value, stored_as: int, width: int) -> list[Value]:
    """Load `width` stored numbers into float32 registers."""
    size = ITEM_BYTES[stored_as]
    return [emit.widen(builder, offset(builder, address, i, size), stored_as, LANES) for i in range(0, width, LANES)]


def _load_panel_row(builder: Builder, address: Value, stored_as: int) -> list[Value]:
    if stored_as == PAIRS:
        return [emit.load(builder, offset(builder, address, i, 4), emit.vector(I32, LANES)) for i in (0, LANES)]
    if stored_as != emit.BFLOAT16:
        return _load_row(builder, address, stored_as, PANEL)
    # Word i holds columns i and i + LANES, so one load gives two vectors, by a shift and by a mask.
    words = emit.load(builder, address, emit.vector(I32, LANES))
    low = builder.shl(words, emit.constant(I32, LANES, 16))
    high = builder.and_(words, emit.constant(I32, LANES, -(1 << 16)))
    return [builder.bitcast(half, _REGISTER) for half in (low, high)]


@primitive(types.void, *[Int] * 8)
@emit.never_inlined
def linear_tile(
    builder: Builder,
    rows: Value,
    x: Value,
    depth: Value,
    strip: Value,
    stored_as: Value,
    out: Value,
    prefetch_from: Value,
    prefetch_step: Value,
) -> None:
    """out[rows, STRIP] = x[rows, depth] @ strip, which is [panel, depth, PANEL]. A pair counts once in `depth`.

    It prefetches from `prefetch_from`, moving on by `prefetch_step` bytes for each panel and k.
    """
    x_stride = builder.mul(depth, I64(4))
    # Each pair of `cases` emits a specialised loop for every stored type and every number of rows.
    for kind in emit.cases(builder, stored_as, _STEP_BYTES):
        row_bytes = PANEL * _STEP_BYTES[kind]
        for height in emit.cases(builder, rows, range(1, LINEAR_ROWS + 1)):
            # Few rows leave registers for several panels at once, and need them to hide the FMA's latency.
            # The weights' vectors, a row's factor and the widening mask must fit too, or the sums spill.
            panels = STRIP // PANEL
            while 2 * panels * (height + 1) + 2 > SHAPE.registers:
                panels //= 2
            with emit.repeat(builder, I64(STRIP // PANEL // panels)) as group:
                group_out = offset(builder, out, group, 4 * PANEL * panels)
                sums = _Accumulators(builder, height, 2 * panels, group_out, 4 * STRIP)
                with emit.repeat(builder, depth) as k:
                    vectors = []
                    for panel in range(panels):
                        index = offset(builder, k, offset(builder, I64(panel), group, panels), depth)
                        vectors += _load_panel_row(builder, offset(builder, strip, index, row_bytes), kind)
                    progress = builder.mul(offset(builder, k, group, depth), I64(panels))
                    for line in range(0, panels * row_bytes, 64):
                        line_start = offset(builder, prefetch_from, line)
                        emit.prefetch(builder, offset(builder, line_start, progress, prefetch_step))
                    sums.add(x, x_stride, k, vectors)
                sums.write()


@primitive(types.void, *[Int] * 9)
@emit.never_inlined
def score_tile(
    builder: Builder,
    rows: Value,
    queries: Value,
    head_dim: Value,
    keys: Value,
    block_size: Value,
    stored_as: Value,
    out: Value,
    out_stride: Value,
    prefetch_from: Value,
) -> None:
    """out[rows, WIDTH] = queries[rows, head_dim] @ keys[head_dim, :WIDTH], whose rows are `block_size` long.

    It prefetches as many bytes as it reads, from `prefetch_from`.
    """
    query_stride = builder.mul(head_dim, I64(4))
    for kind in emit.cases(builder, stored_as, ITEM_BYTES):
        for height in emit.cases(builder, rows, range(1, ATTENTION_ROWS + 1)):
            sums = _Accumulators(builder, height, WIDTH // LANES, out, out_stride)
            with emit.repeat(builder, head_dim) as k:
                row = offset(builder, keys, builder.mul(k, block_size), ITEM_BYTES[kind])
                emit.prefetch(builder, offset(builder, prefetch_from, k, WIDTH * ITEM_BYTES[kind]))
                sums.add(queries, query_stride, k, _load_row(builder, row, kind, WIDTH))
            sums.write()


@primitive(types.void, *[Int] * 12)
@emit.never_inlined
def value_tile(
    builder: Builder,
    rows: Value,
    weights: Value,
    weight_stride: Value,
    count: Value,
    blocks: Value,
    column: Value,
    block_size: Value,
    head_dim: Value,
    stored_as: Value,
    out: Value,
    out_stride: Value,
    prefetch_from: Value,
) -> None:
    """out[rows, WIDTH] += weights[rows, count] @ V[count, column:][:, :WIDTH]

    `blocks` lists the addresses of V's blocks. It prefetches this column's share of those that `prefetch_from` lists.
    """
    block_count = builder.udiv(builder.add(count, builder.sub(block_size, I64(1))), block_size)
    for kind in emit.cases(builder, stored_as, ITEM_BYTES):
        size = ITEM_BYTES[kind]
        for height in emit.cases(builder, rows, range(1, ATTENTION_ROWS + 1)):
            sums = _Accumulators(builder, height, WIDTH // LANES, out, out_stride, resume=True)
            with emit.repeat(builder, block_count) as index:
                block = emit.load(builder, offset(builder, blocks, index, 8), I64)
                later = emit.load(builder, offset(builder, prefetch_from, index, 8), I64)
                start = offset(builder, block, column, size)
                first = builder.mul(index, block_size)
                later = offset(builder, later, builder.mul(column, block_size), size)
                slots = emit.call(builder, "llvm.smin.i64", I64, block_size, builder.sub(count, first))
                with emit.repeat(builder, slots) as slot:
                    row = offset(builder, start, builder.mul(slot, head_dim), size)
                    emit.prefetch(builder, offset(builder, later, slot, WIDTH * size))
                    sums.add(weights, weight_stride, builder.add(first, slot), _load_row(builder, row, kind, WIDTH))
            sums.write()
