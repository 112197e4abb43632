"""What the libraries' configs have in common."""

import abc
import re
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, PositiveInt

from model_engine.quantization.methods.base import QuantizedMethod
from model_engine.quantization.weight import GROUP_MULTIPLE

LM_HEAD = "lm_head"

# The names under which a config may know one module. The first is Baton's own.
Names = Sequence[str]


def _check_group_size(size: int) -> int:
    if size != -1 and (size <= 0 or size % GROUP_MULTIPLE):
        raise ValueError(f"Baton reads groups of a multiple of {GROUP_MULTIPLE}, or -1 for one group a row")
    return size


def _check_block(block: tuple[int, int]) -> tuple[int, int]:
    if block[1] % GROUP_MULTIPLE:
        raise ValueError(f"Baton reads blocks whose width is a multiple of {GROUP_MULTIPLE}")
    return block


def check_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression ({error})") from None
    return pattern


def unsupported(what: str) -> AfterValidator:
    """For a field that must be absent or empty."""

    def check(value: Any) -> None:
        if value:
            raise ValueError(f"Baton does not support {what}")

    return AfterValidator(check)


GroupSize = Annotated[int, AfterValidator(_check_group_size)]
Block = Annotated[tuple[PositiveInt, PositiveInt], AfterValidator(_check_block)]
LOWER_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
NULL_IS_EMPTY = BeforeValidator(lambda value: value or ())


class Fields(BaseModel):
    """A part of a config. Fields that are not declared say how it was calibrated, and are ignored."""

    model_config = ConfigDict(frozen=True)


class LibraryConfig(Fields, abc.ABC):
    """A whole `quantization_config`."""

    @abc.abstractmethod
    def methods_for(self, names: Names) -> Sequence[QuantizedMethod]:
        """The formats that this module may have if it is quantized, the usual one first."""

    @abc.abstractmethod
    def skips(self, names: Names) -> bool:
        """Whether the config says that this module was left as it was."""
