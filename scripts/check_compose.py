#!/usr/bin/env python3
"""Builds the image, runs deploy/docker-compose.yml on the Docker engine of this machine, and puts it through its paces.

It streams an answer, scales up under load, kills a decode container in mid-stream and takes the cluster down. It has a
project, secrets and a port of its own, and leaves only the image baton:check behind. It needs only Python and Docker.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

DEPLOY = Path(__file__).resolve().parents[1] / "deploy"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Tell the story of a relay race, from the start to the last hand-off of the baton, in many words."

_USERS = 6  # more than the largest pool, so that the router has a use for every worker
_SHORT, _LONG = 24, 200  # tokens in an answer


class Failure(Exception):
    pass


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failure(otherwise)


def wait_until(condition: Callable[[], object], what: str, deadline_s: float = 180) -> None:
    end = time.monotonic() + deadline_s
    while not condition():
        require(time.monotonic() < end, f"Waited {deadline_s:g} s for {what}.")
        time.sleep(0.5)


def run(*command: str, **options: Any) -> str:
    result = subprocess.run(command, capture_output=True, text=True, **options)
    require(result.returncode == 0, f"`{' '.join(command)}` failed:\n{(result.stdout + result.stderr)[-4000:]}")
    return result.stdout.strip()


def find_compose() -> list[str]:
    for command in (["docker", "compose"], ["docker-compose"]):
        with contextlib.suppress(OSError, Failure):
            if not re.match(r"v?1\.", run(*command, "version", "--short")):
                return command
    raise Failure("There is no Docker Compose of version 2 or later. scripts/ensure-deploy-tools installs one.")


def dashboard_queries(cluster: str) -> list[str]:
    """With the variables filled in, as Grafana would send them."""
    panels = json.loads((DEPLOY / "helm/baton/dashboard.json").read_text())["panels"]
    queries = (target["expr"] for panel in panels for target in panel.get("targets", []))
    return [query.replace("$cluster", cluster).replace("$__rate_interval", "5m") for query in queries]


class Project:
    """The compose file, with these variables and none of the caller's."""

    def __init__(self, variables: dict[str, str]) -> None:
        self.name = f"baton-check-{secrets.token_hex(4)}"
        self._command = [*find_compose(), "-p", self.name, "-f", "docker-compose.yml", "--env-file", os.devnull]
        theirs = ("BATON_", "COMPOSE_", "WORKER_", "HOST_FOLDER")
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
        self._environment |= variables

    def __call__(self, *arguments: str, **options: Any) -> str:
        return run(*self._command, *arguments, cwd=DEPLOY, env=self._environment, **options)

    def up(self, *arguments: str) -> None:
        self("up", "--detach", "--wait", "--wait-timeout=900", *arguments)

    def containers(self, *services: str) -> list[str]:
        return self("ps", "--quiet", *services).split()

    def leftovers(self) -> list[str]:
        mine = f"--filter=label=com.docker.compose.project={self.name}"
        listings = (["ps", "--all"], ["network", "ls"], ["volume", "ls"])
        return [name for listing in listings for name in run("docker", *listing, "--quiet", mine).split()]


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: list[int]
    route: dict[str, Any]
    longest_gap_s: float


@dataclass(frozen=True)
class Client:
    address: str
    key: str

    @contextlib.contextmanager
    def _request(self, path: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=180)) as connection:
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
            response = connection.getresponse()
            require(response.status == 200, f"{path} answered {response.status} {response.reason}.")
            yield response

    def workers(self) -> list[dict[str, Any]]:
        with self._request("/cluster") as response:
            return [worker for worker in json.load(response)["workers"] if worker["state"] == "ready"]

    def stream(self, count: int, meanwhile: Callable[[], object] = lambda: None) -> Answer:
        """A greedy answer whose prompt no worker has cached. `meanwhile` is called once a few tokens have come."""
        body = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": count, "temperature": 0}
        body |= {"stream": True, "ignore_eos": True, "return_token_ids": True, "cache_salt": secrets.token_hex(8)}
        chunks, times = [], []
        with self._request("/v1/chat/completions", body) as response, ThreadPoolExecutor(1) as aside:
            for line in response:
                if line.startswith(b"data: {"):
                    chunks.append(json.loads(line.removeprefix(b"data: ")))
                    times.append(time.monotonic())
                    if len(chunks) == 5:
                        disturbance = aside.submit(meanwhile)
        require(len(chunks) > 5 and "baton" in chunks[-1], f"A stream ended early, with {chunks[-1:]}.")
        disturbance.result()
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        return Answer(
            text="".join(choice["delta"].get("content") or "" for choice in choices),
            tokens=[token for choice in choices for token in choice.get("token_ids") or []],
            route=chunks[-1]["baton"],
            longest_gap_s=max(after - before for before, after in itertools.pairwise(times[1:])),
        )


