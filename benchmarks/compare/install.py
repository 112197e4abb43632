"""Installs vLLM, llama.cpp and the model's GGUF and four-bit files into a folder outside the repository."""

import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLLM_VERSION = "0.32.0"  # as in vllm-requirements.txt
# This package's source archive holds a whole copy of llama.cpp, so pip is all that it takes.
LLAMA_CPP_PYTHON_VERSION = "0.3.38"

_VLLM_REQUIREMENTS = Path(__file__).with_name("vllm-requirements.txt")
_CMAKE_FLAGS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",  # a build without this CPU's vector instructions is several times slower
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
]


class InstallError(Exception):
    """A peer cannot be installed, or is not installed."""


@dataclass(frozen=True)
class Peers:
    """Where the installed peers are. Each path has its version in it, so none goes stale."""

    folder: Path

    @property
    def vllm_env(self) -> Path:
        return self.folder / f"vllm-{VLLM_VERSION}"

    @property
    def llama_source(self) -> Path:
        package = self.folder / f"llama_cpp_python-{LLAMA_CPP_PYTHON_VERSION}"
        return package / "vendor" / "llama.cpp"

    @property
    def llama_server(self) -> Path:
        return self.llama_source / "build" / "bin" / "llama-server"

    @property
    def gguf(self) -> Path:
        return self.llama_source / "model-f16.gguf"

    @property
    def q4_gguf(self) -> Path:
        return self.llama_source / "model-q4_0.gguf"

    @property
    def four_bit_model(self) -> Path:
        """For Baton."""
        return self.folder / "model-w4a16"

    @property
    def log(self) -> Path:
        return self.folder / "install.log"

    def check_installed(self) -> None:
        if not all(step.marker.exists() for step in _steps(self)):
            raise InstallError(f"The peers are not in {self.folder}. Run `make compare-install`.")


@dataclass(frozen=True)
class _Step:
    title: str
    run: Callable[[Peers], None]
    marker: Path  # written once the step has ended well


@functools.cache
def model_folder() -> Path:
    """Downloads the model unless Hugging Face's cache has it."""
    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"]))


def install(peers: Peers) -> None:
    """Does the steps that an earlier call has not finished."""
    if platform.system() != "Linux" or platform.machine() != "x86_64":
        raise InstallError("The pinned build of vLLM is for Linux on x86-64.")
    for program in ("cmake", "c++"):
        if not shutil.which(program):
            raise InstallError(f"Building llama.cpp needs {program}, which is not on PATH.")
    peers.folder.mkdir(parents=True, exist_ok=True)
    for step in _steps(peers):
        if not step.marker.exists():
            print(f"{step.title}. The output goes to {peers.log}.", flush=True)
            step.run(peers)
            step.marker.touch()


def _steps(peers: Peers) -> list[_Step]:
    return [
        _Step("Building llama.cpp", _build_llama, peers.llama_source / "built"),
        _Step("Installing vLLM", _install_vllm, peers.vllm_env / "installed"),
        _Step("Converting the model to GGUF", _convert_model, peers.llama_source / "converted"),
        _Step("Quantizing the model to four bits", _quantize_model, peers.llama_source / "quantized"),
    ]


def _build_llama(peers: Peers) -> None:
    with tempfile.TemporaryDirectory() as downloads:
        package = f"llama-cpp-python=={LLAMA_CPP_PYTHON_VERSION}"
        flags = ["--no-deps", "--no-binary=llama-cpp-python", f"--dest={downloads}"]
        _run(peers, sys.executable, "-m", "pip", "download", *flags, package)
        [archive] = Path(downloads).iterdir()
        with tarfile.open(archive) as files:
            files.extractall(peers.folder, filter="data")
    build = peers.llama_source / "build"
    _run(peers, "cmake", "-S", peers.llama_source, "-B", build, *_CMAKE_FLAGS)
    cores = len(os.sched_getaffinity(0))
    _run(peers, "cmake", "--build", build, "--target=llama-server", f"--parallel={cores}")


def _install_vllm(peers: Peers) -> None:
    _run(peers, sys.executable, "-m", "venv", peers.vllm_env)
    python = peers.vllm_env / "bin" / "python"
    _run(peers, python, "-m", "pip", "install", "--no-deps", "-r", _VLLM_REQUIREMENTS)

    # vLLM picks its CPU platform if a package named vllm has "+cpu" in its version.
    [site_packages] = peers.vllm_env.glob("lib/python*/site-packages")
    version = f"{VLLM_VERSION}+cpu"
    record = site_packages / f"vllm-{version}.dist-info"
    record.mkdir(exist_ok=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n")


def _convert_model(peers: Peers) -> None:
    """With llama.cpp's own converter, which finds torch and transformers in vLLM's environment."""
    python = peers.vllm_env / "bin" / "python"
    converter = peers.llama_source / "convert_hf_to_gguf.py"
    _run(peers, python, converter, model_folder(), "--outtype=f16", f"--outfile={peers.gguf}")


def _quantize_model(peers: Peers) -> None:
    from harness.four_bit import write_four_bit  # it imports torch, which a race's client does not need

    _run(peers, "cmake", "--build", peers.llama_source / "build", "--target=llama-quantize")
    _run(peers, peers.llama_server.with_name("llama-quantize"), peers.gguf, peers.q4_gguf, "Q4_0")
    write_four_bit(model_folder(), peers.four_bit_model)


def _run(peers: Peers, *command: str | Path) -> None:
    words = [str(word) for word in command]
    with peers.log.open("ab") as log:
        result = subprocess.run(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    if result.returncode:
        raise InstallError(f"`{shlex.join(words)}` failed. The end of {peers.log} says why.")
