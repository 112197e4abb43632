"""A real Prometheus, with the compose profile's configuration, scrapes a real proxy and workers."""

import contextlib
import json
import re
import sys

import httpx
import pytest
import yaml

from scripts.compose_check.dashboard import dashboard_queries
from tests.deploy.tools import CHART, DEPLOY, Refused, render, run, services
from tests.support.cluster import Cluster, Process
from tests.support.waiting import free_port, wait_for

KEY = "operator"


def check_health(port):
    run(sys.executable, "-IS", DEPLOY / "healthcheck.py", port)


def write_config(compose, folder, ports):
    """The file as it is, but for loopback's ports in place of Docker's DNS."""
    config, containers = yaml.safe_load((DEPLOY / "monitoring/prometheus.yml").read_text()), services(compose)
    for job, service in zip(config["scrape_configs"], ("proxy", "decode"), strict=True):
        (lookup,), container = job.pop("dns_sd_configs"), containers[service]
        names = [service, *(container["networks"]["default"] or {}).get("aliases", [])]
        assert lookup["names"][0].rstrip(".") in names and str(lookup["port"]) == container["healthcheck"]["test"][-1]
        job["static_configs"] = [{"targets": [f"127.0.0.1:{port}" for port in ports[job["job_name"]]]}]
        (folder / job["authorization"]["credentials_file"]).write_text(KEY)
    config["global"]["scrape_interval"] = "500ms"
    (file := folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    return file


@pytest.mark.slow
def test_each_query_of_the_dashboard_and_the_autoscaler_finds_data(compose, tiny_model, redis_server, zygote, tmp_path):
    proxy_port, prometheus_port, *worker_ports = (free_port() for _ in range(4))
    config = write_config(compose, tmp_path, {"baton-proxy": [proxy_port], "baton-worker": worker_ports})
    command = ["prometheus", f"--config.file={config}", f"--web.listen-address=127.0.0.1:{prometheus_port}"]
    with Process(command, cwd=tmp_path) as prometheus:  # first, as it takes 5 s to look at its targets
        shared = [f"--redis={redis_server.url}", f"--admin-key={KEY}"]
        proxy = zygote.start("proxy", *shared, f"--port={proxy_port}", "--split=always")
        cluster = Cluster(proxy, proxy.wait_for_output(r"listens at (http://[\d.:]+)")[1], KEY)
        with pytest.raises(Refused, match=r"Not ready.* 503"):
            check_health(proxy_port)
        for role, port in zip(("prefill", "decode"), worker_ports, strict=True):
            zygote.start(role, tiny_model, *shared, f"--metrics-port={port}", "--threads=1", "--kv-blocks=100")
        wait_for(lambda: len(cluster.workers(state="ready")) == 2, 240)
        assert cluster.complete([5] * 40).route["transferred_tokens"] == 40
        for port in (proxy_port, *worker_ports):
            check_health(port)

        prometheus.wait_for_output("ready to receive web requests")
        api = httpx.Client(base_url=f"http://127.0.0.1:{prometheus_port}/api/v1", trust_env=False)

        def ask(query):
            return api.get("/query", params={"query": query}).raise_for_status().json()["data"]["result"]

        queries = dashboard_queries("compose")
        with contextlib.suppress(AssertionError):  # a rate takes two samples
            wait_for(lambda: all(map(ask, queries)))
        assert len(queries) > 20 and not [query for query in queries if not ask(query)]
        panels = json.loads((CHART / "dashboard.json").read_text())["panels"]
        legends = [target["legendFormat"] for panel in panels for target in panel.get("targets", [])]
        for query, legend in zip(queries, legends, strict=True):
            assert set(re.findall("{{(.+?)}}", legend)) == ask(query)[0]["metric"].keys(), query

        values = {"autoscaling": {"enabled": True, "prometheusUrl": "unused"}}
        triggers = [each["spec"]["triggers"][0] for (kind, _), each in render(values).items() if kind == "ScaledObject"]
        sizes = [ask(trigger["metadata"]["query"].replace("serving/baton", "compose")) for trigger in triggers]
        assert [[float(series["value"][1]) >= 1 for series in size] for size in sizes] == [[True], [True]]


def test_the_chart_labels_its_targets_as_its_autoscaler_and_the_dashboard_expect():
    monitoring = {"podMonitor": {"enabled": True}, "dashboard": {"enabled": True}}
    objects = render({"monitoring": monitoring, "autoscaling": {"enabled": True, "prometheusUrl": "unused"}})
    dashboard = objects["ConfigMap", "baton-dashboard"]["data"]["baton.json"]
    assert json.loads(dashboard) == json.loads((CHART / "dashboard.json").read_text())
    queries = [
        *dashboard_queries("serving/baton"),
        objects["ScaledObject", "baton-decode"]["spec"]["triggers"][0]["metadata"]["query"],
    ]
    asked = {labels for query in queries for labels in re.findall(r'{job="(.*?)", baton_cluster="(.*?)"', query)}
    monitors = [each["spec"]["podMetricsEndpoints"][0] for (kind, _), each in objects.items() if kind == "PodMonitor"]
    given = [{rule["targetLabel"]: rule["replacement"] for rule in monitor["relabelings"]} for monitor in monitors]
    assert asked == {(labels["job"], labels["baton_cluster"]) for labels in given} and len(asked) == 2


def test_grafana_is_pointed_at_the_dashboard_and_at_prometheus(compose):
    config = services(compose, "--profile=monitoring")
    mounts = {volume["target"]: DEPLOY / volume["source"] for volume in config["grafana"]["volumes"]}
    provided = {
        path.split("/")[-2]: yaml.safe_load(file.read_text()) for path, file in mounts.items() if "provisioning" in path
    }
    home = config["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert home.rpartition("/")[0] == provided["dashboards"]["providers"][0]["options"]["path"]
    assert mounts[home] == CHART / "dashboard.json"
    assert httpx.URL(provided["datasources"]["datasources"][0]["url"]).host in config
