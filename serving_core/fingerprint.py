"""What two workers must agree on before one may use the other's KV."""

from collections.abc import Mapping

from serving_core.kv.block_hash import hash_fields

PROTOCOL = "5"  # raise it when a message's meaning, the layout of a block's bytes or the arithmetic changes
DEFAULT_ARITHMETIC = "default"  # of all kernels but those that --deterministic asks for on a GPU

Fingerprint = Mapping[str, str]


def make_fingerprint(
    *,
    weights: str,
    config: Mapping[str, object],
    tokenizer: str,
    kv_dtype: str,
    kv_layout: str,
    block_size: int,
    arithmetic: str = DEFAULT_ARITHMETIC,
    quantisation: str = "none",
) -> Fingerprint:
    return {
        "protocol": PROTOCOL,
        "weights": weights,
        "quantisation": quantisation,
        **{f"config.{name}": str(value) for name, value in config.items()},
        "tokenizer": tokenizer,
        "arithmetic": arithmetic,
        "kv_dtype": kv_dtype,
        "kv_layout": kv_layout,
        "block_size": str(block_size),
    }


def digest(fingerprint: Fingerprint) -> bytes:
    return hash_fields(**{name: fingerprint[name].encode() for name in sorted(fingerprint)})


def mismatch(ours: Fingerprint, theirs: Fingerprint) -> str | None:
    """Each field that differs, with both values; None if the two may pair."""
    differences = [
        f"{name} is {theirs.get(name)!r}, expected {ours.get(name)!r}"
        for name in sorted({*ours, *theirs})
        if ours.get(name) != theirs.get(name)
    ]
    return "; ".join(differences) or None
