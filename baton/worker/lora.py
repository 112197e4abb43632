"""A worker's LoRA flags, checked against the model and the files."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import torch

from baton.settings import EngineSettings
from baton.worker.adapter_service import AdapterLoader, Source
from model_engine.lora.adapter import read_adapter
from model_engine.lora.files import AdapterFolder
from model_engine.lora.matrix import RANK_BLOCK
from model_engine.lora.peft_config import read_peft_config
from model_engine.lora.weights import AdapterWeights, LoraConfig
from model_engine.models.config import ModelShape, NativeConfig
from model_engine.runners.base import Runner
from model_engine.runners.distributed import LeaderRunner
from serving_core.errors import InvalidAdapter, SetupError

_SLOTS_FOR_A_DIR = 8


def lora_config_of(settings: EngineSettings, model: ModelShape, dtype: torch.dtype) -> LoraConfig | None:
    """None for a worker that has no adapters, and can get none."""
    modules = settings.adapter_paths()
    if not modules and settings.lora_dir is None:
        return None
    if not isinstance(model, NativeConfig):
        raise SetupError(
            f"This {model.model_type!r} model runs through transformers' code, which takes no LoRA adapters. "
            "Leave --lora-modules and --lora-dir out."
        )
    settings.check_adapter_folders()
    ranks = [RANK_BLOCK]
    for name, path in modules.items():
        with _naming_module(name, path):
            ranks.append(read_peft_config(AdapterFolder(path)).max_rank)
    num_slots = settings.max_loras or len(modules) + (_SLOTS_FOR_A_DIR if settings.lora_dir else 0)
    return LoraConfig(model, num_slots, settings.max_lora_rank or max(ranks), dtype)


def check_modules(settings: EngineSettings, config: LoraConfig | None) -> dict[str, Source]:
    """Read each of --lora-modules, so that a bad one is refused before the model is loaded."""
    sources = {}
    for name, path in settings.adapter_paths().items():
        assert config
        folder = AdapterFolder(path)
        with _naming_module(name, path):
            sources[name] = Source(folder, read_adapter(folder, config.model, config.max_rank).digest)
    return sources


def make_loader(
    settings: EngineSettings, modules: dict[str, Source], weights: AdapterWeights, runner: Runner
) -> AdapterLoader:
    """`weights` are rank 0's. Only that rank reads an adapter's weights, and it sends the others their parts."""
    config = weights.config
    read = functools.partial(read_adapter, model=config.model, max_rank=config.max_rank)
    write = functools.partial(runner.write_adapter, weights) if isinstance(runner, LeaderRunner) else weights.write
    return AdapterLoader(modules, settings.lora_dir, read, write)


@contextlib.contextmanager
def _naming_module(name: str, path: Path) -> Iterator[None]:
    try:
        yield
    except InvalidAdapter as error:
        raise SetupError(f"--lora-modules {name}={path} cannot be used. {error}") from None
