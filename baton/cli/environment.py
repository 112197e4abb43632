"""Reads the BATON_ variables before any command does, so that none is ignored in silence."""

import difflib
import re
from collections.abc import Collection, MutableMapping

from serving_core.errors import SetupError

_PREFIX = "BATON_"
_WITHOUT_A_FLAG = ("BATON_VECTOR_SHAPE",)
_ALIKE = 0.8  # by difflib's ratio: a slip of a letter or two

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


def settle_variables(environment: MutableMapping[str, str], known: Collection[str]) -> list[str]:
    """Make `environment` ready for the commands, which read the variables in `known`.

    A variable that was meant as a setting and is none is an error. Those that resemble no setting may be a script's
    own, such as BATON_VERSION, and are returned.
    """
    _take_vllm_key(environment)
    unknown = []
    for name, value in sorted(environment.items()):
        if not name.upper().startswith(_PREFIX) or not value or _SERVICE_NAME.fullmatch(name):
            continue
        if name.endswith("_PORT") and _SERVICE_PORT.fullmatch(value):
            del environment[name]
        elif name not in known and name not in _WITHOUT_A_FLAG:
            meant = _meant_by(name, known)
            if meant:
                raise SetupError(f"{name} is set, but Baton has no such setting. Use {meant}, or unset it.")
            unknown.append(name)
    return unknown


def _take_vllm_key(environment: MutableMapping[str, str]) -> None:
    key = environment.get("VLLM_API_KEY", "").strip()
    if not key or environment.get("BATON_API_KEY", "").strip():
        return
    if len(key.split()) > 1:
        raise SetupError("VLLM_API_KEY has a space in it, and holds one key. For several, use BATON_API_KEY.")
    environment["BATON_API_KEY"] = key


def _meant_by(name: str, known: Collection[str]) -> str | None:
    setting = name.upper().replace("-", "_").removeprefix(_PREFIX)
    settings = {each.removeprefix(_PREFIX): each for each in known} | _VLLM_NAMES
    closest = difflib.get_close_matches(setting, settings, n=1, cutoff=_ALIKE)
    if closest:
        return settings[closest[0]]
    letters = sorted(setting)  # in a short name, two swapped letters are too much for the ratio
    return next((meant for each, meant in settings.items() if sorted(each) == letters), None)
