"""Builds an engine from settings. This is the slow part of a worker's start, and the first to import torch."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import torch

from baton.settings import EngineSettings, Role
from baton.worker.load_model import EngineConfig, Loaded, load, sixteen_bits
from baton.worker.offloading import memory_bytes, open_medium, places_for
from baton.worker.ranks.rendezvous import RankGroup
from kv_transfer.offload import OffloadStore
from model_engine.distributed import ALONE, Group
from model_engine.engine import Engine
from model_engine.kv_cache.spec import BlockShape
from model_engine.loading.checkpoint import read_config, read_text_model
from model_engine.loading.dummy import dummy_text_model
from model_engine.models.config import TransformersConfig, model_shape_of
from model_engine.runners.base import Runner
from model_engine.runners.distributed import LeaderRunner
from model_engine.step_stats import StepStats
from serving_core import fingerprint
from serving_core.errors import SetupError
from serving_core.kv.block_hash import blocks_for
from serving_core.kv.block_pool import BlockPool
from serving_core.kv.offload_pool import OffloadPool
from serving_core.logits.grammar import GrammarCompiler
from serving_core.rpc import baton_pb2 as pb
from serving_core.scheduling.config import SchedulerConfig
from serving_core.scheduling.ngram_proposer import NgramProposer
from serving_core.scheduling.scheduler import Scheduler
from serving_core.validation import Capacity

# Mixed tokens: about the rows at which the linear layers turn from being bound by memory to being bound by arithmetic.
_CPU_BATCH_TOKENS, _CPU_BATCH_SIZE, _MIXED_TOKENS_A_THREAD = 256, 128, 32
_GPU_BATCH_TOKENS, _GPU_BATCH_SIZE, _GPU_MIXED_TOKENS = 4096, 256, 256
_GPU_TRIAL_TOKENS = 1024
_GAIN_OF_RUNNING_AHEAD = 0.2  # a guess at the host's share of a step


@dataclass(frozen=True)
class WorkerParts:
    """A loaded model, and the engine that steps it."""

    config: EngineConfig
    loaded: Loaded  # rank 0's part of the model
    runner: Runner  # runs a step on every rank
    engine: Engine
    text_model: pb.TextModel
    fingerprint: Mapping[str, str]
    mixed_tokens: Mapping[str, int | None]  # by role

    @property
    def blocks_per_batch(self) -> int:
        """The most whole blocks in one batch of a transfer, whichever ranks carry it."""
        batch_bytes = self.runner.kv_buffers.max_batch_blocks * self.config.shape.size_bytes
        return max(1, batch_bytes // self.config.whole_shape.size_bytes)

    def calibrate(self) -> None:
        """Time a few steps. The other ranks must be ready to run them."""
        config = self.config
        if _is_interpreted(config.settings):
            return  # it would take minutes
        tokens = _GPU_TRIAL_TOKENS if config.settings.device == "cuda" else _MIXED_TOKENS_A_THREAD
        self.engine.step_stats.calibrate(self.runner, config.scheduler_config, config.max_model_len, tokens)


def load_shard(plan: EngineConfig, threads: int, spare_bytes: int) -> Loaded:
    """`settings.device` is "cpu" or "cuda". `spare_bytes` is the host memory that is left for a pool there."""
    torch.set_num_threads(threads)
    settings, group = plan.settings, plan.group
    shared = ["device", "kernels", "transport", "load_format", "kv_dtype", "block_size", "cuda_graphs"]
    shared += ["quantize", "kv_offload_gb", "deterministic"]
    terms = {name: getattr(settings, name) for name in shared} | dataclasses.asdict(plan.model_config)
    terms |= {
        "tp": group.shard.parallel_config.tp,
        "max_model_len": plan.max_model_len,
        "max_num_seqs": plan.scheduler_config.max_num_seqs,
    }
    _check_alike(group, terms | {"max_batch_tokens": plan.scheduler_config.batch_tokens})
    medium = open_medium(plan, spare_bytes)
    loaded = load(plan, threads, spare_bytes - memory_bytes(plan))
    _check_alike(group, {"weights": loaded.weights_digest, "arithmetic": loaded.arithmetic})
    return (
        dataclasses.replace(loaded, tier=OffloadStore(medium, loaded.runner.kv_buffers, plan.shape.size_bytes))
        if medium
        else loaded
    )


def build_engine(
    folder: Path,
    role: Role,
    settings: EngineSettings,
    threads: int,
    spare_bytes: int,
    ranks: RankGroup | None = None,
    device_lock: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> WorkerParts:
    """Load the model on rank 0, and put a scheduler and an engine around it."""
    ranks = ranks or RankGroup()
    config = resolve_config(folder, role, settings, threads, ranks.group)
    read = dummy_text_model if settings.load_format == "dummy" else read_text_model
    text_model = read(folder, config.hf_config, trust_remote_code=settings.trust_remote_code)
    loaded = load_shard(config, threads, spare_bytes)
    runner = loaded.runner
    if ranks.lines:
        runner = LeaderRunner(runner, [sockets.steps for sockets in ranks.lines])

    model_fingerprint = _make_fingerprint(config, loaded, text_model)
    step_stats = StepStats()
    engine = Engine(
        _make_scheduler(config, loaded, step_stats, runs_ahead=runner.runs_ahead),
        runner,
        Capacity(config.model_config.vocab_size, config.max_model_len, loaded.blocks * settings.block_size),
        fingerprint.digest(model_fingerprint),
        GrammarCompiler(text_model, config.model_config.vocab_size),
        step_stats,
        detect_hangs=not _is_interpreted(settings),
        device_lock=device_lock,
    )
    mixed_tokens = {each: _mixed_tokens(each, settings, threads) for each in get_args(Role)}
    return WorkerParts(config, loaded, runner, engine, text_model, model_fingerprint, mixed_tokens)


def _make_fingerprint(config: EngineConfig, loaded: Loaded, text_model: pb.TextModel) -> Mapping[str, str]:
    return fingerprint.make_fingerprint(
        weights=loaded.weights_digest,
        config=dataclasses.asdict(config.model_config),
        tokenizer=hashlib.sha256(text_model.SerializeToString(deterministic=True)).hexdigest()[:32],
        kv_dtype=str(config.shape.dtype).removeprefix("torch."),
        kv_layout=loaded.kv_layout,
        block_size=config.settings.block_size,
        arithmetic=loaded.arithmetic,
        quantisation=config.settings.quantize,
    )


def _make_scheduler(config: EngineConfig, loaded: Loaded, step_stats: StepStats, *, runs_ahead: bool) -> Scheduler:
    pool = BlockPool(loaded.blocks)
    if loaded.tier:
        step_blocks = blocks_for(config.scheduler_config.batch_tokens, config.settings.block_size)
        pool = OffloadPool(loaded.blocks, places_for(config), step_blocks)
    step_time = step_stats.fit.last_model
    proposer = None
    if config.settings.speculate == "ngram":
        proposer = NgramProposer(step_time, _GAIN_OF_RUNNING_AHEAD if runs_ahead else 0.0)
    return Scheduler(pool, config.scheduler_config, step_time, proposer)


def _is_interpreted(settings: EngineSettings) -> bool:
    """Whether Triton's interpreter runs the GPU kernels on the CPU."""
    return settings.device != "cuda" and settings.kernels == "triton"