def build(project: Project) -> str:
    project("build")
    user, size = run("docker", "image", "inspect", "--format={{.Config.User}} {{.Size}}", "baton:check").split()
    require(user.partition(":")[0] not in ("0", "root"), "The image runs as root.")
    return f"baton:check is {int(size) / 1e9:.2f} GB, and runs as {user}"


def fill_cache(project: Project, hub_cache: Path, model: str) -> str:
    folder = hub_cache / f"models--{model.replace('/', '--')}"
    require(folder.is_dir(), f"--hub-cache has no {folder.name}.")
    unpack = "mkdir -p /cache/huggingface/hub && tar -x -C /cache/huggingface/hub"
    with subprocess.Popen(["tar", "-c", "-C", hub_cache, folder.name], stdout=subprocess.PIPE) as tar:
        project("run", "--rm", "--no-deps", "-T", "--entrypoint=sh", "decode", "-c", unpack, stdin=tar.stdout)
    return f"copied {model} into the cache volume"


def start(project: Project, *services: str) -> str:
    project.up(*services)
    lines = project("ps", "--format={{.Service}} {{.Ports}}").splitlines()
    published = [line for line in lines if "->" in line]
    require(len(published) == 1 and published[0].startswith("proxy 127.0.0.1:"), f"Published: {published}.")
    return f"{len(lines)} containers are healthy; the one published port is {published[0]}"


def stream(client: Client, expected: Answer) -> str:
    route = expected.route
    require(len(expected.tokens) == _LONG, f"{len(expected.tokens)} tokens came of {_LONG}.")
    require(route["prefill_worker"] and route["transferred_tokens"], f"There was no hand-off: {route}.")
    require(client.stream(_SHORT).tokens == expected.tokens[:_SHORT], "One request gave two answers.")
    return f"{route['transferred_tokens']} tokens of KV went over {route['transport']}: {expected.text[:60]!r}"


def scale_up(project: Project, client: Client, expected: Answer) -> str:
    answers, enough = list[Answer](), threading.Event()

    def user() -> None:
        while not enough.is_set():
            answers.append(client.stream(_SHORT))

    def all_have_served() -> bool:
        served = {answer.route[stage] for answer in answers for stage in ("prefill_worker", "decode_worker")}
        return len(served - {None}) >= 5 or any(each.done() for each in users)

    before = set(project.containers())
    with ThreadPoolExecutor(_USERS) as pool:
        users = [pool.submit(user) for _ in range(_USERS)]
        try:
            project.up("--scale=prefill=2", "--scale=decode=3", "prefill", "decode")
            wait_until(all_have_served, "each of the five workers to serve a request")
        finally:
            enough.set()
    for each in users:
        each.result()
    require(before < set(project.containers()), "Scaling up replaced a container.")
    require(all(answer.tokens == expected.tokens[:_SHORT] for answer in answers), "An answer changed under load.")
    return f"2 prefill and 3 decode workers all served; {len(answers)} streams, each with the same tokens"


def diagnose(project: Project) -> str:
    return "\n" + project("exec", "-T", "proxy", "baton", "doctor")


def lose_worker(project: Project, client: Client, expected: Answer, verb: str, exit_code: int) -> str:
    """`docker kill` or `docker stop` the container that is decoding a stream."""
    containers = project.containers("decode")
    logs = {each: subprocess.check_output(["docker", "logs", each], stderr=subprocess.STDOUT) for each in containers}
    lost = []

    def strike() -> None:
        (worker,) = (worker["id"] for worker in client.workers() if worker["role"] == "decode" and worker["running"])
        (container,) = (each for each in containers if f"{worker} is ready".encode() in logs[each])
        run("docker", verb, container)
        lost.append(worker)
        code = int(run("docker", "wait", container))
        require(code == exit_code, f"{worker} exited with {code}, not {exit_code}.")

    answer = client.stream(_LONG, meanwhile=strike)
    heir = answer.route["decode_worker"]
    require(answer.route["migrations"] == 1 and heir not in lost, f"The stream did not move: {answer.route}.")
    require((answer.tokens, answer.text) == (expected.tokens, expected.text), "The answer changed as it moved.")
    return f"the same {_LONG} tokens, from {lost[0]} and then {heir}; the longest gap was {answer.longest_gap_s:.2f} s"


