import subprocess
import sys

import pytest

from baton.hardware.gpu_locks import claim_gpu
from serving_core.errors import SetupError


@pytest.fixture(autouse=True)
def three_gpus(tmp_path, monkeypatch):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho GPU-a; echo GPU-b; echo GPU-c\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.slow
def test_each_replica_gets_its_own_and_a_dead_ones_is_free_again(tmp_path):
    program = f"from baton.hardware.gpu_locks import *; print(claim_gpu(Path({str(tmp_path / 'locks')!r}))[0]); input()"
    with subprocess.Popen([sys.executable, "-uc", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline() == b"GPU-a\n"
        assert claim_gpu(tmp_path / "locks") == ["GPU-b", "GPU-c", "GPU-a"]
        assert claim_gpu(tmp_path / "locks")[0] == "GPU-c"
        with pytest.raises(SetupError, match="claimed all 3 GPUs"):
            claim_gpu(tmp_path / "locks")
        other.kill()
    assert claim_gpu(tmp_path / "locks")[0] == "GPU-a"


def test_only_visible_gpus_are_claimed(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,GPU-a")
    assert claim_gpu(tmp_path) == ["GPU-c", "GPU-a"]


def test_no_driver_and_no_folder(tmp_path):
    with pytest.raises(SetupError, match="Cannot use --gpu-locks"):
        claim_gpu(tmp_path / "nvidia-smi")
    (tmp_path / "nvidia-smi").unlink()
    with pytest.raises(SetupError, match="needs nvidia-smi"):
        claim_gpu(tmp_path)
