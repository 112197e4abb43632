"""`quant_method: compressed-tensors`, which llm-compressor writes."""

import functools
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from model_engine.quantization.configs.base import (
    LOWER_CASE,
    NULL_IS_EMPTY,
    Block,
    Fields,
    GroupSize,
    LibraryConfig,
    Names,
    check_pattern,
    unsupported,
)
from model_engine.quantization.methods import mxfp4
from model_engine.quantization.methods.base import QuantizedMethod
from model_engine.quantization.methods.fp8 import Fp8
from model_engine.quantization.methods.int4 import PackedInt4

_REGEX = "re:"
_LINEAR = "Linear"
_Format = Literal["float-quantized", "naive-quantized", "pack-quantized", "mxfp4-pack-quantized", "dense"]


def _check_target(target: str) -> str:
    if target.startswith(_REGEX):
        check_pattern(target.removeprefix(_REGEX))
    return target


def _check_is_dense(sparsity: dict[str, Any] | None) -> None:
    if sparsity and sparsity.get("format") != "dense":
        raise ValueError("Baton does not support sparse storage")


def _check_is_evenly_pruned(sparsity: dict[str, Any] | None) -> None:
    """Such a model is an ordinary one with fewer experts."""
    if not sparsity:
        return
    counts = sparsity.get("num_experts")
    in_moe_layers = [count for count in counts if count is not None] if isinstance(counts, list) else []
    if sparsity.get("method") != "prune" or in_moe_layers[1:] != in_moe_layers[:-1]:
        raise ValueError("Baton reads only models that were pruned to the same number of experts in each layer")


def _split_block(block: Any) -> Any:
    """Early releases wrote "128x128"."""
    return block.split("x") if isinstance(block, str) else block


_Targets = Annotated[tuple[Annotated[str, AfterValidator(_check_target)], ...], NULL_IS_EMPTY]


class _Weights(Fields):
    """How one group's weights are quantized."""

    num_bits: Literal[4, 8] = 8
    type: Annotated[Literal["int", "float"], LOWER_CASE] = "int"
    symmetric: bool = True
    strategy: Annotated[Literal["tensor", "channel", "group", "block"] | None, LOWER_CASE] = None
    group_size: GroupSize | None = None
    block_structure: Annotated[Block | None, BeforeValidator(_split_block)] = None
    dynamic: Literal[False] = False
    actorder: Annotated[Literal["group", "dynamic", "weight", "static"] | bool | None, LOWER_CASE] = None

    @model_validator(mode="after")
    def _check_has_a_method(self) -> Self:
        self.method()
        return self

    def method(self) -> QuantizedMethod:
        group_size = None if self.group_size == -1 else self.group_size
        kind = f"{self.type}{self.num_bits}"
        if kind == "float8" and self.symmetric:
            return Fp8("weight_scale", (1, group_size) if group_size else self.block_structure)
        if kind == "float4" and self.symmetric and group_size == mxfp4.GROUP_SIZE:
            return mxfp4.Mxfp4()
        if kind == "int4" and self.strategy not in ("tensor", "block"):
            act_order = group_size is not None and self.actorder in (True, "group", "dynamic")
            return PackedInt4(group_size, self.symmetric, act_order)
        raise ValueError("Baton reads symmetric float8, int4 by group or channel, and float4 in groups of 32")


class _Group(Fields):
    """Some modules, and their scheme. Its activations' part is ignored, as the weights do not depend on it."""

    targets: _Targets
    format: _Format | None = None
    weights: _Weights | None = None

    @model_validator(mode="after")
    def _check_is_supported(self) -> Self:
        if self.weights and "Embedding" in self.targets:
            raise ValueError("Baton does not support quantized embeddings")
        if self.weights and self.format == "dense":
            raise ValueError("Baton reads only weights that were saved compressed")
        return self


class CompressedTensorsConfig(LibraryConfig):
    """Groups of modules, each with a scheme of its own."""

    sparsity_config: Annotated[dict[str, Any] | None, AfterValidator(_check_is_dense)] = None
    moe_sparsity_config: Annotated[dict[str, Any] | None, AfterValidator(_check_is_evenly_pruned)] = None
    transform_config: Annotated[Any, unsupported("transforms")] = None
    format: Literal[_Format, "mixed-precision"] = "dense"
    config_groups: dict[str, _Group] = Field(default_factory=dict)
    ignore: _Targets = ()

    @model_validator(mode="after")
    def _check_is_compressed(self) -> Self:
        if self.format == "dense" and any(group.weights for group in self.config_groups.values()):
            raise ValueError("its format is 'dense', and Baton reads only weights that were saved compressed")
        return self

    def methods_for(self, names: Names) -> Sequence[QuantizedMethod]:
        """As in the library, a module's own name counts first, then regular expressions in order, then its class."""
        matching = [name for name in names if name in self._groups_by_target]
        matching += [target for target in self._regex_targets if _matches(target, names)]
        group = self._groups_by_target.get(matching[0] if matching else _LINEAR)
        return [group.weights.method()] if group and group.weights else []

    def skips(self, names: Names) -> bool:
        return any(target == _LINEAR or _matches(target, names) for target in self.ignore)

    @functools.cached_property
    def _groups_by_target(self) -> dict[str, _Group]:
        return {target: group for group in self.config_groups.values() for target in group.targets}

    @functools.cached_property
    def _regex_targets(self) -> list[str]:
        return sorted(target for target in self._groups_by_target if target.startswith(_REGEX))


def _matches(target: str, names: Names) -> bool:
    if target.startswith(_REGEX):
        return any(re.match(target.removeprefix(_REGEX), name) for name in names)
    return target in names
