"""`baton up` for the benchmarks, and models for those that measure all but the model."""

import contextlib
import json
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
import psutil

from baton.cli.tuning.trial_cluster import trial_cluster
from baton.settings import DEFAULT_MODEL
from model_engine.loading.download import locate

CONTEXT = 131072


class Redis:
    def __init__(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port, self._password = probe.getsockname()[1], secrets.token_hex(8)
        self.url = f"redis://:{self._password}@127.0.0.1:{self._port}"
        self.start()

    def start(self) -> None:
        settings = ["--bind", "127.0.0.1", "--port", str(self._port), "--requirepass", self._password, "--save", ""]
        self.process = subprocess.Popen(
            ["redis-server", *settings, "--dbfilename", "none.rdb"], stdout=subprocess.DEVNULL
        )

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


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


@contextlib.contextmanager
def real_tokenizer_model() -> Iterator[Path]:
    """The default model's tokenizer on one tiny layer, for --load-format dummy."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = {"model_type": "llama", "vocab_size": 49152, "max_position_embeddings": CONTEXT, "eos_token_id": 2}
    with tempfile.TemporaryDirectory() as folder:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(locate(DEFAULT_MODEL) / name, folder)
        (Path(folder) / "config.json").write_text(json.dumps(config | sizes))
        yield Path(folder)


@contextlib.contextmanager
def serving_from(script: str, model: Path | str, *flags: str) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    """A proxy, and a worker that is `script unified ...`, which changes what it likes and then calls Baton's `main`."""
    redis = Redis()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    commands = [["-m", "baton", "proxy", f"--port={port}"], [script, "unified", str(model), "--quiet", *flags]]
    processes = [psutil.Popen([sys.executable, *command, f"--redis={redis.url}"]) for command in commands]
    limits = httpx.Limits(max_connections=None)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=180, limits=limits, trust_env=False) as client:
            while not _is_ready(client):
                if any(process.poll() is not None for process in processes):
                    sys.exit("The proxy or the worker has exited.")
                time.sleep(0.2)
            yield client, processes[0]
    finally:
        for process in processes:
            process.terminate()
            process.wait()
        redis.stop()


def _is_ready(client: httpx.Client) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False
