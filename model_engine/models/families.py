"""The model families that Baton's own code runs, each by how it differs from Llama."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    qkv_bias: bool = False  # whatever the config says, and none on the output
    head_norms: bool = False  # each query and key head is normalised before RoPE
    output_norms: bool = False  # so is what attention and the MLP add to the residual
    norm_offset: float = 0.0  # added to every norm's weights
    scaled_embeddings: bool = False  # by the square root of their width
    windows: bool = True  # it honours the config's sliding window
    experts_at: str = "mlp"  # the names in its checkpoints
    expert_parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")


FAMILIES = {
    "llama": Family(windows=False),
    "mistral": Family(),
    "mixtral": Family(experts_at="block_sparse_moe", expert_parts=("w1", "w3", "w2")),
    "qwen2": Family(qkv_bias=True),
    "qwen3": Family(head_norms=True),
    "qwen3_moe": Family(head_norms=True),
    "gemma3_text": Family(head_norms=True, output_norms=True, norm_offset=1.0, scaled_embeddings=True),
}
