"""The servers that can take part: the peers at several step budgets, and Baton's layouts."""

import os
import shlex
import sys
from pathlib import Path

from compare.install import LLAMA_CPP_PYTHON_VERSION, MODEL, VLLM_VERSION, Peers, model_folder
from harness.server_process import BATON_READY_TEXT, VLLM_ON_LOOPBACK, Server, clean_environment

# A number in a name is a step budget in tokens. A small one shortens the gaps in running streams,
# and slows prompts down, so each peer is raced at several and its best figure counts.
LLAMA_FLAGS = {
    "llama": [],
    "llama-64": ["--batch-size", "64", "--ubatch-size", "64"],
    "llama-q4": [],
}
VLLM_FLAGS = {
    "vllm": [],
    "vllm-64": ["--max-num-batched-tokens=64", "--max-num-seqs=64"],
    "vllm-32": ["--max-num-batched-tokens=32", "--max-num-seqs=32"],
}
BATON_FLAGS = {
    "baton-split": ["--prefill=1", "--decode=1"],
    "baton-split-always": ["--prefill=1", "--decode=1", "--split=always"],
    "baton-unified": ["--unified=1"],
    "baton-unified-256": ["--unified=1", "--max-mixed-tokens=256"],
    "baton-unified-q4": ["--unified=1"],
}
SERVER_NAMES = [*LLAMA_FLAGS, *VLLM_FLAGS, *BATON_FLAGS]


def is_baton(name: str) -> bool:
    return name in BATON_FLAGS


def is_four_bit(name: str) -> bool:
    return name.endswith("-q4")


def server_named(name: str, peers: Peers, vllm_kv_gib: int) -> Server:
    """Raises `InstallError` for a peer or a four-bit model that is not installed."""
    if is_baton(name) and not is_four_bit(name):
        return _baton(BATON_FLAGS[name], MODEL)
    peers.check_installed()
    if is_baton(name):
        return _baton([*BATON_FLAGS[name], f"--served-model-name={MODEL}"], str(peers.four_bit_model))
    if name in VLLM_FLAGS:
        return _vllm(VLLM_FLAGS[name], peers, vllm_kv_gib)
    return _llama(LLAMA_FLAGS[name], peers, peers.q4_gguf if is_four_bit(name) else peers.gguf)


def memory_needed_gib(name: str, vllm_kv_gib: int) -> float:
    """Roughly, once the server's KV cache is full."""
    if name in VLLM_FLAGS:
        return 2.5 + vllm_kv_gib
    if "--prefill=1" in BATON_FLAGS.get(name, []):
        return 4.5  # two workers
    return 2.25


def describe_machine() -> str:
    return f"{len(os.sched_getaffinity(0))} cores of {_cpu_info('model name')}"


def _baton(layout_flags: list[str], model: str) -> Server:
    # By default a pool takes a share of the free memory, which the other servers have changed.
    flags = [*layout_flags, "--kv-blocks=4096"]
    command = [sys.executable, "-m", "baton", "up", model, "--device=cpu", *flags]
    setting = shlex.join(["baton", "up", Path(model).name, *flags])
    return Server(command, clean_environment(), setting, BATON_READY_TEXT)


def _llama(budget_flags: list[str], peers: Peers, gguf: Path) -> Server:
    threads = len(os.sched_getaffinity(0))
    flags = ["--threads", str(threads), "--parallel", "32", "--ctx-size", "65536", *budget_flags]
    command = [str(peers.llama_server), "--model", str(gguf), "--host", "127.0.0.1", *flags]
    version = f"from llama-cpp-python {LLAMA_CPP_PYTHON_VERSION}"
    return Server(command, clean_environment(), f"llama-server --model {gguf.name} {shlex.join(flags)} ({version})")


def _vllm(budget_flags: list[str], peers: Peers, kv_gib: int) -> Server:
    programs = peers.vllm_env / "bin"
    cores = sorted(os.sched_getaffinity(0))
    env = clean_environment() | VLLM_ON_LOOPBACK
    env.pop("PYTHONPATH", None)
    env["PATH"] = os.pathsep.join([str(programs), env["PATH"]])  # its compiler looks for ninja there
    env["LD_PRELOAD"] = str(peers.vllm_env / "lib" / "libiomp5.so")  # Intel's OpenMP
    env["VLLM_CPU_OMP_THREADS_BIND"] = ",".join(map(str, cores))
    env["VLLM_CPU_KVCACHE_SPACE"] = str(kv_gib)
    env["HF_HUB_OFFLINE"] = "1"
    env["DO_NOT_TRACK"] = "1"

    flags = [f"--dtype={_vllm_dtype()}", "--max-model-len=4096", *budget_flags]
    command = [str(programs / "vllm"), "serve", str(model_folder()), *flags]
    command += [f"--served-model-name={MODEL}", "--host=127.0.0.1"]
    setting = f"VLLM_CPU_KVCACHE_SPACE={kv_gib} vllm serve {shlex.join(flags)}"
    return Server(command, env, f"{setting} (version {VLLM_VERSION})")


def _vllm_dtype() -> str:
    """The type in which vLLM runs a batch faster on this CPU."""
    features = _cpu_info("flags").split()
    if "avx512_bf16" in features or "amx_bf16" in features:
        return "bfloat16"
    return "float32"


def _cpu_info(field: str) -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        name, _, value = line.partition(":")
        if name.strip() == field:
            return value.strip()
    return "unknown"
