"""Helpers for emitting LLVM IR. An address is an int64 throughout."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

Builder = Any
Value = Any

FLOAT32, FLOAT16, BFLOAT16, INT8, FP8 = range(5)  # how weights or KV are stored; FP8 is e4m3fn
PAIRS = 5  # bfloat16 for `dot_pairs`: a word holds two steps of depth, the earlier in its upper half
INT4, FP4 = 6, 7  # weights only; see nibble_tiles.py
EXPONENT = 8  # a scale that is a float32's exponent alone
ITEM_BYTES = {FLOAT32: 4, FLOAT16: 2, BFLOAT16: 2, INT8: 1, FP8: 1}
LINE_BYTES = 64  # of the CPU's caches
FP8_OVER_HALF = 256.0  # see `fp8_as_halves`

F16 = ir.HalfType()
F32 = ir.FloatType()
F64 = ir.DoubleType()
I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Value]], Any]:
    """Turn `emit(builder, *values)` into a function that Numba code can call, and that is always inlined."""

    def define(emit: Callable[..., Value]) -> Any:
        def typer(context: Any, *arguments: Any) -> Any:
            def generate(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
                given = zip(cgutils.unpack_tuple(builder, values[0]), arguments, parameters, strict=True)
                value = emit(builder, *(context.cast(builder, *cast) for cast in given))
                return context.get_dummy_value() if result is types.void else value

            return result(types.StarArgTuple.from_types(arguments)), generate

        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return define


def never_inlined(emit: Callable[..., None]) -> Callable[..., None]:
    """Put `emit`'s code in a function of its own, where it has every register.

    Inlined, it would lose many to constants that LLVM keeps at hand for the loop around it.
    """

    @functools.wraps(emit)
    def emit_call(builder: Builder, *values: Value) -> None:
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        function = cgutils.get_or_insert_function(builder.module, kind, emit.__name__)
        if function.is_declaration:
            function.linkage = "internal"
            function.attributes.add("noinline")
            inside = ir.IRBuilder(function.append_basic_block())
            emit(inside, *function.args)
            inside.ret_void()
        builder.call(function, values)

    return emit_call


def vector(element: Any, lanes: int) -> Any:
    return ir.VectorType(element, lanes)


def constant(element: Any, lanes: int, value: float) -> Value:
    return ir.Constant(vector(element, lanes), [value] * lanes)


def splat(builder: Builder, scalar: Value, lanes: int) -> Value:
    empty = ir.Constant(vector(scalar.type, lanes), ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, I32(0)), empty, constant(I32, lanes, 0))


def offset(builder: Builder, address: Value, index: Value | int, stride: Value | int = 1) -> Value:
    """address + index * stride"""
    index, stride = (I64(value) if isinstance(value, int) else value for value in (index, stride))
    return builder.add(address, builder.mul(index, stride))


def load(builder: Builder, address: Value, kind: Any) -> Value:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def store(builder: Builder, address: Value, value: Value) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def call(builder: Builder, name: str, result: Any, *arguments: Value) -> Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def fma(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    return call(builder, f"llvm.fma.v{a.type.count}f32", a.type, a, b, c)


class _BFloat16(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BF16 = _BFloat16()


def dot_pairs(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    """Each word of `a` and `b` is two bfloat16s. The bits are those of an FMA of the upper, then one of the lower.

    Only numbers under 1e-38 differ: it takes them as zero.
    """
    a, b = (builder.bitcast(words, vector(_BF16, 32)) for words in (a, b))
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", c.type, c, a, b)


def prefetch(builder: Builder, address: Value) -> None:
    """For reading, into the second-level cache. Any address is safe."""
    call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.inttoptr(address, I8.as_pointer()), I32(0), I32(2), I32(1))


def fp8_as_halves(builder: Builder, codes: Value) -> Value:
    """A vector of e4m3 bytes as float16s that are `FP8_OVER_HALF` times smaller. Subnormals and NaN are kept."""
    lanes = codes.type.count
    # The sign fills bits 15 and 14, and bit 14 must be cleared, except in a NaN.
    bits = builder.shl(builder.sext(codes, vector(I16, lanes)), constant(I16, lanes, 7))
    carried = builder.add(bits, constant(I16, lanes, 1 << 7))  # only a NaN, which is all ones, carries into bit 14
    bits = builder.xor(bits, builder.and_(carried, constant(I16, lanes, 1 << 14)))
    return builder.bitcast(bits, vector(F16, lanes))


def lanes_of(builder: Builder, values: Value, indices: Sequence[int]) -> Value:
    return builder.shuffle_vector(values, values, ir.Constant(vector(I32, len(indices)), list(indices)))


def widen(builder: Builder, address: Value, stored_as: int, lanes: int) -> Value:
    """Load `lanes` stored numbers as float32."""
    floats = vector(F32, lanes)
    if stored_as == FLOAT32:
        return load(builder, address, floats)
    if stored_as == FLOAT16:
        return builder.fpext(load(builder, address, vector(F16, lanes)), floats)
    if stored_as == INT8:
        return builder.sitofp(builder.sext(load(builder, address, vector(I8, lanes)), vector(I32, lanes)), floats)
    if stored_as == FP8:
        halves = fp8_as_halves(builder, load(builder, address, vector(I8, lanes)))
        return builder.fmul(builder.fpext(halves, floats), constant(F32, lanes, FP8_OVER_HALF))
    if stored_as == EXPONENT:
        exponents = builder.zext(load(builder, address, vector(I8, lanes)), vector(I32, lanes))
        return builder.bitcast(builder.shl(exponents, constant(I32, lanes, 23)), floats)
    bits = builder.zext(load(builder, address, vector(I16, lanes)), vector(I32, lanes))
    return builder.bitcast(builder.shl(bits, constant(I32, lanes, 16)), floats)


def cases(builder: Builder, value: Value, options: Iterable[int]) -> Iterator[int]:
    """A switch at run time over code that is specialised now: the body of the `for` emits one case."""
    done = builder.append_basic_block("done")
    switch = builder.switch(value, done)
    for option in options:
        block = builder.append_basic_block(f"case{option}")
        switch.add_case(I64(option), block)
        builder.position_at_end(block)
        yield option
        builder.branch(done)
    builder.position_at_end(done)


@contextlib.contextmanager
def repeat(builder: Builder, count: Value) -> Iterator[Value]:
    """A loop at run time. The block emits its body, and gets its index."""
    with cgutils.for_range(builder, count) as loop:
        yield loop.index


def unrolled(builder: Builder, count: Value, times: int) -> Iterator[Value]:
    """A loop at run time that takes `times` turns at once, and then the rest. The body of the `for` emits one turn."""
    whole = builder.udiv(count, I64(times))
    with repeat(builder, whole) as index:
        for turn in range(times):
            yield offset(builder, I64(turn), index, times)
    if times > 1:
        with repeat(builder, builder.urem(count, I64(times))) as turn:
            yield offset(builder, turn, whole, times)
