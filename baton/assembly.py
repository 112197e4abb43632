"""Builds an engine from settings. This is the slow part of a worker's start, and the first to import torch."""

import dataclasses
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import torch

from baton.loading import Blueprint, load
from baton.settings import EngineSettings, Role
from model_engine.architecture import Foreign, outline_of
from model_engine.checkpoint import read_config, read_text_model
from model_engine.dummy import dummy_text_model
from model_engine.engine import Engine
from model_engine.kv_cache import BlockShape
from serving_core import fingerprint
from serving_core.block_pool import BlockPool
from serving_core.errors import SetupError
from serving_core.grammar import Grammars
from serving_core.messages import baton_pb2 as pb
from serving_core.messages.convert import capacity_of
from serving_core.scheduler import Scheduler
from serving_core.step import Limits

# Mixed tokens: about the rows at which the linear layers turn from being bound by memory to being bound by arithmetic.
_CPU_BATCH_TOKENS, _CPU_BATCH_SIZE, _MIXED_TOKENS_A_THREAD = 256, 128, 32
_GPU_BATCH_TOKENS, _GPU_BATCH_SIZE, _GPU_MIXED_TOKENS = 4096, 256, 256
_GPU_TRIAL_TOKENS = 1024


@dataclass(frozen=True)
class Assembly:
    engine: Engine
    text_model: pb.TextModel
    info: pb.WorkerInfo  # the fields that follow from the model; the worker adds who and where it is
    mixed_tokens: dict[str, int]  # by role
    block_bytes: int


def assemble(folder: Path, role: Role, settings: EngineSettings, threads: int, spare_bytes: int) -> Assembly:
    """`settings.device` is "cpu" or "cuda". `spare_bytes` is the host memory that is left for a pool there."""
    torch.set_num_threads(threads)
    plan = draw_up(folder, role, settings, threads)
    read = dummy_text_model if settings.load_format == "dummy" else read_text_model
    text_model = read(folder, plan.config, trust_remote_code=settings.trust_remote_code)
    loaded = load(plan, threads, spare_bytes)
    info = pb.WorkerInfo(
        fingerprint=fingerprint.make_fingerprint(
            weights=loaded.weights_digest,
            config=dataclasses.asdict(plan.arch),
            tokenizer=hashlib.sha256(text_model.SerializeToString(deterministic=True)).hexdigest()[:32],
            kv_dtype=str(plan.shape.dtype).removeprefix("torch."),
            kv_layout=loaded.kv_layout,
            block_size=settings.block_size,
        ),
        device=torch.cuda.get_device_name() if settings.device == "cuda" else "cpu",
        kernels=loaded.kernels + (" within transformers' model" if isinstance(plan.arch, Foreign) else ""),
        kernels_reason=loaded.kernels_reason,
        vocab_size=plan.arch.vocab_size,
        max_model_len=plan.max_model_len,
        block_size=settings.block_size,
        blocks_total=loaded.blocks,
    )
    scheduler = Scheduler(BlockPool(loaded.blocks), plan.limits)
    grammars = Grammars(text_model, plan.arch.vocab_size)
    engine = Engine(scheduler, loaded.runner, capacity_of(info), fingerprint.digest(info.fingerprint), grammars)
    if settings.device == "cuda" or settings.kernels != "triton":  # the interpreter would take minutes
        tokens = _GPU_TRIAL_TOKENS if settings.device == "cuda" else _MIXED_TOKENS_A_THREAD
        engine.vitals.calibrate(loaded.runner, plan.limits, plan.max_model_len, tokens)
    mixed_tokens = {each: _mixed_tokens(each, settings, threads, plan.limits.batch_tokens) for each in get_args(Role)}
    return Assembly(engine, text_model, info, mixed_tokens, plan.shape.size_bytes)


def draw_up(folder: Path, role: Role, settings: EngineSettings, threads: int) -> Blueprint:
    """Fill in every default that depends on the model or the device."""
    config, on_gpu = read_config(folder, trust_remote_code=settings.trust_remote_code), settings.device == "cuda"
    arch = outline_of(config)
    max_model_len = settings.max_model_len or arch.max_positions
    if max_model_len > arch.max_positions:
        raise SetupError(f"--max-model-len is {max_model_len}, but this model goes to {arch.max_positions}. Lower it.")
    if settings.kv_dtype != "auto":
        kv_dtype = getattr(torch, settings.kv_dtype)
    else:  # a GPU computes in this type too, and a model trained in bfloat16 can overflow float16
        kv_dtype = torch.bfloat16 if on_gpu and config.dtype != torch.float16 else torch.float16
    batch_tokens = settings.max_batch_tokens or (_GPU_BATCH_TOKENS if on_gpu else _CPU_BATCH_TOKENS)
    limits = Limits(
        block_size=settings.block_size,
        batch_tokens=batch_tokens,
        batch_size=settings.max_batch_size or (_GPU_BATCH_SIZE if on_gpu else _CPU_BATCH_SIZE),
        mixed_tokens=_mixed_tokens(role, settings, threads, batch_tokens),
        waiting=settings.max_waiting,
        hold_s=settings.hold_timeout,
    )
    shape = BlockShape(arch.layers, arch.kv_heads, arch.head_dim, settings.block_size, kv_dtype)
    return Blueprint(folder, settings, config, arch, shape, limits, max_model_len)


def _mixed_tokens(role: Role, settings: EngineSettings, threads: int, batch_tokens: int) -> int:
    smooth = _GPU_MIXED_TOKENS if settings.device == "cuda" else _MIXED_TOKENS_A_THREAD * threads
    return settings.max_mixed_tokens or (batch_tokens if role == "unified" else smooth)
