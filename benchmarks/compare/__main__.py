"""The commands behind `make compare-install` and `make compare`. docs/performance.md has the method."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import psutil
import typer

from compare.install import InstallError, Peers, install
from compare.report import print_report
from compare.servers import SERVER_NAMES, describe_machine, is_baton, memory_needed_gib, server_named
from compare.turns import Record, RunningServer, Turn, plan_turns, read_latest, take_turns
from compare.workloads import WORKLOADS
from harness.command_line import check_names, fail, interrupt_on_stop_signals
from harness.server_process import Failure, Server, running

DEFAULT_SERVERS = ["llama-64", "vllm", "vllm-64", "vllm-32", "baton-split", "baton-unified"]

_DEFAULT_PEERS = Path.home() / ".cache" / "baton" / "peers"
_DEFAULT_FOLDER = Path(__file__).resolve().parents[2] / ".compare"
_START_LIMIT_S = 3600  # vLLM compiles for minutes, and far longer on a busy machine

PeersOption = Annotated[Path, typer.Option(help="Where the peers are installed.")]
FolderOption = Annotated[Path, typer.Option(help="Where figures.jsonl and the servers' logs go.")]

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.command("install")
def install_command(peers: PeersOption = _DEFAULT_PEERS) -> None:
    """Install vLLM and llama.cpp at their pinned versions. It goes on from where it was stopped."""
    try:
        install(Peers(peers.resolve()))
    except (InstallError, OSError) as error:
        fail(str(error))
    print(f"The peers are in {peers}.")


@app.command("run")
def run_command(
    servers: Annotated[
        list[str] | None,
        typer.Argument(
            help=f"Of {', '.join(SERVER_NAMES)}. Default: {' '.join(DEFAULT_SERVERS)}. "
            "One may name its own workloads, as in vllm:batch,chat."
        ),
    ] = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(help=f"Run only this one; repeatable. Of {', '.join(WORKLOADS)}."),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Of each workload but goodput.")] = 3,
    goodput_rounds: Annotated[int, typer.Option(min=1, help="One takes minutes a server.")] = 1,
    minutes: Annotated[float | None, typer.Option(min=0, help="The time budget, from the first turn on.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Take only the turns that have no figures yet.")] = False,
    wait_for: Annotated[
        Path | None,
        typer.Option(help="Start the peers, which is slow, and go on once this file exists."),
    ] = None,
    vllm_kv_gib: Annotated[int, typer.Option(min=1, help="The KV cache of each vLLM server.")] = 4,
    folder: FolderOption = _DEFAULT_FOLDER,
    peers: PeersOption = _DEFAULT_PEERS,
) -> None:
    """Race Baton's layouts against vLLM and llama.cpp, in turns, on this machine's cores."""
    workloads_by_server = choose_workloads(servers or DEFAULT_SERVERS, workload or list(WORKLOADS))
    planned = plan_turns(workloads_by_server, rounds, goodput_rounds)
    file = folder.resolve() / "figures.jsonl"
    if file.exists():
        _check_resumable(file, resume)

    turns = _turns_left(planned, file)
    names = list(dict.fromkeys(turn.server for turn in turns))
    _check_memory(names, vllm_kv_gib)

    budget_s = None if minutes is None else 60 * minutes
    interrupt_on_stop_signals()
    try:
        chosen = {name: server_named(name, Peers(peers.resolve()), vllm_kv_gib) for name in names}
        _race(turns, chosen, file, budget_s, wait_for)
    except (Failure, InstallError, OSError) as error:
        fail(str(error))
    except KeyboardInterrupt:
        print("\nInterrupted. The servers have been ended.")

    if file.exists():
        print_report(_read(file))
        print(f"\nThe figures are in {file}.", flush=True)
    left = _turns_left(planned, file)
    if left:
        fail(f"{len(left)} of {len(planned)} turns have no figures. Add --resume to take them.")


@app.command("report")
def report_command(folder: FolderOption = _DEFAULT_FOLDER) -> None:
    """Print the report of an earlier race, or of one that is still running."""
    print_report(_read(folder / "figures.jsonl"))


def choose_workloads(servers: Sequence[str], allowed: Sequence[str]) -> dict[str, list[str]]:
    """The workloads of each server, from arguments like `vllm` and `vllm:batch,chat`."""
    check_names("workload", allowed, WORKLOADS)
    workloads_by_server: dict[str, list[str]] = {}
    for argument in servers:
        name, _, listed = argument.partition(":")
        own = listed.split(",") if listed else allowed
        check_names("server", [name], SERVER_NAMES)
        check_names("workload", own, WORKLOADS)
        workloads_by_server.setdefault(name, []).extend(each for each in own if each in allowed)
    if not any(workloads_by_server.values()):
        fail(f"None of these servers takes {' or '.join(allowed)}, so there is nothing to run.")
    return workloads_by_server


def _race(
    turns: Sequence[Turn], servers: Mapping[str, Server], file: Path, budget_s: float | None, wait_for: Path | None
) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        started = {}
        for name, server in servers.items():
            if not is_baton(name):
                started[name] = _start(name, server, file.parent, stack)
        if wait_for:
            print(f"Waiting until {wait_for} exists.", flush=True)
            while not wait_for.exists():
                time.sleep(0.5)
        # Baton plans by the step times that it has seen, so it starts on the quiet machine.
        for name, server in servers.items():
            if is_baton(name):
                started[name] = _start(name, server, file.parent, stack)
        take_turns(turns, started, describe_machine(), file, budget_s)


def _start(name: str, server: Server, folder: Path, stack: contextlib.ExitStack) -> RunningServer:
    """The server runs until `stack` closes."""
    log = folder / f"{name}.log"
    print(f"Starting {name}: {server.setting}", flush=True)
    try:
        url = stack.enter_context(running(server, log, time.monotonic() + _START_LIMIT_S))
    except Failure as failure:
        raise Failure(f"{name} did not start: {failure}. See {log}.") from None
    return RunningServer(url, server.setting, log)


def _turns_left(planned: Sequence[Turn], file: Path) -> list[Turn]:
    records = _read(file) if file.exists() else []
    done = {record.turn for record in records if not record.error}
    return [turn for turn in planned if turn not in done]


def _check_memory(names: Sequence[str], vllm_kv_gib: int) -> None:
    needed_gib = sum(memory_needed_gib(name, vllm_kv_gib) for name in names)
    total_gib = psutil.virtual_memory().total / 2**30
    if needed_gib > total_gib:
        fail(
            f"Together these servers need about {needed_gib:.1f} GiB of memory, and there are "
            f"{total_gib:.1f}. Name fewer servers, or lower --vllm-kv-gib."
        )


def _check_resumable(file: Path, resume: bool) -> None:
    if not resume:
        fail(f"{file} has an earlier race. Add --resume, name another --folder, or remove it.")
    machine = describe_machine()
    for record in _read(file):
        if record.machine != machine:
            fail(f"{file} is from {record.machine}, and this is {machine}. Name another --folder.")


def _read(file: Path) -> list[Record]:
    try:
        return read_latest(file)
    except (OSError, ValueError) as error:
        fail(str(error))


if __name__ == "__main__":
    app()
