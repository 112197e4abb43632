"""Makes Triton's interpreter remember what it has worked out about types, which is over half of its time.

Each answer still comes from Triton's own code, the first time that it is asked for.
"""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

_MOST_ANSWERS = 4096
_NOT_IN_NUMPY = ("bf16", "fp8")  # their bits are kept as integers, which NumPy would convert as such


def remember_types() -> None:
    interpreter._get_np_dtype = _remembered(interpreter._get_np_dtype, lambda dtype: dtype.name)
    tl.block_type.to_ir = _remembered(tl.block_type.to_ir, lambda block, builder: block.name)
    tl.block_type.with_element_ty = _remembered(
        tl.block_type.with_element_ty, lambda block, element: (block.name, element.name)
    )
    _remember_tensor_fields()
    _remember_operands("binary_op_type_checking_impl")
    _remember_operands("broadcast_impl_value")


def _remembered(function: Callable[..., Any], key_of: Callable[..., Hashable]) -> Callable[..., Any]:
    """As `functools.cache`, which Triton's types are not hashable enough for. A type's name tells all about it."""
    answers: dict[Hashable, Any] = {}

    def remembered(*arguments: Any, **options: Any) -> Any:
        key = key_of(*arguments, **options)
        if key not in answers:
            if len(answers) >= _MOST_ANSWERS:
                answers.clear()
            answers[key] = function(*arguments, **options)
        return answers[key]

    return remembered


def _remember_tensor_fields() -> None:
    """All of a tensor's fields but its handle follow from its type."""
    initialise = tl.tensor.__init__

    def fields_for(kind: Any) -> dict[str, Any]:
        blank = object.__new__(tl.tensor)
        initialise(blank, None, kind)
        return vars(blank)

    fields = _remembered(fields_for, lambda kind: kind.name)

    def initialise_from_fields(tensor: Any, handle: Any, type: Any) -> None:
        tensor.__dict__.update(fields(type), handle=handle)

    tl.tensor.__init__ = initialise_from_fields


def _remember_operands(method: str) -> None:
    """For a method that brings two operands to one type or shape. Later ones are converted as the first were."""
    semantic = interpreter.interpreter_semantic
    convert = getattr(semantic, method)

    def key_of(left: Any, right: Any, *flags: Any, **named: Any) -> Hashable:
        return _kind(left), _kind(right), flags, *named.items()

    first_results = _remembered(convert, key_of)

    def convert_alike(left: Any, right: Any, *flags: Any, **named: Any) -> Any:
        if _is_foreign(left) or _is_foreign(right):
            return convert(left, right, *flags, **named)
        first_left, first_right = first_results(left, right, *flags, **named)
        return _converted_like(left, first_left), _converted_like(right, first_right)

    setattr(semantic, method, convert_alike)


def _is_foreign(operand: Any) -> bool:
    return isinstance(operand, tl.tensor) and operand.dtype.name.startswith(_NOT_IN_NUMPY)


def _kind(operand: Any) -> tuple[Any, ...]:
    """All that an operand's conversion depends on. For a Python number, that includes its value."""
    if not isinstance(operand, tl.tensor):
        return type(operand), operand
    handle = operand.handle
    return operand.type.name, handle.dtype.name, handle.data.dtype, handle.data.shape


def _converted_like(operand: Any, first: Any) -> Any:
    if not isinstance(operand, tl.tensor):
        return first
    if operand.type.name == first.type.name:
        return operand
    data = np.empty(first.handle.data.shape, first.handle.data.dtype)
    data[...] = operand.handle.data
    return tl.tensor(interpreter.TensorHandle(data, first.handle.dtype), first.type)
