"""`baton status`."""

import json
import time
from typing import Any

from rich.table import Table

from baton.cli.client import _connect, _get
from baton.settings import ClientSettings
from pool_tuner.report.terminal import make_console, plain

_EVENTS_SHOWN = 5


def show_status(to: ClientSettings, as_json: bool) -> None:
    with _connect(to, to.admin_key or (to.api_key[0] if to.api_key else None)) as client:
        cluster = _get(client, "/cluster", "workers")
    if as_json:
        print(json.dumps(cluster, indent=2))
        return
    table = Table(
        "worker", "role", "pid", "state", "running", "waiting", "blocks held", "preempted", box=None, pad_edge=False
    )
    for worker in cluster["workers"]:
        cells = [worker[name] for name in ("id", "role", "pid", "state", "running", "waiting")]
        table.add_row(*map(plain, [*cells, f"{worker['blocks_held']}/{worker['blocks_total']}", worker["preemptions"]]))
    console = make_console()
    console.print(table if cluster["workers"] else "No workers.")
    lines = [_why_idle(worker) for worker in cluster["workers"]]
    lines += map(_event_line, cluster["events"][-_EVENTS_SHOWN:])
    if cluster["random_weights"]:
        lines.append("Random weights (--load-format dummy): every answer is noise.")
    lines += [f"Requests in flight: {cluster['in_flight']}", cluster["bottleneck"]["text"], _recommendation(cluster)]
    console.print(plain("\n".join(filter(None, lines))), soft_wrap=True)


def _why_idle(worker: dict[str, Any]) -> str:
    reasons = [worker["mismatch"] and f"its {worker['mismatch']}.", worker["unreachable"], worker["fix"]]
    return f"{worker['id']} gets no requests: {' '.join(filter(None, reasons))}" if any(reasons) else ""


def _event_line(event: dict[str, Any]) -> str:
    return f"{time.strftime('%b %d %H:%M:%S', time.localtime(event['time']))}  {event['text']}"


def _recommendation(cluster: dict[str, Any]) -> str:
    """For the pools that the cluster has, or is told to have."""
    pools = {worker["role"] for worker in cluster["workers"]} | set(cluster["bottleneck"]["add"])
    sizes = [f"{count} {pool}" for pool, count in cluster["recommended"].items() if pool in pools]
    return f"Recommended for the present traffic: {' and '.join(sizes)}" if sizes else ""
