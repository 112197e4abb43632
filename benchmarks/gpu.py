"""Baton on a GPU, beside the hardware's limits, transformers and vLLM. It downloads nothing: the weights are random.

python benchmarks/gpu.py [--vllm-python PATH] [--json FILE]
python benchmarks/gpu.py --rehearse    # a tiny model on the CPU: it checks the benchmark, and its figures mean nothing
"""

import dataclasses
import functools
import importlib.util
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import httpx
import typer
from rich.console import Console
from rich.table import Table

from baton.gpus import count_elsewhere
from gpu_parts import served
from gpu_parts.workload import FULL, REHEARSAL, Workload

DECODE_TARGET, PREFILL_TARGET, IDLE_TARGET = 0.75, 0.65, 0.05  # on an H100; decode's holds up to batch 32
_PART_DEADLINE_S = 180

Figures = dict[str, Any]


def run_part(name: str, folder: Path, python: str = sys.executable) -> Figures:
    """Each part has a process of its own, and so the whole GPU."""
    command = [python, "-m", f"gpu_parts.{name}", str(folder)]
    try:
        part = subprocess.run(
            command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=_PART_DEADLINE_S
        )
    except subprocess.TimeoutExpired:
        raise RuntimeError(f"{name} took over {_PART_DEADLINE_S} s") from None
    if part.returncode:
        raise RuntimeError(f"{name} failed:\n{part.stderr[-3000:]}")
    return json.loads((folder / "figures.json").read_text())


def parts(work: Workload, folder: Path, gpus: int, vllm_python: str | None) -> dict[str, Callable[[], Any]]:
    transports = ["tcp", *["ucx"] * bool(gpus and importlib.util.find_spec("ucxx")), *["nccl"] * (gpus > 1)]
    return {
        "device": lambda: run_part("device", folder),
        "baton": lambda: served.unified(work, folder),
        **{f"hand_off_{name}_s": functools.partial(served.hand_off_s, work, folder, name) for name in transports},
        "transformers": lambda: run_part("peer_transformers", folder),
        **({"vllm": lambda: run_part("peer_vllm", folder, vllm_python)} if vllm_python else {}),
    }


def report(work: Workload, figures: Figures) -> Table:
    device, ours = figures["device"], figures["baton"]
    peers = {name: figures[name] for name in ("transformers", "vllm") if name in figures}
    table = Table("", "Baton", "Share of the limit", "Target", *peers, box=None)

    def versus(share: float, target: float, under: bool = False) -> str:
        return f"{'under ' * under}{target:.0%}, {'met' if (share < target) == under else 'MISSED'}"

    for batch in map(str, work.batches):
        step_s = ours["decode_s"][batch]
        limit_s = work.decode_bytes(int(batch)) / device["copy_bytes_s"]
        cells = [f"{1e3 * s:.2f} ms ({limit_s / s:.0%})" for s in (peer["decode_s"][batch] for peer in peers.values())]
        target = versus(limit_s / step_s, DECODE_TARGET) if int(batch) <= 32 else ""
        table.add_row(
            f"Decode step, batch {batch}", f"{1e3 * step_s:.2f} ms", f"{limit_s / step_s:.0%}", target, *cells
        )
        idle = max(0.0, 1 - device["decode_s"][batch] / step_s)
        table.add_row("  device idle", f"{idle:.1%}", "", versus(idle, IDLE_TARGET, under=True))
    limit_s, prefill_s = work.prefill_flops() / device["matmul_flops_s"], ours["prefill_s"]
    cells = [f"{work.prompt / peer['prefill_s']:,.0f}/s ({limit_s / peer['prefill_s']:.0%})" for peer in peers.values()]
    rate, share = f"{work.prompt / prefill_s:,.0f} tokens/s", limit_s / prefill_s
    table.add_row(f"Prefill of {work.prompt:,}", rate, f"{share:.0%}", versus(share, PREFILL_TARGET), *cells)
    for transport, seconds in [(name.split("_")[2], s) for name, s in figures.items() if name.startswith("hand_off")]:
        limit_s = work.prompt * work.token_bytes / device["link_bytes_s"]
        table.add_row(
            f"Hand-off of {work.prompt:,}, {transport}", f"{1e3 * seconds:.1f} ms", f"{limit_s / seconds:.1%}"
        )
    return table


def main(
    rehearse: Annotated[bool, typer.Option("--rehearse", help="A tiny model on the CPU.")] = False,
    vllm_python: Annotated[str | None, typer.Option(help="A Python with vLLM, if this one has none.")] = None,
    json_file: Annotated[Path | None, typer.Option("--json", help="Write the measurements here too.")] = None,
) -> None:
    gpus, lack = (0, "") if rehearse else count_elsewhere()
    if not gpus and not rehearse:
        sys.exit(f"error: This benchmark needs a GPU, but {lack}.")
    work, console, figures = REHEARSAL if rehearse else FULL, Console(width=130, highlight=False), Figures()
    vllm_python = vllm_python or (sys.executable if gpus and importlib.util.find_spec("vllm") else None)
    with tempfile.TemporaryDirectory() as folder:
        work.write(Path(folder))
        failed = []
        for name, measure in parts(work, Path(folder), gpus, vllm_python).items():
            try:
                part = figures[name] = measure()
            except (RuntimeError, httpx.HTTPError) as error:
                print(f"{name} is left out: {error}", file=sys.stderr)
                failed.append(name)
                continue
            if name == "device":
                console.print(
                    f"{part['name']}, kernels {part['kernels']}\n"
                    f"Copy bandwidth {part['copy_bytes_s'] / 1e9:,.0f} GB/s, read and written. "
                    f"Matmul rate {part['matmul_flops_s'] / 1e12:,.2f} TFLOP/s.\n"
                )
            if json_file:
                json_file.write_text(json.dumps({"workload": dataclasses.asdict(work)} | figures, indent=2))
    console.print(report(work, figures) if {"device", "baton"} <= figures.keys() else figures)
    if failed:
        sys.exit(f"error: These parts failed: {', '.join(failed)}.")


if __name__ == "__main__":
    typer.run(main)
