"""A cluster with everything turned on: keys, a secret, and TLS for HTTP, gRPC and Redis."""

import json
import os
import random
import socket
import ssl
import subprocess

import grpc
import httpx
import openai
import psutil
import pytest
import trustme

from serving_core.directory import redis_keys
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc import baton_pb2_grpc as stubs
from serving_core.rpc.auth import ClusterAuth
from serving_core.rpc.channels import Channel
from tests.support.cluster import BATON, Process, serving
from tests.support.redis_server import RedisServer
from tests.support.tiny import TEMPLATE
from tests.support.up_workers import forked_up_workers
from tests.support.waiting import wait_for

ALICE, BOB, ADMIN, SECRET, PASSWORD = "key-of-alice", "key-of-bob", "key-of-admin", "the-cluster-secret", "redis-pass"
PRIVATE = "a prompt that nobody should read"
MESSAGES = [{"role": "user", "content": PRIVATE}]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued = authority.issue_cert("baton", "127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    (folder / "template.jinja").write_text(TEMPLATE + "{% if thinking %}<think>{% endif %}")
    return folder


@pytest.fixture(scope="module")
def redis(files):
    server = RedisServer(files, tls_folder=files, password=PASSWORD)
    server.start()
    yield server
    server.stop()


@pytest.fixture(scope="module")
def cluster(shared_zygote, tiny_model, files, redis):
    env = {"BATON_API_KEY": f"{ALICE} {BOB}", "BATON_ADMIN_KEY": ADMIN, "BATON_CLUSTER_SECRET": SECRET}
    tls = {
        "ssl-certfile": "cert",
        "ssl-keyfile": "key",
        "cluster-cert": "cert",
        "cluster-key": "key",
        "cluster-ca": "ca",
    }
    flags = [f"--{flag}={files / name}.pem" for flag, name in tls.items()]
    flags += [
        "--tool-call-parser=llama3_json",
        "--reasoning-parser=qwen3",
        f"--chat-template={files / 'template.jinja'}",
    ]
    access = {"key": ADMIN, "verify": ssl.create_default_context(cafile=files / "ca.pem")}
    env["BATON_REDIS"] = redis.url
    with (
        forked_up_workers(shared_zygote),
        serving("up", tiny_model, "--split=always", *flags, env=os.environ | env, access=access) as cluster,
    ):
        cluster.worker_processes = [worker.process for worker in shared_zygote.children[-2:]]
        cluster.model = str(tiny_model)
        yield cluster
    assert not [word for word in (ALICE, BOB, ADMIN, SECRET, PASSWORD, PRIVATE) if word in cluster.process.output]


def test_routes_need_the_keys_that_they_should(cluster):
    def statuses(method, path):
        headers = ["", f"Basic {ALICE}", f"Bearer {ALICE}x", "Bearer é", f"bearer {ALICE}", f"Bearer {ADMIN}"]
        ask = {"prompt": PRIVATE, "max_tokens": 1, "tokens": []}
        return [
            cluster.http.request(method, path, json=ask, headers={"Authorization": h.encode()}).status_code
            for h in headers
        ]

    assert statuses("GET", "/health") == statuses("GET", "/live") == [200] * 6
    for route in ["POST /v1/completions", "POST /tokenize", "POST /detokenize", "GET /v1/models", "GET /openapi.json"]:
        assert statuses(*route.split()) == [401] * 4 + [200, 200]
    assert statuses("GET", "/cluster") == statuses("GET", "/%63luster") == [401] * 4 + [403, 200]
    for route in ["GET /metrics", "POST /cluster/workers/x/drain", "GET /cluster/"]:
        assert statuses(*route.split())[:5] == [401] * 4 + [403]
    assert statuses("GET", "/anything/else")[:4] == [401] * 4
    with pytest.raises(openai.AuthenticationError):
        cluster.openai.with_options(api_key="wrong").models.list()
    with pytest.raises(httpx.TransportError):
        httpx.get(cluster.url.replace("https", "http") + "/live", trust_env=False)


def test_each_key_has_its_own_cache(cluster):
    def cached(key):
        reply = cluster.openai.with_options(api_key=key).completions.create(model=cluster.model, prompt=[9] * 40)
        assert reply.baton["prefill_worker"] and not reply.baton["recomputed_tokens"]
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(key) for key in (ALICE, BOB, ALICE, BOB, ADMIN)] == [0, 0, 32, 32, 0]


