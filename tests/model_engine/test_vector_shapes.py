"""Every vector shape runs on any host, and all give the bits of the host's own, which the oracle has checked."""

import fcntl
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from model_engine.kernels.cpu.host import SHAPE, SHAPES
from tests.support.offline import answers_in_every_type
from tests.support.tiny import make_tiny_model


def test_all_shapes_give_the_same_bits(tmp_path):
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    folders = [
        make_tiny_model(tmp_path / str(dtype), dtype, hidden_size=120, num_attention_heads=6) for dtype in dtypes
    ]
    others = {
        name: subprocess.Popen(
            [sys.executable, "-m", "tests.support.offline", *folders],
            env=os.environ | {"BATON_VECTOR_SHAPE": name},
            cwd=Path(__file__).parents[2],
            stdout=subprocess.PIPE,
        )
        for name in SHAPES.keys() - {SHAPE.name}
    }
    results = {name: json.loads(process.communicate()[0]) for name, process in others.items()}
    ours = json.loads(answers_in_every_type(folders))
    assert {*results, SHAPE.name} == {"avx512", "avx2", "neon"}
    for name, result in results.items():
        assert result == {"kernels": f"cpu ({name})", "answers": ours["answers"]}


def test_compiled_code_is_cached():
    code = "from model_engine.kernels.cpu.thread_pool import *; print(len(compiled_work().stats.cache_hits))"
    hits = [subprocess.check_output([sys.executable, "-c", code]) for _ in range(2)]
    assert int(hits[1]) == 1


def test_the_compiler_holds_the_caches_folder_while_it_works(tmp_path):
    code = "import sys, time; from model_engine.kernels.cpu import team\n"
    code += "team.compiled_work = lambda **_: print(flush=True) or time.sleep(600); team.fill_cache(sys.argv[1])"
    folder = os.open(tmp_path, os.O_RDONLY)
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as one:
        assert one.stdout.readline()
        with pytest.raises(BlockingIOError):
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)  # it has followed its parent's pipe
    os.close(folder)
