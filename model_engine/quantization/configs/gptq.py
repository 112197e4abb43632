"""`quant_method: gptq` and `quant_method: awq`, as AutoGPTQ, AutoAWQ, GPTQModel and transformers write them."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field

from model_engine.quantization.configs.base import (
    LM_HEAD,
    LOWER_CASE,
    NULL_IS_EMPTY,
    Fields,
    GroupSize,
    LibraryConfig,
    Names,
    check_pattern,
    unsupported,
)
from model_engine.quantization.methods.base import QuantizedMethod
from model_engine.quantization.methods.int4 import Awq, Gptq

_SKIP = "-:"
_GptqFormat = Annotated[Literal["gptq", "gptq_v2"] | None, LOWER_CASE]
_AwqFormat = Annotated[Literal["gemm"] | None, LOWER_CASE]


def _pattern_of(key: str) -> str:
    return key[2:] if key.startswith((_SKIP, "+:")) else key


def _check_key(key: str) -> str:
    check_pattern(_pattern_of(key))
    return key


def _refuse_llm_awq(backend: Any) -> Any:
    if backend == "llm-awq":
        raise ValueError("Baton reads only AWQ's GEMM layout")
    return backend


class _Override(Fields):
    """An entry of GPTQModel's `dynamic`: settings for the modules that its key matches."""

    bits: Literal[4] = 4
    group_size: GroupSize | None = None
    sym: bool | None = None
    desc_act: bool | None = None
    pack_dtype: Literal["int32"] = "int32"


class _Int4Config(LibraryConfig):
    """The fields that both methods have."""

    bits: Literal[4] = Field(validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    pack_dtype: Literal["int32"] = "int32"
    lm_head: bool = False
    dynamic: dict[Annotated[str, AfterValidator(_check_key)], _Override] | None = None
    modules_to_not_convert: Annotated[tuple[str, ...], NULL_IS_EMPTY] = ()
    modules_in_block_to_quantize: Annotated[tuple[list[str] | str, ...], NULL_IS_EMPTY] = ()
    rotation: Annotated[Any, unsupported("rotated weights")] = None
    adapter: Annotated[Any, unsupported("an adapter that corrects the weights")] = None
    activation: Annotated[Any, unsupported("GPTQModel's quantized activations")] = None
    is_marlin_format: Annotated[Any, unsupported("Marlin's layout")] = None

    def skips(self, names: Names) -> bool:
        if self._dynamic_key(names).startswith(_SKIP):
            return True
        if LM_HEAD in names:
            return not self.lm_head
        if any(part in name for part in self.modules_to_not_convert for name in names):
            return True
        lists = [[entry] if isinstance(entry, str) else entry for entry in self.modules_in_block_to_quantize]
        quantized = tuple(suffix for suffixes in lists for suffix in suffixes)
        return bool(quantized) and not names[0].endswith(quantized)

    def _settings(self, names: Names) -> dict[str, Any]:
        """The config's fields, as they are for this module."""
        override = (self.dynamic or {}).get(self._dynamic_key(names), _Override())
        settings = dict(self) | override.model_dump(exclude_none=True)
        if settings["group_size"] == -1:
            settings["group_size"] = None
        return settings

    def _dynamic_key(self, names: Names) -> str:
        """The first that matches, or else ""."""
        matching = (key for key in self.dynamic or {} if any(re.match(_pattern_of(key), name) for name in names))
        return next(matching, "")


class GptqConfig(_Int4Config):
    """GPTQ, in either version of its format."""

    sym: bool = False  # where the config does not say, the zero points are read
    desc_act: bool = True
    static_groups: bool = False  # with these, act-order leaves the groups in order
    checkpoint_format: _GptqFormat = None
    format: _GptqFormat = None

    def methods_for(self, names: Names) -> Sequence[QuantizedMethod]:
        settings = self._settings(names)
        group_size = settings["group_size"]
        act_order = settings["desc_act"] and group_size is not None and not self.static_groups
        version = 2 if "gptq_v2" in (self.checkpoint_format, self.format) else 1
        return [Gptq(group_size, settings["sym"], act_order, version)]


class AwqConfig(_Int4Config):
    """AWQ in its GEMM layout, which stores zero points even for a symmetric model."""

    version: _AwqFormat = None
    checkpoint_format: _AwqFormat = None
    format: _AwqFormat = None
    backend: Annotated[Any, BeforeValidator(_refuse_llm_awq)] = None

    def methods_for(self, names: Names) -> Sequence[QuantizedMethod]:
        return [Awq(self._settings(names)["group_size"], symmetric=False)]
