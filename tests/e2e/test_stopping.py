"""Real processes: signals, a log that fails, and a flood of connections."""

import contextlib
import fcntl
import os
import resource
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from baton.cli.tuning.trial_cluster import trial_cluster
from tests.support.cluster import BATON, Cluster
from tests.support.waiting import DEADLINE_S, free_port, wait_for

NO_REDIS = "--redis=redis://127.0.0.1:1"


def status(url, **options):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False, verify=False, timeout=DEADLINE_S, **options).status_code


@pytest.mark.parametrize("signals", [1, 2])
def test_up_finishes_its_answers_before_it_stops_its_workers_unless_told_twice(zygote, tiny_model, signals):
    up = zygote.start("up", tiny_model, "--unified=1", "--threads=1", "--kernels=reference", "--port=0")
    cluster = Cluster(up, up.wait_for_output(r"Ready in .* at (http://[\d.:]+)")[1])
    children = up.process.children()
    worker = psutil.Process(cluster.workers()[0]["pid"])
    body = {"prompt": [5], "max_tokens": 50, "ignore_eos": True}
    with ThreadPoolExecutor(1) as pool:
        worker.suspend()  # which holds the answer up
        answer = pool.submit(cluster.http.post, "/v1/completions", json=body)
        wait_for(lambda: cluster.http.get("/cluster").json()["in_flight"])
        up.process.terminate()
        wait_for(lambda: "shutting down" in cluster.http.get("/health").text)
        if signals == 1:
            worker.resume()
            assert answer.result().json()["usage"]["completion_tokens"] == 50
        else:
            up.process.send_signal(signal.SIGINT)
            assert "shutting down" in answer.result().text
    wait_for(lambda: up.gone)
    assert not any(child.is_running() for child in children)


def test_vllms_variable_sets_a_key(zygote):
    proxy = zygote.start("proxy", NO_REDIS, "--port=0", env={"VLLM_API_KEY": "k", "BATON_PORT": "tcp://10.0.0.1:80"})
    url = proxy.wait_for_output(r"listens at (http://[\d.:]+)")[1]
    assert (status(f"{url}/cluster"), status(f"{url}/cluster", headers={"Authorization": "Bearer k"})) == (401, 200)


def test_a_trial_cluster_does_not_take_vllms_key(quick_up, tiny_model, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "k")
    with trial_cluster(str(tiny_model), ["--unified=1", "--threads=1", "--kernels=reference"]) as cluster:
        assert status(f"{cluster.url}/cluster") == 200


def test_a_proxy_serves_and_stops_with_a_log_that_nobody_reads_and_few_descriptors():
    reading, writing = os.pipe()
    os.write(writing, bytes(fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ)))  # so that the very first line finds it full
    port = free_port()
    proxy = subprocess.Popen(
        [*BATON, "proxy", NO_REDIS, f"--port={port}"],
        stdout=writing,
        stderr=writing,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128)),
    )
    with contextlib.ExitStack() as stack:
        for close in (proxy.kill, lambda: os.close(reading), lambda: os.close(writing)):
            stack.callback(close)
        wait_for(lambda: status(f"http://127.0.0.1:{port}/live") == 200)
        for _ in range(150):
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        assert status(f"http://127.0.0.1:{port}/cluster") == 200
        assert psutil.Process(proxy.pid).num_fds() < 128
        proxy.terminate()
        assert proxy.wait(DEADLINE_S) == 0


SUPERVISOR = """
import asyncio, sys
from baton.launch import process
from baton.launch.supervisor import Child
from baton.settings import TelemetrySettings
from serving_core.errors import SetupError

process.prepare("proxy", TelemetrySettings())
print("A line of its own", flush=True)
talker = Child("talker", [sys.executable, "-c", "import sys; sys.stderr.write('a line\\\\n' * 20000); sys.exit(7)"])
try:
    asyncio.run(talker.supervise(asyncio.Event()))
except SetupError as error:
    sys.exit(42 if "status 7" in str(error) else 1)
"""


@pytest.mark.parametrize("log", ["reader gone", "disk full", "not read"])
def test_a_childs_lines_that_cannot_be_written_do_not_end_its_parent(log):
    reading, writing = os.pipe()
    descriptors = [reading, writing, os.open("/dev/full", os.O_WRONLY)]
    output = descriptors[2] if log == "disk full" else writing
    if log == "reader gone":
        os.close(descriptors.pop(0))
    result = subprocess.run([sys.executable, "-c", SUPERVISOR], stdout=output, stderr=output, timeout=DEADLINE_S)
    for descriptor in descriptors:
        os.close(descriptor)
    assert result.returncode == 42
