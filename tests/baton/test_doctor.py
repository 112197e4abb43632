import shutil

import pytest

from baton.cli.doctor import host, trials
from tests.support.waiting import free_port


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "fix"),
    [
        (["config", "set", "requirepass", "hunter2"], "Put its password"),
        (["config", "set", "maxmemory", "1"], "Raise its maxmemory"),
        (["acl", "setuser", "default", "-eval"], "scripting"),
        (["acl", "setuser", "default", "resetchannels"], "channels"),
    ],
)
def test_a_redis_that_would_not_do(redis_server, command, fix):
    assert host.check_redis(redis_server.url).grade == "ok"
    redis_server.client.execute_command(*command)
    finding = host.check_redis(redis_server.url)
    assert finding.grade == "FAIL" and fix in finding.fix


def test_an_absent_redis_is_named_without_its_password():
    finding = host.check_redis(f"redis://:hunter2@127.0.0.1:{free_port()}")
    assert finding.grade == "FAIL" and "Start it" in finding.fix and "hunter2" not in str(finding)


def test_dockers_default_shared_memory_will_do_only_on_a_cpu(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=64 << 20))
    assert [host.check_shared_memory(on_gpu=on_gpu).grade for on_gpu in (False, True)] == ["ok", "FAIL"]


def test_a_gpu_that_was_asked_for_and_kernels_that_are_wrong():
    assert next(host.check_device("cuda", 0, "no driver")).grade == "FAIL"
    sample = trials._KernelSample("cpu", "cpu", logprobs=[-1, -2])
    assert trials._compare(sample, [-1, -2.5]).grade == "FAIL"
