"""Builds an engine from settings. This is the slow part of a worker's start, and the first to import torch."""

import dataclasses
import hashlib
from dataclasses import dataclass
from pathlib import Path

import torch

from baton.settings import EngineSettings, Role
from baton.sizing import pool_blocks
from model_engine.checkpoint import Weights, read_config, read_text_model
from model_engine.engine import Engine
from model_engine.kernels.choose import choose_kernels
from model_engine.kv_cache import BlockShape, KVCache
from model_engine.llama import Architecture
from model_engine.model_files import weights_digest
from model_engine.runner import ModelRunner
from serving_core import fingerprint
from serving_core.block_pool import BlockPool
from serving_core.errors import SetupError
from serving_core.messages import baton_pb2 as pb
from serving_core.messages.convert import capacity_of
from serving_core.scheduler import Limits, Scheduler

_MIXED_TOKENS_A_THREAD = 32  # enough rows for the linear layers to be bound by arithmetic, not by memory


@dataclass(frozen=True)
class Assembly:
    engine: Engine
    text_model: pb.TextModel
    info: pb.WorkerInfo  # the fields that follow from the model; the worker adds who and where it is


def assemble(folder: Path, role: Role, settings: EngineSettings, threads: int, spare_bytes: int) -> Assembly:
    torch.set_num_threads(threads)
    config = read_config(folder)
    arch = Architecture.of(config)
    max_model_len = settings.max_model_len or arch.max_positions
    if max_model_len > arch.max_positions:
        raise SetupError(f"--max-model-len is {max_model_len}, but this model goes to {arch.max_positions}. Lower it.")
    kv_dtype = "float16" if settings.kv_dtype == "auto" else settings.kv_dtype
    shape = BlockShape(arch.layers, arch.kv_heads, arch.head_dim, settings.block_size, getattr(torch, kv_dtype))
    blocks = pool_blocks(settings, shape.size_bytes, max_model_len, spare_bytes)
    mixed_tokens = _MIXED_TOKENS_A_THREAD * threads if role == "decode" else settings.max_batch_tokens
    limits = Limits(
        block_size=settings.block_size,
        batch_tokens=settings.max_batch_tokens,
        batch_size=settings.max_batch_size,
        mixed_tokens=settings.max_mixed_tokens or mixed_tokens,
        waiting=settings.max_waiting,
        hold_s=settings.hold_timeout,
    )
    text_model = read_text_model(folder, config)
    kernels = choose_kernels(settings.kernels, threads)
    runner = ModelRunner(config, Weights(folder), kernels, KVCache(shape, blocks), limits, max_model_len)
    info = pb.WorkerInfo(
        fingerprint=fingerprint.make_fingerprint(
            weights=weights_digest(folder),
            config=dataclasses.asdict(arch),
            tokenizer=hashlib.sha256(text_model.SerializeToString(deterministic=True)).hexdigest()[:32],
            kv_dtype=kv_dtype,
            block_size=settings.block_size,
        ),
        kernels=kernels.name,
        vocab_size=arch.vocab_size,
        max_model_len=max_model_len,
        block_size=settings.block_size,
        blocks_total=blocks,
    )
    scheduler = Scheduler(BlockPool(blocks), limits)
    return Assembly(
        Engine(scheduler, runner, capacity_of(info), fingerprint.digest(info.fingerprint)), text_model, info
    )
