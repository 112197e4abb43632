"""What a runner asks of a model, and the choice of the code that runs it."""

from typing import Any, Protocol

from torch import Tensor

from model_engine.distributed import Group
from model_engine.kernels.interface import Kernels
from model_engine.kv_cache.spec import PagedKV
from model_engine.loading.checkpoint import WeightSource
from model_engine.models.config import NativeConfig, model_shape_of
from model_engine.models.decoder import Decoder
from model_engine.models.rope import rope_tables
from model_engine.runners.batch import Batch


class Model(Protocol):
    def forward(self, rows: int, wanted: int | None = None) -> None:
        """Compute the batch into the cache. If `wanted` is given, logits will be asked of only so many leading rows."""

    def logits(self, samples: int) -> Tensor:
        """[samples, vocab], for the batch's `sample_rows`. They last until the next call."""

    def last_logits(self, samples: int) -> Tensor: ...


def build_model(
    config: Any,
    weights: WeightSource,
    kernels: Kernels[Any],
    batch: Batch,
    cache: PagedKV,
    positions: int,
    group: Group,
) -> Model:
    if isinstance(arch := model_shape_of(config), NativeConfig):
        return Decoder(
            arch, weights, rope_tables(config, arch.head_dim, positions, kernels.device), kernels, batch, cache, group
        )
    from model_engine.models.transformers_backend import (
        TransformersModel,  # transformers' modelling code takes seconds to import
    )

    return TransformersModel(config, arch, weights, kernels, batch, cache, positions)
