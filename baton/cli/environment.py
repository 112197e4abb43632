"""Reads the BATON_ variables before any command does, so that none is ignored in silence."""

import difflib
import re
from collections.abc import Collection, MutableMapping

from serving_core.errors import SetupError

_PREFIX = "BATON_"
_WITHOUT_A_FLAG = ("BATON_VECTOR_SHAPE",)
_SIMILARITY_CUTOFF = 0.8  # by difflib's ratio, this is a typo of a letter or two

# Kubernetes describes each Service to every pod of its namespace, such as `baton` in BATON_SERVICE_HOST and BATON_PORT.
_SERVICE_NAME = re.compile(r"BATON(_\w+)?_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)")
_SERVICE_PORT = re.compile(r"(tcp|udp|sctp)://.*")

_PARALLELISM = (
    "BATON_{0} on a worker, or BATON_PREFILL_{0}, BATON_DECODE_{0} and BATON_UNIFIED_{0} for `up` and Compose"
)
_VLLM_NAMES = {
    "TENSOR_PARALLEL_SIZE": _PARALLELISM.format("TP"),
    "PIPELINE_PARALLEL_SIZE": _PARALLELISM.format("PP"),
    "DATA_PARALLEL_SIZE": "BATON_PREFILL, BATON_DECODE and BATON_UNIFIED",
    "GPU_MEMORY_UTILIZATION": "BATON_GPU_MEMORY_FRACTION",
    "MAX_NUM_SEQS": "BATON_MAX_BATCH_SIZE",
    "MAX_NUM_BATCHED_TOKENS": "BATON_MAX_BATCH_TOKENS",
    "NUM_GPU_BLOCKS_OVERRIDE": "BATON_KV_BLOCKS",
    "KV_CACHE_DTYPE": "BATON_KV_DTYPE",
    "DTYPE": "BATON_KV_DTYPE",
    "QUANTIZATION": "BATON_QUANTIZE",
    "ENFORCE_EAGER": "BATON_CUDA_GRAPHS=off",
}


def prepare_variables(environment: MutableMapping[str, str], known: Collection[str]) -> list[str]:
    """Make `environment` ready for the commands, which read the variables in `known`. Returns the unknown ones.

    An unknown variable that resembles a setting is an error. Any other may be a script's own, such as BATON_VERSION.
    """
    _take_vllm_key(environment)
    unknown = []
    for name, value in sorted(environment.items()):
        if not name.upper().startswith(_PREFIX) or not value or _SERVICE_NAME.fullmatch(name):
            continue
        if name.endswith("_PORT") and _SERVICE_PORT.fullmatch(value):
            del environment[name]
        elif name not in known and name not in _WITHOUT_A_FLAG:
            suggestion = _suggest_variable(name, known)
            if suggestion:
                raise SetupError(f"{name} is set, but Baton has no such setting. Use {suggestion}, or unset it.")
            unknown.append(name)
    return unknown


def _take_vllm_key(environment: MutableMapping[str, str]) -> None:
    key = environment.get("VLLM_API_KEY", "").strip()
    if not key or environment.get("BATON_API_KEY", "").strip():
        return
    if len(key.split()) > 1:
        raise SetupError("VLLM_API_KEY has a space in it, and holds one key. For several, use BATON_API_KEY.")
    environment["BATON_API_KEY"] = key


def _suggest_variable(name: str, known: Collection[str]) -> str | None:
    """What to use in place of a misspelt variable, or of one that is named after a flag of vLLM."""
    given = name.upper().replace("-", "_").removeprefix(_PREFIX)
    suggestions = {variable.removeprefix(_PREFIX): variable for variable in known} | _VLLM_NAMES
    closest = difflib.get_close_matches(given, suggestions, n=1, cutoff=_SIMILARITY_CUTOFF)
    if closest:
        return suggestions[closest[0]]
    # In a short name, two swapped letters are too much for the ratio.
    for setting, suggestion in suggestions.items():
        if sorted(setting) == sorted(given):
            return suggestion
    return None
