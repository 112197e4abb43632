"""Every vector shape runs on any host, and all give the bits of the host's own, which test_cpu_kernels.py checks."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from model_engine.kernels.cpu import compile_cache
from model_engine.kernels.cpu.host import SHAPE, SHAPES
from model_engine.kernels.cpu.thread_pool import compiled_work
from tests.support.offline import answers_in_every_type
from tests.support.tiny import make_tiny_model

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def test_all_shapes_give_the_same_bits(tmp_path):
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    folders = [
        make_tiny_model(tmp_path / str(dtype), dtype, hidden_size=120, num_attention_heads=6) for dtype in dtypes
    ]
    others = {
        name: subprocess.Popen(
            [sys.executable, "-m", "tests.support.offline", *folders],
            env=os.environ | {"BATON_VECTOR_SHAPE": name},
            cwd=ROOT,
            stdout=subprocess.PIPE,
        )
        for name in SHAPES.keys() - {SHAPE.name}
    }
    results = {name: json.loads(process.communicate()[0]) for name, process in others.items()}
    ours = json.loads(answers_in_every_type(folders))
    assert {*results, SHAPE.name} == {"avx512", "avx2", "neon"}
    for name, result in results.items():
        assert result == {"kernels": f"cpu ({name})", "answers": ours["answers"]}


def test_compiled_code_is_cached_for_any_copy_of_the_same_sources(tmp_path):
    compiled_work()
    shutil.copytree(ROOT / "model_engine", tmp_path / "model_engine", ignore=shutil.ignore_patterns("__pycache__"))
    code = "from model_engine.kernels.cpu import thread_pool\n"
    code += "print(thread_pool.__file__, len(thread_pool.compiled_work(compile_here=True).stats.cache_hits))"
    path, hits = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    assert path.startswith(str(tmp_path)) and int(hits) == 1


def test_an_edit_to_any_kernel_makes_another_build(tmp_path, monkeypatch):
    name = compile_cache.build_name()
    shutil.copytree(Path(compile_cache.__file__).parent, tmp_path / "cpu")
    monkeypatch.setattr(compile_cache, "__file__", str(tmp_path / "cpu" / "compile_cache.py"))
    assert compile_cache.build_name() == name
    with (tmp_path / "cpu" / "dense.py").open("a") as file:
        file.write("\n")
    assert compile_cache.build_name() != name


def test_the_compiler_holds_the_caches_folder_while_it_works(tmp_path):
    code = "import sys, time; from model_engine.kernels.cpu import precompile\n"
    code += "precompile.compiled_work = lambda **_: print(flush=True) or time.sleep(600)\n"
    code += "precompile.fill_cache(sys.argv[1])"
    folder = os.open(tmp_path, os.O_RDONLY)
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as one:
        assert one.stdout.readline()
        with pytest.raises(BlockingIOError):
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)  # it has followed its parent's pipe
    os.close(folder)
