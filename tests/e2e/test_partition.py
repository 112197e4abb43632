"""Workers on hosts of their own, as network namespaces around a bridge. Nothing here touches the machine's network."""

import os
import secrets
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import Cluster
from tests.support.waiting import wait_for
from tests.support.zygote import enter_namespace

HUB, ADDRESSES = "10.77.0.1", {"prefill": "10.77.0.2", "decode": "10.77.0.3"}


def ip(*words):
    subprocess.run(["ip", *words], check=True)


@pytest.fixture
def hosts():
    names = {host: f"baton-{secrets.token_hex(4)}" for host in ("hub", *ADDRESSES)}
    if os.geteuid() or not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names["hub"]]).returncode:
        pytest.skip("making network namespaces needs root, and iproute2")
    try:
        hub = ("-n", names["hub"])
        ip(*hub, "link", "add", "bridge0", "up", "type", "bridge")
        ip(*hub, "address", "add", f"{HUB}/24", "dev", "bridge0")
        for host, address in ADDRESSES.items():
            ip("netns", "add", names[host])
            ip(
                *hub,
                "link",
                "add",
                host,
                "up",
                "master",
                "bridge0",
                "type",
                "veth",
                "peer",
                "eth0",
                "netns",
                names[host],
            )
            ip("-n", names[host], "address", "add", f"{address}/24", "dev", "eth0")
            ip("-n", names[host], "link", "set", "eth0", "up")
        for name in names.values():
            ip("-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in names.values():
            subprocess.run(["ip", "netns", "delete", name])


def test_a_partition_that_heals(hosts, zygote, tiny_model, tmp_path):
    shared = [f"--redis=redis://:pass@{HUB}:6379", "--cluster-secret=secret"]
    server = ["redis-server", "--bind", HUB, "--requirepass", "pass", "--save", ""]
    redis = subprocess.Popen(["ip", "netns", "exec", hosts["hub"], *server], cwd=tmp_path, stdout=subprocess.DEVNULL)

    def from_the_hub():
        enter_namespace(hosts["hub"])
        for role, address in ADDRESSES.items():
            zygote.start(role, tiny_model, f"--host={address}", "--threads=1", *shared, namespace=hosts[role])
        proxy = zygote.start("proxy", "--split=always", *shared, namespace=hosts["hub"])
        cluster = Cluster.of_proxy(proxy)
        wait_for(lambda: len(cluster.workers(state="ready")) == 2, 240)
        before = cluster.complete([1] * 99, 4000)
        assert before.route["transferred_tokens"] == 99

        ask = {"model": str(tiny_model), "prompt": [1] * 99, "max_tokens": 4000, "temperature": 0, "stream": True}
        stream = cluster.openai.completions.create(**ask, extra_body={"ignore_eos": True, "return_token_ids": True})
        chunks = [next(stream) for _ in range(3)]
        ip("-n", hosts["hub"], "link", "set", "decode", "nomaster")  # its packets vanish, and nobody is told
        chunks += stream
        assert [chunk.choices[0].token_ids[0] for chunk in chunks] == before.tokens
        assert (chunks[-1].baton["migrations"], chunks[-1].baton["decode_worker"]) == (
            1,
            before.route["prefill_worker"],
        )

        ip("-n", hosts["hub"], "link", "set", "decode", "master", "bridge0")
        wait_for(lambda: cluster.complete([1] * 99, 2, cache_salt=secrets.token_hex()).route["transferred_tokens"])
        after = cluster.complete([1] * 99, 50, cache_salt="healed")
        assert (after.tokens, after.route["decode_worker"]) == (before.tokens[:50], before.route["decode_worker"])
        cluster.wait_until_idle()

    try:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(from_the_hub).result()
    finally:
        redis.kill()
        redis.wait()
