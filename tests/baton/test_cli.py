"""A command that cannot start says why in one line."""

import socket

import pytest
import typer

from baton.cli.main import app
from baton.launch import up
from baton.settings import EngineSettings, WorkerCounts
from baton.worker.engine_config import resolve_config
from baton.worker.load_model import load_model
from serving_core.errors import SetupError
from tests.support.commands import error_of, error_of_process
from tests.support.waiting import free_port

ABSENT_REDIS = "--redis=redis://127.0.0.1:1"


def test_every_flag_has_its_variable():
    for command in typer.main.get_command(app).commands.values():
        for parameter in command.params:
            assert parameter.envvar == f"BATON_{parameter.name.upper()}"


def test_counts_default_as_a_whole():
    assert WorkerCounts().roles() == ["prefill", "decode"]
    assert WorkerCounts(unified=2).roles() == ["unified", "unified"]
    assert WorkerCounts(decode=1, prefill=2).roles() == ["prefill", "prefill", "decode"]


def test_a_wrong_folder_name():
    assert "./no/such/folder" in error_of("up", "./no/such/folder", "--port=0")


@pytest.mark.slow
def test_a_wrong_model_name():
    name = "HuggingFaceTB/SmolLM2-135M-Instrcut"
    assert name in error_of_process("up", name, "--port=0", HF_HUB_OFFLINE="1")


@pytest.mark.parametrize(
    ("run", "command"),
    [
        (error_of, ["up"]),
        (error_of, ["proxy", ABSENT_REDIS]),
        pytest.param(error_of_process, ["decode", ABSENT_REDIS], marks=pytest.mark.slow),
    ],
)
def test_a_taken_port(run, command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"127.0.0.1:{port} is already in use" in run(*command, BATON_PORT=str(port))


@pytest.mark.slow
def test_too_little_memory_for_the_workers(tiny_model):
    assert "Too little memory" in error_of("up", tiny_model, "--port=0", "--decode=100000")


@pytest.mark.slow
def test_too_little_memory_for_the_pool_is_one_line_from_two_workers(quick_up, tiny_model):
    error = error_of_process("up", tiny_model, "--port=0", f"--kv-blocks={10**12}")
    assert "--kv-blocks 1000000000000 needs" in error


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--prefill=1", "Add --decode 1"), ("--redis=127.0.0.1", "not a Redis URL")],
)
def test_a_layout_that_cannot_serve(tiny_model, flag, message):
    assert message in error_of("up", tiny_model, "--port=0", flag)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--device=cuda"], "--device cuda needs a GPU, but "),
        (["--device=cuda", "--kernels=cpu"], "cannot run on --device cuda"),
    ],
)
def test_a_gpu_that_is_not_there(tiny_model, flags, message):
    assert message in error_of("up", tiny_model, "--port=0", *flags, CUDA_VISIBLE_DEVICES="")


@pytest.mark.slow  # it imports Triton
def test_the_gpu_kernels_on_a_cpu_need_the_interpreter(tiny_model, monkeypatch):
    monkeypatch.setattr("model_engine.kernels.gpu.choose.INTERPRETED", False)
    config = resolve_config(tiny_model, "unified", EngineSettings(device="cpu", kernels="triton"), 1)
    with pytest.raises(SetupError, match="set TRITON_INTERPRET=1"):
        load_model(config, threads=1, spare_bytes=10**8)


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
    error = error_of("proxy", "--port=0", ABSENT_REDIS, flag)
    assert message in error and "hunter2" not in error


def test_a_second_key_after_one_flag_is_not_taken_for_the_model():
    error = error_of("up", "--api-key", "first", "hunter2")
    assert "Repeat the flag" in error and "hunter2" not in error


def test_an_absent_redis_is_named_without_its_password(tiny_model, monkeypatch):
    monkeypatch.setattr(up, "_REDIS_START_S", 0.1)
    address = f"127.0.0.1:{free_port()}"
    error = error_of("up", tiny_model, "--port=0", f"--redis=redis://:hunter2@{address}")
    assert address in error and "hunter2" not in error


@pytest.mark.parametrize("command", ["status", "chat"])
def test_an_absent_proxy(command):
    assert "Start `baton up`" in error_of(command, f"--url=127.0.0.1:{free_port()}")


def test_a_model_through_transformers_cannot_be_quantized(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(SetupError, match="'gpt2' model runs through transformers' code, which --quantize"):
        resolve_config(tmp_path, "unified", EngineSettings(quantize="int8"), 1)
