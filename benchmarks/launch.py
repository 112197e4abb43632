"""`baton up` for the benchmarks, and a model for those that measure all but the model."""

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import httpx
import psutil


@contextlib.contextmanager
def serving(model: Path | str, *flags: str) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    command = [sys.executable, "-m", "baton", "up", str(model), "--port=0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (url := next((line.split()[-1] for line in server.stdout or [] if line.startswith("Ready")), None)):
                raise RuntimeError(f"`baton up {' '.join(flags)}` did not start.")
            limits = httpx.Limits(max_connections=None)
            with httpx.Client(base_url=url, timeout=180, limits=limits, trust_env=False) as client:
                yield client, psutil.Process(server.pid)
        finally:
            server.terminate()


@contextlib.contextmanager
def tiny_model() -> Iterator[Path]:
    """A config alone, for --load-format dummy."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    with tempfile.TemporaryDirectory() as folder:
        config = {"model_type": "llama", "vocab_size": 512, "max_position_embeddings": 8192}
        (Path(folder) / "config.json").write_text(json.dumps(config | sizes))
        yield Path(folder)
