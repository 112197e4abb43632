"""Builds an engine from settings. This is the slow part of a worker's start, and the first to import torch."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping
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
from model_engine.kv_cache.cpu import BlockShape
from model_engine.loading.checkpoint import read_config, read_text_model
from model_engine.loading.dummy import dummy_text_model
from model_engine.models.config import TransformersConfig, model_shape_of
from model_engine.runners.distributed import LeadingRunner
from serving_core import fingerprint
from serving_core.errors import SetupError
from serving_core.kv.block_hash import blocks_for
from serving_core.kv.block_pool import BlockPool
from serving_core.kv.offload_pool import OffloadPool
from serving_core.logits.grammar import Grammars
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc.convert import capacity_of
from serving_core.scheduling.ngram_proposer import NgramProposer
from serving_core.scheduling.outputs import SchedulerConfig
from serving_core.scheduling.scheduler import Scheduler

# Mixed tokens: about the rows at which the linear layers turn from being bound by memory to being bound by arithmetic.
_CPU_BATCH_TOKENS, _CPU_BATCH_SIZE, _MIXED_TOKENS_A_THREAD = 256, 128, 32
_GPU_BATCH_TOKENS, _GPU_BATCH_SIZE, _GPU_MIXED_TOKENS = 4096, 256, 256
_GPU_TRIAL_TOKENS = 1024
_GAIN_OF_RUNNING_AHEAD = 0.2  # a guess at the host's share of a step


@dataclass(frozen=True)
class WorkerParts:
    engine: Engine
    text_model: pb.TextModel
    info: pb.WorkerInfo  # the fields that follow from the model; the worker adds who and where it is
    mixed_tokens: dict[str, int | None]  # by role
    shape: BlockShape  # of a whole block
    piece_blocks: int  # the most in one piece of a transfer, whichever ranks carry it
    calibrate: Callable[[], None]  # once the other ranks take steps
    tier: OffloadStore | None = None


def load_shard(plan: EngineConfig, threads: int, spare_bytes: int) -> Loaded:
    """`settings.device` is "cpu" or "cuda". `spare_bytes` is the host memory that is left for a pool there."""
    torch.set_num_threads(threads)
    settings, group = plan.settings, plan.group
    shared = ["device", "kernels", "transport", "load_format", "kv_dtype", "block_size", "cuda_graphs"]
    shared += ["quantize", "kv_offload_gb", "deterministic"]
    terms = {name: getattr(settings, name) for name in shared} | dataclasses.asdict(plan.arch)
    terms |= {
        "tp": group.shard.degree.tp,
        "max_model_len": plan.max_model_len,
        "max_num_seqs": plan.limits.max_num_seqs,
    }
    _check_alike(group, terms | {"max_batch_tokens": plan.limits.batch_tokens})
    medium = open_medium(plan, spare_bytes)
    loaded = load(plan, threads, spare_bytes - memory_bytes(plan))
    _check_alike(group, {"weights": loaded.weights_digest, "arithmetic": loaded.arithmetic})
    return (
        dataclasses.replace(loaded, tier=OffloadStore(medium, loaded.runner.pieces, plan.shape.size_bytes))
        if medium
        else loaded
    )


def assemble(
    folder: Path, role: Role, settings: EngineSettings, threads: int, spare_bytes: int, company: RankGroup | None = None
) -> WorkerParts:
    """On rank 0."""
    company = company or RankGroup()
    read = dummy_text_model if settings.load_format == "dummy" else read_text_model
    plan = resolve_config(folder, role, settings, threads, company.group)
    text_model = read(folder, plan.config, trust_remote_code=settings.trust_remote_code)
    loaded = load_shard(plan, threads, spare_bytes)
    runner = LeadingRunner(loaded.runner, [line.steps for line in company.lines]) if company.lines else loaded.runner
    info = pb.WorkerInfo(
        fingerprint=fingerprint.make_fingerprint(
            weights=loaded.weights_digest,
            config=dataclasses.asdict(plan.arch),
            tokenizer=hashlib.sha256(text_model.SerializeToString(deterministic=True)).hexdigest()[:32],
            kv_dtype=str(plan.shape.dtype).removeprefix("torch."),
            kv_layout=loaded.kv_layout,
            block_size=settings.block_size,
            arithmetic=loaded.arithmetic,
            quantisation=settings.quantize,
        ),
        device=torch.cuda.get_device_name() if settings.device == "cuda" else "cpu",
        kernels=loaded.kernels + (" within transformers' model" if isinstance(plan.arch, TransformersConfig) else ""),
        kernels_reason=loaded.kernels_reason,
        vocab_size=plan.arch.vocab_size,
        max_model_len=plan.max_model_len,
        block_size=settings.block_size,
        blocks_total=loaded.blocks,
        tp=company.group.shard.degree.tp,
        pp=company.group.shard.degree.pp,
    )
    step_blocks = blocks_for(plan.limits.batch_tokens, settings.block_size)
    pool = OffloadPool(loaded.blocks, places_for(plan), step_blocks) if loaded.tier else BlockPool(loaded.blocks)
    scheduler = Scheduler(pool, plan.limits)
    grammars = Grammars(text_model, plan.arch.vocab_size)
    engine = Engine(scheduler, runner, capacity_of(info), fingerprint.digest(info.fingerprint), grammars)
    if settings.speculate == "ngram":
        scheduler.proposer = NgramProposer(engine.step_stats.fit.last_model, _GAIN_OF_RUNNING_AHEAD * runner.runs_ahead)
    mixed_tokens = {each: _mixed_tokens(each, settings, threads) for each in get_args(Role)}
    whole = plan.whole_shape

    def calibrate() -> None:
        if settings.device != "cuda" and settings.kernels == "triton":  # the interpreter would take minutes
            engine.step_stats.watches = False
        else:
            tokens = _GPU_TRIAL_TOKENS if settings.device == "cuda" else _MIXED_TOKENS_A_THREAD
            engine.step_stats.calibrate(runner, plan.limits, plan.max_model_len, tokens)

    most_blocks = max(1, runner.pieces.most_blocks * plan.shape.size_bytes // whole.size_bytes)
    return WorkerParts(engine, text_model, info, mixed_tokens, whole, most_blocks, calibrate, loaded.tier)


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
    arch = model_shape_of(config)
    if isinstance(arch, TransformersConfig) and group.shard.degree.ranks > 1:
        raise SetupError(
            f"This {arch.model_type!r} model runs through transformers' code, which has one rank a worker."
        )
    if isinstance(arch, TransformersConfig) and settings.quantize != "none":
        raise SetupError(
            f"This {arch.model_type!r} model runs through transformers' code, which --quantize cannot change."
        )
    if isinstance(arch, TransformersConfig) and settings.deterministic:
        raise SetupError(
            f"This {arch.model_type!r} model runs through transformers' code, whose sums change with the batch. "
            "Leave --deterministic out."
        )
    if settings.deterministic or not on_gpu:
        group = group.in_rank_order()
    group.shard.degree.check(arch.layers, arch.heads, arch.kv_heads)
    max_model_len = settings.max_model_len or arch.max_positions
    if max_model_len > arch.max_positions:
        raise SetupError(f"--max-model-len is {max_model_len}, but this model goes to {arch.max_positions}. Lower it.")
    kv_dtype = (
        sixteen_bits(config, settings.device) if settings.kv_dtype == "auto" else getattr(torch, settings.kv_dtype)
    )
    batch_tokens = settings.max_batch_tokens or (_GPU_BATCH_TOKENS if on_gpu else _CPU_BATCH_TOKENS)
    limits = SchedulerConfig(
        block_size=settings.block_size,
        batch_tokens=batch_tokens,
        batch_size=settings.max_batch_size or (_GPU_BATCH_SIZE if on_gpu else _CPU_BATCH_SIZE),
        mixed_tokens=batch_tokens,
        waiting=settings.max_waiting,
        hold_s=settings.hold_timeout,
        stages=min(settings.pipeline_batches or group.shard.degree.pp, group.shard.degree.pp),
    ).with_mixed_tokens(_mixed_tokens(role, settings, threads))
    cut = group.shard.cut(arch.layers, arch.kv_heads)
    shape = BlockShape(len(cut.layers), len(cut.heads), arch.head_dim, settings.block_size, kv_dtype)
    return EngineConfig(folder, settings, config, arch, shape, limits, max_model_len, group)


def _mixed_tokens(role: Role, settings: EngineSettings, threads: int) -> int | None:
    """None: as many as the gap target allows."""
    smooth = _GPU_MIXED_TOKENS if settings.device == "cuda" else _MIXED_TOKENS_A_THREAD * threads
    return settings.max_mixed_tokens or (None if role == "unified" else smooth)
