"""Reads PEFT's adapter_config.json. A setting that Baton does not implement, or does not know, is refused by name."""

import functools
import json
import math
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from model_engine.lora.files import AdapterFolder
from serving_core.errors import InvalidAdapter

CONFIG_FILE = "adapter_config.json"

_MAX_CONFIG_BYTES = 4 << 20
# They have no effect once an adapter has been trained, or only together with a setting that is refused.
_IGNORED = (
    "astra_config",
    "auto_mapping",
    "base_model_name_or_path",
    "corda_config",
    "ensure_weight_tying",
    "eva_config",
    "inference_mode",
    "loftq_config",
    "lora_dropout",
    "lora_ga_config",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
)
# The others, such as PiSSA, OLoRA and LoftQ, also change the base model's weights.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "nora")

# A large model can have a pattern for each module, and each is tried on all. The cache of `re` has room for only 512.
_compile = functools.lru_cache(maxsize=4096)(re.compile)

Rank = Annotated[int, Field(ge=1)]


class PeftConfig(BaseModel):
    """The settings that are implemented, with PEFT's names, defaults and rules."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True)

    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM"] | None = None
    bias: Literal["none"] = "none"
    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None
    init_lora_weights: bool | str = True

    @property
    def max_rank(self) -> int:
        return max([self.r, *self.rank_pattern.values()])

    def rank_of(self, module: str) -> int:
        return next((rank for key, rank in self.rank_pattern.items() if _ends_with(key, module)), self.r)

    def scale_of(self, module: str) -> float:
        alpha = next((alpha for key, alpha in self.alpha_pattern.items() if _ends_with(key, module)), self.lora_alpha)
        rank = self.rank_of(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str, layer: int) -> bool:
        """Whether PEFT would put an adapter on this module."""
        if self.exclude_modules and _is_named(self.exclude_modules, module):
            return False
        if self.target_modules is None or self.target_modules == "all-linear":
            return True
        if not _is_named(self.target_modules, module):
            return False
        if isinstance(self.target_modules, str) or module in self.target_modules:
            return True
        layers = self.layers_to_transform
        if isinstance(layers, int):
            return layer == layers
        return not layers or layer in layers


def read_peft_config(folder: AdapterFolder) -> PeftConfig:
    try:
        fields = json.loads(folder.read(CONFIG_FILE, _MAX_CONFIG_BYTES).tobytes())
    except (ValueError, RecursionError) as error:
        raise InvalidAdapter(f"{CONFIG_FILE} is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise InvalidAdapter(f"{CONFIG_FILE} is not a JSON object.")
    try:
        config = PeftConfig.model_validate({name: value for name, value in fields.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        raise InvalidAdapter(f"{_setting(name, fields.get(name))}. {first['msg']}.") from None
    if config.init_lora_weights not in _PLAIN_INITS:
        raise InvalidAdapter(
            f"{_setting('init_lora_weights', config.init_lora_weights)}, which may change the base model too. "
            "Have PEFT save it as plain LoRA, with path_initial_model_for_weight_conversion."
        )
    for name, value in fields.items():
        if value and name not in PeftConfig.model_fields and name not in _IGNORED:
            raise InvalidAdapter(f"{_setting(name, value)}, which Baton does not implement. Merge the adapter instead.")
    return config


def _setting(name: str, value: Any) -> str:
    return f"In {CONFIG_FILE}, {name[:100]} is {json.dumps(value)[:100]}"


def _is_named(names: list[str] | str, module: str) -> bool:
    """One string is a regular expression. A list has whole names, or their last parts."""
    if isinstance(names, str):
        return _matches(names, names, module)
    return any(module == name or module.endswith(f".{name}") for name in names)


def _ends_with(pattern: str, module: str) -> bool:
    return _matches(pattern, rf"(.*\.)?({pattern})", module)


def _matches(as_written: str, pattern: str, module: str) -> bool:
    try:
        return _compile(pattern).fullmatch(module) is not None
    except re.error as error:
        raise InvalidAdapter(f"In {CONFIG_FILE}, {as_written[:100]!r} is no regular expression: {error.msg}.") from None
