"""What the kernels need to know of the GPU."""

from dataclasses import dataclass

import torch
import triton

from serving_core.errors import SetupError


@dataclass(frozen=True)
class Gpu:
    """A model of GPU, as far as the choice of kernels depends on it."""

    name: str
    capability: int  # 90 for sm_90
    processors: int  # streaming multiprocessors
    shared_bytes: int  # the most that one program may use

    @property
    def has_fp8(self) -> bool:
        """Whether it has fp8 tensor cores, as Ada and Hopper do. On Ampere, Triton lacks even the type."""
        return self.capability >= 89

    @property
    def fewest_rows_for_int8(self) -> int:
        """The least height of a deterministic tile that loads int8.

        From Hopper on, a tile of 64 rows has instructions that sum 16 terms in a row. A shorter one has the older
        instructions, for which Triton interleaves the terms of an operand that was loaded as int8.
        """
        return 64 if self.capability >= 90 else 1


INTERPRETER = Gpu("interpreter", 80, processors=4, shared_bytes=163 << 10)  # few processors, as each program is slow


def describe(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return INTERPRETER
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        raise SetupError(f"Baton's Triton kernels need sm_80 or later, not sm_{major}{minor}. Use --kernels reference.")
    try:
        properties = triton.runtime.driver.active.utils.get_device_properties(device.index or 0)
    except Exception as error:  # its first use builds Triton's bridge to the driver
        raise SetupError(f"Triton did not start: {error}. It needs a C compiler and Python's headers.") from None
    name = torch.cuda.get_device_name(device)
    return Gpu(name, 10 * major + minor, properties["multiprocessor_count"], properties["max_shared_mem"])