def monitor(project: Project) -> str:
    def ask(query: str) -> list[dict[str, Any]]:
        url = f"http://127.0.0.1:9090/api/v1/query?{urllib.parse.urlencode({'query': query})}"
        return json.loads(project("exec", "-T", "prometheus", "wget", "-qO-", url))["data"]["result"]

    wait_until(lambda: len(ask("up == 1")) == 6, "Prometheus to scrape the proxy and five workers")
    queries = dashboard_queries("compose")
    empty = [query for query in queries if not ask(query)]
    require(not empty, f"Prometheus has nothing for {empty}.")
    return f"Prometheus scrapes 6 containers, and has data for each of the dashboard's {len(queries)} queries"


def take_down(project: Project, client: Client, expected: Answer) -> str:
    containers = project.containers()
    with ThreadPoolExecutor(len(containers)) as pool:
        waits = [pool.submit(run, "docker", "wait", each, timeout=300) for each in containers]
        answer = client.stream(_LONG, meanwhile=lambda: project("--profile=monitoring", "down", "--volumes"))
    require(answer.tokens == expected.tokens, "The last answer changed.")
    require(set(codes := [wait.result() for wait in waits]) == {"0"}, f"The containers exited with {codes}.")
    require(not (left := project.leftovers()), f"Left behind: {left}.")
    return f"a running stream finished, {len(containers)} containers exited with 0, and nothing is left"


def step(name: str, action: Callable[..., str], *arguments: Any) -> None:
    print(f"{name:10}", end="", flush=True)
    started_at = time.monotonic()
    outcome = action(*arguments)
    print(f"{time.monotonic() - started_at:4.0f} s  {outcome}", flush=True)


def check(project: Project, options: argparse.Namespace, admin_key: str) -> None:
    step("build", build, project)
    if options.hub_cache:
        step("model", fill_cache, project, options.hub_cache, options.model)
    step("up", start, project, "proxy", *["prometheus"] * options.prometheus)
    client = Client(project("port", "proxy", "8000"), admin_key)
    wait_until(lambda: len(client.workers()) == 2, "the proxy to see both workers")
    expected = client.stream(_LONG)
    step("stream", stream, client, expected)
    step("scale up", scale_up, project, client, expected)
    step("doctor", diagnose, project)
    if options.prometheus:
        step("monitor", monitor, project)
    step("kill", lose_worker, project, client, expected, "kill", 137)
    step("drain", lose_worker, project, client, expected, "stop", 0)
    step("down", take_down, project, client, expected)


@contextlib.contextmanager
def in_build_context(wheels: Path) -> Iterator[str]:
    require(files := list(wheels.glob("*.whl")), f"--wheels {wheels} holds no wheel.")
    folder = DEPLOY / "wheels/for-check"  # a new name each time would rebuild the dependencies' layer
    folder.mkdir(exist_ok=True)
    try:
        for file in files:
            shutil.copy(file, folder)
        yield str(folder.relative_to(DEPLOY.parent))
    finally:
        shutil.rmtree(folder)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face name")
    parser.add_argument("--hub-cache", type=Path, metavar="DIR", help="copy the model from this Hugging Face cache")
    parser.add_argument("--wheels", type=Path, metavar="DIR", help="install from these wheels alone")
    parser.add_argument("--prometheus", action="store_true", help="also run it, and the dashboard's queries")
    for image in ("base", "redis", "prometheus"):
        parser.add_argument(f"--{image}-image", metavar="IMAGE", help="in place of the default")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    names = ("REDIS_PASSWORD", "BATON_CLUSTER_SECRET", "BATON_ADMIN_KEY", "GRAFANA_PASSWORD")
    variables = {name: secrets.token_hex(24) for name in names}
    variables |= {name.upper(): image for name, image in vars(options).items() if name.endswith("_image") and image}
    variables |= {"IMAGE": "baton:check", "BATON_MODEL": options.model, "BATON_PORT": "0", "BATON_SPLIT": "always"}
    variables |= {"BATON_DRAIN_TIMEOUT": "0"}  # so that a stopped worker has a stream to hand back
    with contextlib.ExitStack() as stack:
        run("docker", "info")
        if options.wheels:
            variables["WHEELS"] = stack.enter_context(in_build_context(options.wheels))
        project = Project(variables)
        stack.callback(project, "--profile=monitoring", "down", "--volumes", "--timeout=0")
        try:
            check(project, options, variables["BATON_ADMIN_KEY"])
        except Exception:
            print(f"failed\n{project('logs', '--tail=20')}", file=sys.stderr)
            raise


if __name__ == "__main__":
    try:
        main()
    except (Failure, OSError) as error:
        sys.exit(f"error: {error}")
