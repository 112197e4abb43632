"""The model families that Baton's own code runs, each described by how it differs from Llama."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    """What a `model_type` implies, beyond what its config says. The defaults are Llama's, but for `windows`."""

    qkv_bias: bool = False  # q, k and v have biases whatever the config says, and o_proj has none
    head_norms: bool = False  # each query and key head is normalised before RoPE
    output_norms: bool = False  # what attention and the MLP add to the residual is normalised first
    norm_offset: float = 0.0  # added to every norm's weights
    scaled_embeddings: bool = False  # embeddings are multiplied by the square root of their width
    windows: bool = True  # it honours the config's sliding window
    # The names in its checkpoints: the module with the experts, and an expert's gate, up and down.
    moe_module: str = "mlp"
    expert_projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")


FAMILIES = {
    "llama": Family(windows=False),
    "mistral": Family(),
    "mixtral": Family(moe_module="block_sparse_moe", expert_projections=("w1", "w3", "w2")),
    "qwen2": Family(qkv_bias=True),
    "qwen3": Family(head_norms=True),
    "qwen3_moe": Family(head_norms=True),
    "gemma3_text": Family(head_norms=True, output_norms=True, norm_offset=1.0, scaled_embeddings=True),
}
