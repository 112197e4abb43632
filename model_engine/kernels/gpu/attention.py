"""A model's attention: which kernel takes which rows of a step, as timed on the card."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from model_engine.kernels.gpu.attention_trials import Trials
from model_engine.kernels.gpu.card import Gpu
from model_engine.kernels.gpu.cudnn import CudnnAttention
from model_engine.kernels.gpu.decode_attention import TritonDecodes
from model_engine.kernels.gpu.flash import FlashAttention
from model_engine.kernels.gpu.prompt_attention import PromptAttention, TritonPrompts
from model_engine.kernels.gpu.softmax import AttentionTile
from model_engine.kernels.gpu.tuner import Tuner
from model_engine.kv_cache.spec import BlockShape, PagedKV
from model_engine.runners.gpu.batch import GpuBatch

_FEW_DECODES = 8  # up to which a step waits for attention's latency, and not for its bytes
_LARGE_SHARED_BYTES = 150_000


@dataclass(frozen=True)
class Libraries:
    """Those that could take prompts, if they prove quicker than Triton."""

    flash: FlashAttention | None = None
    cudnn: CudnnAttention | None = None
    note: str = ""  # why one is missing


NO_LIBRARIES = Libraries()


@dataclass(frozen=True)
class Attention:
    """The kernels that were chosen for one shape of heads."""

    few_decodes: TritonDecodes
    many_decodes: TritonDecodes
    padded_prompts: TritonPrompts  # a library's launch depends on each prompt's length, so it cannot be in a graph
    prompts: PromptAttention
    long_prompts: CudnnAttention | None
    arrivals: Tensor

    def attend(self, qkv: Tensor, batch: GpuBatch, cache: PagedKV, layer: int, out: Tensor, window: int | None) -> None:
        if batch.launch_shape.decodes:
            kernel = self.few_decodes if batch.launch_shape.decodes <= _FEW_DECODES else self.many_decodes
            kernel.decodes(qkv, batch, cache, layer, out, window, self.arrivals)
        if batch.launch_shape.prompts:
            self._for_prompts(batch, window).prompts(qkv, batch, cache, layer, out, window)

    def describe_prompts(self) -> str:
        usual = "Triton" if self.prompts is self.padded_prompts else self.prompts
        if self.long_prompts:
            return f"long chunks go through cuDNN and other prompts through {usual}"
        return f"prompts go through {usual}"

    def _for_prompts(self, batch: GpuBatch, window: int | None) -> PromptAttention:
        if batch.launch_shape.padded:
            return self.padded_prompts
        if self.long_prompts and self.long_prompts.takes(batch, window):
            return self.long_prompts
        return self.prompts


def choose_attention(
    trials: Trials, max_num_seqs: int, gpu: Gpu, tuner: Tuner, libraries: Libraries, *, deterministic: bool
) -> Attention:
    prompt_tiles, decode_tiles = tiles_for(trials.shape, trials.dtype, gpu, deterministic=deterministic)
    prompt_kernels = [TritonPrompts(tile, deterministic) for tile in prompt_tiles]
    decode_kernels = [TritonDecodes(tile, deterministic) for tile in decode_tiles]
    baseline, heads = prompt_kernels[0], f"{trials.name}{', deterministic' * deterministic}"

    few = tuner.choose(f"few decodes of {heads}", decode_kernels, lambda: trials.of_decodes(baseline, many=False))
    many = tuner.choose(f"many decodes of {heads}", decode_kernels, lambda: trials.of_decodes(baseline, many=True))
    task = f"{trials.budget} prompt tokens of {heads}"

    def quickest(candidates: Sequence[PromptAttention]) -> PromptAttention:
        return tuner.choose(task, candidates, lambda: trials.of_prompts(baseline))

    own = quickest(prompt_kernels)
    assert isinstance(own, TritonPrompts)
    prompts = quickest([libraries.flash, own]) if libraries.flash else own
    cudnn = libraries.cudnn
    cudnn_wins = cudnn is not None and quickest([cudnn, prompts]) is cudnn
    arrivals = torch.zeros(max_num_seqs, trials.shape.kv_heads, dtype=torch.int32, device=trials.device)
    return Attention(few, many, own, prompts, cudnn if cudnn_wins else None, arrivals)


def tiles_for(
    shape: BlockShape, dtype: torch.dtype, gpu: Gpu, *, deterministic: bool
) -> tuple[list[AttentionTile], list[AttentionTile]]:
    """The candidates for prompts, and for decodes. The tests compile them, and check that they fit the card.

    The softmax rescales at each tile of keys, so in deterministic mode all have as many keys as the first for prompts.
    The last for decodes is that very tile, in case a narrower one's tensor core instructions round differently.
    """
    prompts = _prompt_tiles(shape, dtype, gpu, deterministic)
    first = prompts[0]
    if dtype == torch.float32 or (deterministic and shape.dtype == torch.int8 and gpu.fewest_rows_for_int8 > 16):
        return prompts, prompts
    keys = first.keys if deterministic or shape.head_dim > 128 else 64
    decodes = [AttentionTile(16, keys, 4, 3), AttentionTile(16, keys, 4, 5)]
    if deterministic:
        return [tile for tile in prompts if tile.keys == keys], [*decodes, replace(first, stages=3)]
    return prompts, [*decodes, AttentionTile(16, keys // 2, 2, 5)]


def _prompt_tiles(shape: BlockShape, dtype: torch.dtype, gpu: Gpu, deterministic: bool) -> list[AttentionTile]:
    is_wide = shape.head_dim > 128
    if dtype == torch.float32:  # no tensor cores
        return [AttentionTile(16, 16 if is_wide else 32, 4, 1)]
    if shape.dtype == torch.int8:  # its keys and values pass through registers
        return [AttentionTile(64, 32, 8, 3)]
    if gpu.shared_bytes < _LARGE_SHARED_BYTES:
        return [AttentionTile(64, 32, 8 if is_wide else 4, 3)]
    if is_wide:
        return [AttentionTile(64, 32, 8, 5)]
    if deterministic and gpu.capability < 90:  # keys and values pass through registers, beside two sets of sums
        return [AttentionTile(128, 32, 8, 5), AttentionTile(64, 32, 4, 3)]
    return [AttentionTile(128, 64, 8, 5), AttentionTile(64, 64, 4, 3), AttentionTile(128, 128, 8, 3)]
