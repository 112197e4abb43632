"""`baton up` for the benchmarks, and a model for those that measure all but the model."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import httpx
import psutil

from baton.tuner.trial_cluster import trial_cluster


@contextlib.contextmanager
def serving(model: Path | str, *flags: str) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    with (
        trial_cluster(str(model), flags) as cluster,
        httpx.Client(
            base_url=cluster.url, timeout=180, limits=httpx.Limits(max_connections=None), trust_env=False
        ) as client,
    ):
        yield client, psutil.Process(cluster.pid)


@contextlib.contextmanager
def tiny_model() -> Iterator[Path]:
    """A config alone, for --load-format dummy."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    with tempfile.TemporaryDirectory() as folder:
        config = {"model_type": "llama", "vocab_size": 512, "max_position_embeddings": 8192}
        (Path(folder) / "config.json").write_text(json.dumps(config | sizes))
        yield Path(folder)