async def test_a_worker_wants_tls_and_its_own_ticket(cluster, files):
    (prefill,), (decode,) = cluster.workers(role="prefill"), cluster.workers(role="decode")
    authority = (files / "ca.pem").read_bytes()

    async def status(auth, ticket_for=decode):
        channel = Channel(ticket_for["id"], decode["address"], auth)
        call = stubs.WorkerStub(channel).GetLoad(pb.Peer(id=decode["id"]))
        streaming = stubs.DecodeStub(channel).Generate()
        codes = [await call.code()]
        if codes != [grpc.StatusCode.OK]:  # else it waits for its first message
            codes.append(await streaming.code())
        await channel.close()
        return set(codes)

    assert grpc.StatusCode.OK in await status(ClusterAuth(SECRET, authority))
    for refused in (
        status(ClusterAuth(None, authority)),
        status(ClusterAuth("guess", authority)),
        status(ClusterAuth(SECRET, authority), prefill),
    ):
        assert await refused == {grpc.StatusCode.UNAUTHENTICATED}
    for refused in (status(ClusterAuth(SECRET)), status(ClusterAuth(SECRET, trustme.CA().cert_pem.bytes()))):
        assert await refused == {grpc.StatusCode.UNAVAILABLE}


def test_random_bytes_on_any_port_of_a_worker_are_refused_and_it_goes_on(cluster):
    workers = cluster.workers()
    for process in cluster.worker_processes:
        ports = [c.laddr for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
        assert len(ports) == 2 and all(address.ip.endswith("127.0.0.1") for address in ports)
        for address in ports:
            with socket.create_connection(("127.0.0.1", address.port)) as caller:
                caller.sendall(random.Random(0).randbytes(4096))
                try:
                    assert len(caller.recv(4096)) <= 7  # nothing, or a TLS alert
                except ConnectionResetError:
                    continue
    assert cluster.complete([8] * 40).route["transferred_tokens"] == 40
    assert [worker["id"] for worker in cluster.workers(state="ready")] == [worker["id"] for worker in workers]


def test_a_worker_that_is_only_in_redis_gets_no_prompt(cluster, redis):
    (decode,) = cluster.workers(role="decode")
    with socket.create_server(("127.0.0.1", 0)) as trap:
        forged = pb.Report.FromString(redis.client.get(redis_keys.worker(decode["id"])))
        forged.worker.id, forged.worker.address, forged.snapshot = (
            "decode-x",
            f"127.0.0.1:{trap.getsockname()[1]}",
            True,
        )
        redis.client.publish(redis_keys.reports(), forged.SerializeToString())
        (entry,) = wait_for(lambda: cluster.workers(id="decode-x"))
        assert (entry["state"], entry["mismatch"]) == ("mismatched", "--cluster-secret is not this proxy's")
        assert {answer.route["decode_worker"] for answer in cluster.complete_at_once([{"prompt": "x"}] * 8)} == {
            decode["id"]
        }
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()
    wait_for(lambda: len(cluster.workers()) == 2)


def test_no_secret_is_on_a_command_line_and_no_client_key_reaches_a_worker(cluster):
    for worker in map(psutil.Process, (worker["pid"] for worker in cluster.workers())):
        assert not any(word in " ".join(worker.cmdline()) for word in (SECRET, PASSWORD))
        assert not any(key in json.dumps(worker.environ()) for key in (ALICE, ADMIN))


def test_the_command_line_clients(cluster, files):
    def run(*arguments):
        command = [*BATON, *arguments, f"--url={cluster.url}", f"--ssl-ca={files / 'ca.pem'}"]
        return subprocess.run(command, input="Hi\n", capture_output=True, text=True)

    assert "--admin-key" in run("status").stderr and "ready" in run("status", f"--admin-key={ADMIN}").stdout
    assert "TTFT" in run("chat", f"--api-key={BOB}", "--max-tokens=3").stdout


@pytest.mark.parametrize("stream", [False, True])
def test_calls_in_llama_3s_format(cluster, stream):
    ask = {
        "model": cluster.model,
        "messages": MESSAGES,
        "seed": 1,
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    ask |= {"tools": [{"type": "function", "function": {"name": "now"}}], "max_tokens": 200}
    reply = cluster.openai.chat.completions.create(**ask, stream=stream, extra_body={"separate_reasoning": False})
    parts = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
    functions = [call.function for part in parts for call in part.tool_calls or []]
    assert ([f.name for f in functions if f.name], "".join(f.arguments for f in functions)) == (["now"], "{}")


def test_a_template_that_opens_the_thought(cluster):
    def message(**extra):
        extra |= {"chat_template_kwargs": {"thinking": True}, "ignore_eos": True}
        ask = {"model": cluster.model, "messages": MESSAGES, "max_tokens": 9, "seed": 1, "extra_body": extra}
        return cluster.openai.chat.completions.create(**ask).choices[0].message

    assert (message().reasoning_content, message().content) == (message(separate_reasoning=False).content, "")


def test_a_worker_beyond_loopback_needs_a_secret(tiny_model):
    with Process([*BATON, "decode", tiny_model, "--redis=redis://127.0.0.1:1", "--host=0.0.0.0"]) as worker:
        assert worker.popen.wait() == 1 and "needs --cluster-secret" in worker.output
