"""Reads the Grafana dashboard."""

import json

from scripts.compose_check.docker import DEPLOY


def dashboard_queries(cluster: str) -> list[str]:
    """Each panel's PromQL, with the variables filled in as Grafana would send them."""
    dashboard = json.loads((DEPLOY / "helm/baton/dashboard.json").read_text())
    queries = []
    for panel in dashboard["panels"]:
        for target in panel.get("targets", []):
            query = target["expr"].replace("$cluster", cluster).replace("$__rate_interval", "5m")
            queries.append(query)
    return queries
