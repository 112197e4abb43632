"""A matrix in few bits: the one form that every stored format is read into, and that every back end packs."""

import enum
from dataclasses import dataclass, replace

import torch
from torch import Tensor

GROUP_MULTIPLE = 16
SYMMETRIC_ZERO = 8
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
EXPONENT_BIAS = 127  # a uint8 scale `s` stands for 2 ** (s - 127)


class Code(enum.Enum):
    """How one weight is stored."""

    INT8 = "int8"
    FP8 = "fp8"  # e4m3fn
    INT4 = "int4"  # an unsigned nibble
    FP4 = "fp4"  # e2m1, which indexes FP4_VALUES

    @property
    def per_byte(self) -> int:
        return 2 if self in (Code.INT4, Code.FP4) else 1

    @property
    def dtype(self) -> torch.dtype:
        return {Code.INT8: torch.int8, Code.FP8: torch.float8_e4m3fn}.get(self, torch.uint8)


@dataclass(frozen=True)
class QuantizedWeight:
    """N outputs by K columns, each worth `(decode(code) - zero) * scale`.

    A scale covers `scale_rows` rows and `group_size` columns. The last group in either direction may be short.
    The experts of a stack agree in everything but the values of their tensors, `input_order` included.
    """

    code: Code
    codes: Tensor  # [N, K], or for four bits uint8 [N, K / 2] with the low nibble first
    scales: Tensor  # [ceil(N / scale_rows), ceil(K / group_size)]: float32, float16 or bfloat16; for FP4, uint8
    group_size: int  # K for one scale a row, or else a multiple of 16
    scale_rows: int = 1  # any number for block fp8, and otherwise 1
    zeros: Tensor | None = None  # only for INT4: uint8 from 0 to 15, shaped as `scales`. None means 8.
    # int32 [K], only for INT4: column k multiplies x[input_order[k]]. Every input is there, and one that
    # comes again has a padding column that is worth 0. So K may be more than the width of x.
    input_order: Tensor | None = None

    def __post_init__(self) -> None:
        groups = (-(-self.outputs // self.scale_rows), -(-self.columns // self.group_size))
        assert self.codes.dtype == self.code.dtype and self.scales.shape == groups
        assert self.group_size == self.columns or self.group_size % GROUP_MULTIPLE == 0
        assert self.zeros is None or self.zeros.shape == groups
        assert self.input_order is None or len(self.input_order) == self.columns

    @property
    def outputs(self) -> int:
        return self.codes.shape[0]

    @property
    def columns(self) -> int:
        return self.codes.shape[1] * self.code.per_byte

    @property
    def inputs(self) -> int:
        """The width of the x that it multiplies."""
        return self.columns if self.input_order is None else int(self.input_order.max()) + 1

    @property
    def nbytes(self) -> int:
        tensors = (self.codes, self.scales, self.zeros, self.input_order)
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    def to(self, device: torch.device, *, copy: bool = False) -> "QuantizedWeight":
        def move(tensor: Tensor) -> Tensor:
            return tensor.to(device, copy=copy)

        return replace(
            self,
            codes=move(self.codes),
            scales=move(self.scales),
            zeros=None if self.zeros is None else move(self.zeros),
            input_order=None if self.input_order is None else move(self.input_order),
        )

    def float_scales(self) -> Tensor:
        """`scales` as float32."""
        if self.scales.dtype == torch.uint8:
            return powers_of_two(self.scales)
        return self.scales.float()

    def dequantize(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """float32 [N, inputs], or some of those rows. This is what every kernel is tested against."""
        device = self.codes.device
        scale_row = torch.arange(self.outputs, device=device)[rows] // self.scale_rows
        group = torch.arange(self.columns, device=device) // self.group_size
        values = self._decode(self.codes[rows])
        if self.code is Code.INT4:
            values -= SYMMETRIC_ZERO if self.zeros is None else self.zeros[scale_row][:, group]
        values *= self.float_scales()[scale_row][:, group]
        if self.input_order is None:
            return values
        return values.new_zeros(len(values), self.inputs).index_add_(1, self.input_order, values)

    def _decode(self, codes: Tensor) -> Tensor:
        if self.code is Code.FP4:
            return torch.tensor(FP4_VALUES, device=codes.device)[unpack_nibbles(codes).int()]
        if self.code is Code.INT4:
            return unpack_nibbles(codes).float()
        return codes.float()


Weight = Tensor | QuantizedWeight


def powers_of_two(exponents: Tensor) -> Tensor:
    """uint8 scales as float32."""
    return torch.exp2(exponents.float() - EXPONENT_BIAS)


def unpack_nibbles(packed: Tensor) -> Tensor:
    """uint8 [..., n] to uint8 [..., 2 * n], with the low nibble first."""
    return torch.stack([packed & 0xF, packed >> 4], dim=-1).flatten(-2)


def pack_nibbles(nibbles: Tensor) -> Tensor:
    """The inverse of `unpack_nibbles`."""
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4
