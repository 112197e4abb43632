"""Tries the kernels and each transport on this machine, with real workers of a small random model."""

import asyncio
import importlib.util
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx

from baton.cli.doctor.findings import Finding, failure
from baton.cli.doctor.links import check_link
from baton.cli.tuning.trial_cluster import TrialCluster, trial_cluster
from baton.credentials import read_cluster_auth
from baton.settings import ClusterSettings
from serving_core.errors import SetupError
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc.channels import Channels

_CONFIG = {
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 1024,
    "dtype": "float16",
}
_FLAGS = ["--load-format=dummy", "--block-size=256", "--kv-blocks=512", "--max-batch-tokens=256", "--max-batch-size=4"]
_ASK = {"prompt": [(7 * n) % 256 for n in range(300)], "max_tokens": 4, "temperature": 0, "ignore_eos": True}
_TOLERANCE = 0.05  # of a logprob. A wrong kernel is off by about 1.


def try_workers(transport: str, gpus: int) -> Iterator[Finding]:
    flags, tried = [*_FLAGS, f"--device={'cuda' if gpus else 'cpu'}"], None
    with tempfile.TemporaryDirectory() as model:
        (Path(model) / "config.json").write_text(json.dumps(_CONFIG))
        for name in _transports(transport, gpus):
            subject = f"Transport {name}" + " (Gloo, on a CPU)" * (name == "nccl" and not gpus)
            if transport == "auto" and (obstacle := _obstacle(subject, name, gpus)):
                yield obstacle
                continue
            try:
                with trial_cluster(model, [*flags, "--split=always", f"--transport={name}"]) as cluster:
                    workers, reply = _call(cluster, "/cluster")["workers"], _call(cluster, "/v1/completions", _ASK)
                    yield asyncio.run(_measure(subject, cluster, workers, reply["baton"]))
                    tried = tried or (workers[0], _scores(cluster))
            except SetupError as error:
                yield failure(subject, error)
        try:
            if tried:
                with trial_cluster(model, [*flags, "--unified=1", "--kernels=reference", "--transport=tcp"]) as cluster:
                    yield _compare(*tried, _scores(cluster))
        except SetupError as error:
            yield failure("Kernels", error)


def _transports(asked: str, gpus: int) -> list[str]:
    """On a GPU, `auto` is tried in place of `ipc`: it uses that where it can, and otherwise tells why not."""
    if asked != "auto":
        return [asked]
    return ["tcp", "auto" if gpus else "ipc", "ucx", "nccl"]


def _obstacle(subject: str, transport: str, gpus: int) -> Finding | None:
    if transport == "ipc" and sys.platform != "linux":
        return Finding(subject, "note", "It needs Linux.", "Use tcp, which is the default on a CPU.")
    if transport == "ucx" and not importlib.util.find_spec("ucxx"):
        mend = f"It is for RDMA between GPU machines. In the checkout run: {sys.executable} -m pip install '.[ucx]'"
        return Finding(subject, "note", "It is not installed.", mend)
    if transport == "nccl" and gpus == 1:
        return Finding(subject, "note", "It needs a GPU for each worker.", "On one GPU, use auto.")
    return None


async def _measure(subject: str, cluster: TrialCluster, workers: list[Any], route: dict[str, Any]) -> Finding:
    if not route["transferred_tokens"] or route["recomputed_tokens"]:
        mend = "Run `baton up` with this --transport to see the workers' warnings, or use another."
        return Finding(subject, "FAIL", "The workers started, but a hand-off failed.", mend)
    fields = ("id", "address", "transport", "block_bytes", "block_size")
    decode, prefill = (
        pb.WorkerInfo(**{name: each[name] for name in fields}) for each in sorted(workers, key=lambda w: w["role"])
    )
    channels = Channels(read_cluster_auth(ClusterSettings(cluster.secret), serves=False))
    try:
        return await check_link(subject, prefill, decode, channels, judge_speed=False)
    finally:
        await channels.close()


def _compare(worker: dict[str, Any], scores: list[float], reference: list[float]) -> Finding:
    name, error = worker["kernels"], max(abs(a - b) for a, b in zip(scores, reference, strict=True))
    if error > _TOLERANCE:
        text = f"The {name} kernels' logprobs are {error:.2g} off plain PyTorch's."
        return Finding("Kernels", "FAIL", text, "Use --kernels reference, and report this machine's details.")
    if name == "reference":
        text = "This CPU lacks AVX2, FMA or F16C, so plain PyTorch runs, which is slower."
        return Finding("Kernels", "note", text, "On a virtual machine, pass the host's CPU type through.")
    return Finding("Kernels", "ok", f"{name}, on {worker['device']}: logprobs within {error:.1g} of plain PyTorch's.")


def _scores(cluster: TrialCluster) -> list[float]:
    reply = _call(cluster, "/v1/completions", _ASK | {"max_tokens": 0, "echo": True, "logprobs": 0})
    return list(reply["choices"][0]["logprobs"]["token_logprobs"][1:])


def _call(cluster: TrialCluster, path: str, body: dict[str, Any] | None = None) -> Any:
    try:
        method = "POST" if body else "GET"
        reply = httpx.request(method, cluster.url + path, json=body, timeout=300, trust_env=False).json()
    except httpx.HTTPError as error:
        reply = {"error": {"message": str(error)}}
    if "error" in reply:
        raise SetupError(f"A trial request failed: {reply['error']['message']} Try --kernels reference.")
    return reply
