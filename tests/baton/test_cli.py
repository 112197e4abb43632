import os
import re
import socket
import subprocess
from pathlib import Path

import pytest
import typer

from baton.cli.main import app
from baton.settings import EngineSettings, WorkerCounts
from baton.worker.build_engine import resolve_config
from baton.worker.offloading import open_medium
from serving_core.errors import SetupError
from tests.support.cluster import BATON
from tests.support.waiting import free_port

COMMANDS = typer.main.get_command(app).commands


def one_line_error(*arguments, **env):
    result = subprocess.run([*BATON, *map(str, arguments)], env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.startswith("error: ") and result.stderr.count("\n") == 1, result
    return result.stderr


def test_every_flag_has_its_variable_and_is_documented():
    manual = (Path(__file__).parents[2] / "docs/cli.md").read_text()
    flags = set()
    for command in COMMANDS.values():
        for parameter in command.params:
            assert parameter.envvar == f"BATON_{parameter.name.upper()}"
            flags.update(name for name in parameter.opts if name.startswith("--"))
    assert set(re.findall(r"`(--[a-z-]+)", manual)) - {"--help"} == flags


def test_counts_default_as_a_whole():
    assert WorkerCounts().roles() == ["prefill", "decode"]
    assert WorkerCounts(unified=2).roles() == ["unified", "unified"]
    assert WorkerCounts(decode=1, prefill=2).roles() == ["prefill", "prefill", "decode"]


@pytest.mark.parametrize("name", ["./no/such/folder", "HuggingFaceTB/SmolLM2-135M-Instrcut"])
def test_a_wrong_model_name(name):
    assert name in one_line_error("up", name, "--port=0", HF_HUB_OFFLINE="1")


@pytest.mark.parametrize(
    "command", [["up"], ["proxy", "--redis=redis://127.0.0.1:1"], ["decode", "--redis=redis://127.0.0.1:1"]]
)
def test_a_taken_port(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"127.0.0.1:{port} is already in use" in one_line_error(*command, BATON_PORT=str(port))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"kv_offload_gb": 1e-9}, "less than one block"),
        (
            {"kv_offload_gb": 1, "kv_offload_dir": Path("/no/such/folder")},
            "folder: No such file or directory. Give another",
        ),
        ({"kv_offload_gb": 3, "device": "cuda"}, "needs 3.00 GB here, and 2.00 GB is free"),
    ],
)
def test_a_second_tier_that_cannot_be_had(tiny_model, flags, cause):
    with pytest.raises(SetupError, match=cause):
        open_medium(resolve_config(tiny_model, "unified", EngineSettings(**flags), 1), 2 * 10**9)


def test_too_little_memory_for_the_workers(tiny_model):
    assert "Too little memory" in one_line_error("up", tiny_model, "--port=0", "--decode=100000")


def test_too_little_memory_for_the_pool_is_one_line_from_two_workers(tiny_model):
    assert "--kv-blocks 1000000000000 needs" in one_line_error("up", tiny_model, "--port=0", f"--kv-blocks={10**12}")


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--prefill=1", "Add --decode 1"), ("--redis=127.0.0.1", "not a Redis URL")],
)
def test_a_layout_that_cannot_serve(tiny_model, flag, message):
    assert message in one_line_error("up", tiny_model, "--port=0", flag)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--device=cuda"], "--device cuda needs a GPU, but "),
        (["--device=cuda", "--kernels=cpu"], "cannot run on --device cuda"),
        (["--kernels=triton", "--unified=1"], "set TRITON_INTERPRET=1"),
    ],
)
def test_a_gpu_that_is_not_there(tiny_model, flags, message):
    assert message in one_line_error(
        "up", tiny_model, "--port=0", *flags, CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="0"
    )


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--api-key=", "An --api-key is empty"),
        ("--cluster-secret=", "--cluster-secret is empty"),
        (f"--ssl-certfile={__file__}", "must be a PEM certificate"),
        ("--cluster-ca=/no/such.pem", "No such file"),
        ("--redis=redis://:hunter2/x@127.0.0.1:1", "% escape"),
        ("--redis=rediss://127.0.0.1:1?ssl_ca_cert=x", "not a Redis URL"),
    ],
)
def test_bad_credentials(flag, message):
    error = one_line_error("proxy", "--port=0", "--redis=redis://127.0.0.1:1", flag)
    assert message in error and "hunter2" not in error


def test_a_second_key_after_one_flag_is_not_taken_for_the_model():
    error = one_line_error("up", "--api-key", "first", "hunter2", HF_HUB_OFFLINE="1")
    assert "Repeat the flag" in error and "hunter2" not in error


def test_an_absent_redis_is_named_without_its_password(tiny_model):
    address = f"127.0.0.1:{free_port()}"
    error = one_line_error("up", tiny_model, "--port=0", f"--redis=redis://:hunter2@{address}")
    assert address in error and "hunter2" not in error


@pytest.mark.parametrize("command", ["status", "chat"])
def test_an_absent_proxy(command):
    assert "Start `baton up`" in one_line_error(command, f"--url=127.0.0.1:{free_port()}")


def test_a_model_through_transformers_cannot_be_quantised(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(SetupError, match="'gpt2' model runs through transformers' code, which --quantize"):
        resolve_config(tmp_path, "unified", EngineSettings(quantize="int8"), 1)
