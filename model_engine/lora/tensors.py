"""Finds the tensors in the bytes of a safetensors file, and copies none of them.

The library would copy them all under the GIL, which stops the steps for about a second a gigabyte. Or it would map the
file, and one that is overwritten meanwhile would kill the worker.
"""

import json
import math

import torch
from pydantic import BaseModel, NonNegativeInt, TypeAdapter, ValidationError
from torch import Tensor

from serving_core.errors import InvalidAdapter

WEIGHTS_FILE = "adapter_model.safetensors"
MAX_HEADER_BYTES = 4 << 20

_LENGTH_BYTES = 8  # a file starts with the length of its header
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class _Entry(BaseModel):
    dtype: str
    shape: list[NonNegativeInt]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]  # from the header's end


_HEADER = TypeAdapter(dict[str, _Entry])


def tensors_in(contents: memoryview) -> dict[str, Tensor]:
    """Views of `contents`, by name. Raises `InvalidAdapter`."""
    header_bytes = int.from_bytes(contents[:_LENGTH_BYTES], "little")
    if header_bytes > MAX_HEADER_BYTES:
        raise _damaged("it has no header")
    data_start = _LENGTH_BYTES + header_bytes
    entries = _read_header(contents[_LENGTH_BYTES:data_start])
    data = contents[data_start:]

    tensors = {}
    end = 0
    for name, entry in sorted(entries.items(), key=lambda pair: pair[1].data_offsets):
        dtype = _DTYPES.get(entry.dtype)
        if dtype is None:
            raise InvalidAdapter(f"{name[:200]} is {entry.dtype[:20]}. Baton reads float32, float16 and bfloat16.")
        start = end
        end += math.prod(entry.shape) * dtype.itemsize
        if entry.data_offsets != (start, end) or not start < end <= len(data):
            raise _damaged(f"it lacks the bytes of {name[:200]}")
        stored = torch.frombuffer(data[start:end], dtype=torch.uint8)
        if stored.data_ptr() % dtype.itemsize:  # early writers did not align their tensors
            stored = stored.clone()
        tensors[name] = stored.view(dtype).view(entry.shape)
    if end != len(data):
        raise _damaged("it has bytes that belong to no tensor")
    return tensors


def _read_header(header: memoryview) -> dict[str, _Entry]:
    try:
        fields = json.loads(header.tobytes())
    except (ValueError, RecursionError):
        raise _damaged("its header is not JSON") from None
    if isinstance(fields, dict):
        fields.pop("__metadata__", None)
    try:
        return _HEADER.validate_python(fields)
    except ValidationError:
        raise _damaged("its header is not a list of tensors") from None


def _damaged(reason: str) -> InvalidAdapter:
    return InvalidAdapter(f"{WEIGHTS_FILE} is damaged, or is not safetensors: {reason}.")
