"""Puts a model on its device, with its kernels and a KV pool that fits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from baton.hardware.gpu_memory import fit_on_gpu, out_of_memory
from baton.hardware.host_memory import pool_blocks, spare_after
from baton.launch import progress
from baton.settings import EngineSettings
from baton.worker import kernel_cache
from kv_transfer.offload import OffloadStore
from model_engine.distributed import ALONE, Group
from model_engine.kernels.choose import choose_cpu_kernels, choose_gpu_kernels, explain_choice
from model_engine.kv_cache.cpu import CpuKVCache
from model_engine.kv_cache.gpu import GpuKVCache
from model_engine.kv_cache.spec import BlockShape
from model_engine.loading.checkpoint import Weights, WeightSource
from model_engine.loading.digest import WeightsDigest
from model_engine.loading.download import stored_bytes
from model_engine.loading.dummy import DummyWeights
from model_engine.loading.gpu_reader import GpuWeights
from model_engine.loading.progress import no_report
from model_engine.models.config import ModelShape, NativeConfig
from model_engine.runners.base import Runner
from model_engine.runners.cpu import CpuRunner
from model_engine.runners.gpu.cuda_graphs import cuda_recorder
from model_engine.runners.gpu.runner import GpuRunner
from serving_core.errors import SetupError
from serving_core.fingerprint import DEFAULT_ARITHMETIC
from serving_core.kv.block_hash import blocks_for
from serving_core.scheduling.config import SchedulerConfig


@dataclass(frozen=True)
class EngineConfig:
    folder: Path
    settings: EngineSettings
    hf_config: Any
    model_config: ModelShape
    shape: BlockShape  # of this rank's part of a block
    scheduler_config: SchedulerConfig
    max_model_len: int
    group: Group = ALONE

    @property
    def weights_dtype(self) -> torch.dtype:
        return self.hf_config.dtype if self.hf_config.dtype in (torch.float16, torch.float32) else torch.bfloat16

    @property
    def whole_shape(self) -> BlockShape:
        return replace(self.shape, layers=self.model_config.layers, kv_heads=self.model_config.kv_heads)

    @property
    def int8(self) -> bool:
        return self.settings.quantize == "int8"

    def weight_bytes(self, computed_as: torch.dtype, *, converted: bool = False) -> int:
        """transformers holds weights in the type that it computes in, as do kernels that have `converted` them."""
        if isinstance(self.model_config, NativeConfig):
            held_as = torch.int8 if self.int8 else computed_as if converted else self.weights_dtype
            return self.model_config.weights * held_as.itemsize // self.group.shard.parallel_config.ranks
        stored = 0 if self.settings.load_format == "dummy" else stored_bytes(self.folder)
        return stored // self.weights_dtype.itemsize * computed_as.itemsize

    @property
    def most_blocks(self) -> int:
        """That running requests could ever hold."""
        return self.scheduler_config.batch_size * blocks_for(self.max_model_len, self.scheduler_config.block_size)


@dataclass(frozen=True)
class Loaded:
    runner: Runner
    blocks: int
    kernels: str
    kernels_reason: str
    kv_layout: str
    weights_digest: str
    arithmetic: str = DEFAULT_ARITHMETIC
    tier: OffloadStore | None = None


def sixteen_bits(config: Any, device: str) -> torch.dtype:
    """A GPU computes in this type too, and a model trained in bfloat16 can overflow float16."""
    return torch.bfloat16 if device == "cuda" and config.dtype != torch.float16 else torch.float16


def load(plan: EngineConfig, threads: int, spare_bytes: int) -> Loaded:
    settings = plan.settings
    if settings.kernels == "triton" or (settings.device == "cuda" and settings.kernels != "reference"):
        kernel_cache.ensure_writable()
    if settings.device == "cuda":
        return _load_on_device(plan, torch.device("cuda", 0), None)
    if settings.load_format == "dummy":  # no files told their size beforehand
        spare_bytes = spare_after(spare_bytes, plan.weight_bytes(torch.float32))
    elif not isinstance(plan.model_config, NativeConfig):  # they told only that of the stored type
        spare_bytes = spare_after(spare_bytes, plan.weight_bytes(torch.float32) - plan.weight_bytes(plan.weights_dtype))
    blocks = plan.group.all_reduce_min(pool_blocks(settings, plan.shape.size_bytes, plan.most_blocks, spare_bytes))
    if settings.kernels == "triton":
        return _load_on_device(plan, torch.device("cpu"), blocks)
    kernels = choose_cpu_kernels(settings.kernels, threads, int8=plan.int8, kv_dtype=plan.shape.dtype)
    if settings.deterministic and kernels.name == "reference":
        raise SetupError("This CPU lacks AVX2, FMA or F16C, and plain PyTorch cannot be --deterministic. Leave it out.")
    cache = CpuKVCache(plan.shape, blocks)
    weights, digest = _open_weights(plan, kernels.device)
    runner = CpuRunner(plan.hf_config, weights, kernels, cache, plan.scheduler_config, plan.max_model_len, plan.group)
    return Loaded(runner, blocks, kernels.name, explain_choice(settings.kernels, kernels), cache.layout, digest())


def _load_on_device(plan: EngineConfig, device: torch.device, blocks: int | None) -> Loaded:
    """Without `blocks`, the pool is sized by measuring the GPU."""
    with out_of_memory("for this process to start", "End another program on it"):
        dtype = sixteen_bits(plan.hf_config, device.type) if plan.shape.dtype == torch.int8 else plan.shape.dtype
        settings, budget = plan.settings, plan.scheduler_config.batch_tokens
        kernels = choose_gpu_kernels(
            settings.kernels, device, plan.shape, dtype, budget, int8=plan.int8, deterministic=settings.deterministic
        )
        weights, digest = _open_weights(plan, device)
        cache = GpuKVCache(plan.shape, blocks or 1, device)
        if device.type == "cuda":
            torch.cuda.synchronize()  # the runner's streams do not wait for the default one
    # The reference kernels read results on the host in mid-step, which a graph cannot do. So may transformers.
    capturable = plan.settings.kernels != "reference" and isinstance(plan.model_config, NativeConfig)
    graphs = device.type == "cuda" and capturable and plan.settings.cuda_graphs == "on"

    def build() -> GpuRunner:
        recorder = cuda_recorder if graphs else None
        return GpuRunner(
            plan.hf_config, weights, kernels, cache, plan.scheduler_config, plan.max_model_len, recorder, plan.group
        )

    if blocks:
        runner = build()
    else:
        runner, blocks = fit_on_gpu(
            build,
            plan.settings,
            weight_bytes=plan.weight_bytes(kernels.dtype, converted=plan.settings.kernels != "reference"),
            block_bytes=plan.shape.size_bytes,
            most_blocks=plan.most_blocks,
            agree=plan.group.all_reduce_min,
        )
    name = kernels.name + (" with CUDA graphs" if graphs else "")
    return Loaded(runner, blocks, name, kernels.reason(), cache.layout, digest(), kernels.arithmetic)


def _open_weights(plan: EngineConfig, device: torch.device) -> tuple[WeightSource, Callable[[], str]]:
    """The weights, and a function to call for their digest once they are loaded."""
    report = progress.report if plan.group.shard.rank == 0 else no_report
    if plan.settings.load_format == "dummy":
        dummy = DummyWeights(plan.weights_dtype, device, report)
        return dummy, lambda: dummy.digest
    digest = WeightsDigest(plan.folder, report)  # first, so that it also vouches for the headers
    for_device_runner = device.type == "cuda" or plan.settings.kernels == "triton"
    weights = GpuWeights(plan.folder, device, report) if for_device_runner else Weights(plan.folder, report)
    return weights, digest.confirmed