def _check_alike(group: Group, terms: Mapping[str, object]) -> None:
    first, *others = map(json.loads, group.exchange(json.dumps({k: str(v) for k, v in terms.items()}).encode()))
    for rank, other in enumerate(others, 1):
        if difference := fingerprint.mismatch(first, other):
            raise SetupError(f"Rank {rank} differs from rank 0: its {difference}. Give all the same model and flags.")


def resolve_config(
    folder: Path, role: Role, settings: EngineSettings, threads: int, group: Group = ALONE
) -> EngineConfig:
    """Fill in every default that depends on the model or the device."""
    config, on_gpu = read_config(folder, trust_remote_code=settings.trust_remote_code), settings.device == "cuda"
    model_config = model_shape_of(config)
    if isinstance(model_config, TransformersConfig) and group.shard.parallel_config.ranks > 1:
        raise SetupError(
            f"This {model_config.model_type!r} model runs through transformers' code, which has one rank a worker."
        )
    if isinstance(model_config, TransformersConfig) and settings.quantize != "none":
        raise SetupError(
            f"This {model_config.model_type!r} model runs through transformers' code, which --quantize cannot change."
        )
    if isinstance(model_config, TransformersConfig) and settings.deterministic:
        raise SetupError(
            f"This {model_config.model_type!r} model runs through transformers' code, whose sums change "
            "with the batch. Leave --deterministic out."
        )
    if settings.deterministic or not on_gpu:
        group = group.in_rank_order()
    group.shard.parallel_config.check(model_config.layers, model_config.heads, model_config.kv_heads)
    max_model_len = settings.max_model_len or model_config.max_positions
    if max_model_len > model_config.max_positions:
        raise SetupError(
            f"--max-model-len is {max_model_len}, but this model goes to {model_config.max_positions}. Lower it."
        )
    kv_dtype = (
        sixteen_bits(config, settings.device) if settings.kv_dtype == "auto" else getattr(torch, settings.kv_dtype)
    )
    batch_tokens = settings.max_batch_tokens or (_GPU_BATCH_TOKENS if on_gpu else _CPU_BATCH_TOKENS)
    scheduler_config = SchedulerConfig(
        block_size=settings.block_size,
        batch_tokens=batch_tokens,
        batch_size=settings.max_batch_size or (_GPU_BATCH_SIZE if on_gpu else _CPU_BATCH_SIZE),
        mixed_tokens=batch_tokens,
        max_waiting=settings.max_waiting,
        hold_s=settings.hold_timeout,
        stages=min(settings.pipeline_batches or group.shard.parallel_config.pp, group.shard.parallel_config.pp),
    ).with_mixed_tokens(_mixed_tokens(role, settings, threads))
    cut = group.shard.kv_slice(model_config.layers, model_config.kv_heads)
    shape = BlockShape(len(cut.layers), len(cut.heads), model_config.head_dim, settings.block_size, kv_dtype)
    return EngineConfig(folder, settings, config, model_config, shape, scheduler_config, max_model_len, group)


def _mixed_tokens(role: Role, settings: EngineSettings, threads: int) -> int | None:
    """None: as many as the gap target allows."""
    smooth = _GPU_MIXED_TOKENS if settings.device == "cuda" else _MIXED_TOKENS_A_THREAD * threads
    return settings.max_mixed_tokens or (None if role == "unified" else smooth)
