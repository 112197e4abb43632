"""The `baton` command. Each command imports what it needs when it runs, so that `--help` and errors are quick."""

import inspect
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, get_args

import typer

from baton.cli.environment import settle_variables
from baton.cli.tuning.settings import (
    EndpointSettings,
    HardwareSettings,
    RunSettings,
    SimulatedLimits,
    TuneSettings,
    WorkloadSettings,
)
from baton.credentials import check_redis_password
from baton.launch import process
from baton.launch.supervisor import ERROR_PREFIX
from baton.settings import (
    DEFAULT_MODEL,
    ClientSettings,
    ClusterSettings,
    Degrees,
    DoctorSettings,
    EngineSettings,
    ProxySettings,
    Role,
    RoutingSettings,
    TargetSettings,
    TelemetrySettings,
    WorkerCounts,
    WorkerSettings,
    flag,
    with_flags,
)
from serving_core.errors import SetupError
from serving_core.sharding import ParallelConfig

app = typer.Typer(
    help="An LLM server that runs prefill and decode in separate worker pools.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Model = Annotated[str, typer.Argument(help="A Hugging Face name or a folder.")]

_ROLE_HELP = {
    "prefill": "Run one worker that computes prompts for decode workers.",
    "decode": "Run one worker that generates answers from the KV of prefill workers.",
    "unified": "Run one worker that computes its own prompts and answers them.",
}


@app.command()
@with_flags
def up(
    *,
    model: Model = DEFAULT_MODEL,
    layout: WorkerCounts,
    degrees: Degrees,
    front: ProxySettings,
    redis: Annotated[
        str | None, flag("The directory.", metavar="URL", show_default="a private Redis, else embedded")
    ] = None,
    engine: EngineSettings,
    cluster: ClusterSettings,
    telemetry: TelemetrySettings,
) -> None:
    """Run a proxy, its workers and the directory on this machine."""
    check_redis_password(redis)
    _refuse_one_workers_degrees(degrees)
    process.prepare("proxy", telemetry)
    from baton.launch import up as launcher

    with process.tracing("proxy", telemetry) as tracer:
        process.run(launcher.up(model, layout, degrees, redis, front, engine, cluster, telemetry, tracer))


def _add_worker_command(role: Role) -> None:
    @app.command(role, help=_ROLE_HELP[role])
    @with_flags
    def command(
        *,
        model: Model = DEFAULT_MODEL,
        place: WorkerSettings,
        engine: EngineSettings,
        cluster: ClusterSettings,
        telemetry: TelemetrySettings,
        quiet: Annotated[bool, flag("Log only warnings.")] = False,
    ) -> None:
        check_redis_password(place.redis)
        process.prepare(role, telemetry, quiet=quiet)
        from baton.launch import progress
        from baton.worker import main as worker

        progress.show_own_progress(f"{role} worker", telemetry.log_format, quiet=quiet)
        with process.tracing(role, telemetry) as tracer:
            process.run(worker.serve(model, role, place, engine, cluster, tracer))
        process.exit_now()


for _role in get_args(Role):
    _add_worker_command(_role)


@app.command()
@with_flags
def proxy(
    *,
    redis: Annotated[str, flag("The directory, such as redis://HOST:6379.", metavar="URL")],
    front: ProxySettings,
    cluster: ClusterSettings,
    telemetry: TelemetrySettings,
) -> None:
    """Run the OpenAI-compatible proxy over the workers that are registered in Redis."""
    check_redis_password(redis)
    process.prepare("proxy", telemetry)
    from baton.launch import up as launcher

    with process.tracing("proxy", telemetry) as tracer:
        process.run(launcher.proxy_alone(redis, front, cluster, tracer))


@app.command()
@with_flags
def status(*, to: ClientSettings, json: Annotated[bool, flag("Print /cluster as it comes.")] = False) -> None:
    """Show the workers and their load."""
    from baton.cli.status import show_status

    show_status(to, json)


@app.command()
@with_flags
def chat(
    *,
    to: ClientSettings,
    system: Annotated[str | None, flag("A system message.")] = None,
    temperature: Annotated[float, flag("0 is greedy.", min=0)] = 0.7,
    max_tokens: Annotated[int, flag("Most tokens in an answer.", min=1)] = 512,
) -> None:
    """Chat in the terminal, with each answer's TTFT and tokens a second."""
    from baton.cli.chat import run_chat

    run_chat(to, system, temperature, max_tokens)


@app.command()
@with_flags
def doctor(*, scope: DoctorSettings, cluster: ClusterSettings) -> None:
    """Check this machine, and with --redis a running cluster, and say how to mend what is wrong."""
    from baton.cli.doctor.examination import examine

    if not examine(scope, cluster):
        raise typer.Exit(1)


@app.command()
@with_flags
def bench(
    *, to: ClientSettings, endpoint: EndpointSettings, load: WorkloadSettings, aim: TargetSettings, run: RunSettings
) -> None:
    """Send a workload to any OpenAI-compatible server, and report its latency, throughput and goodput."""
    from baton.cli.tuning.bench import run_bench

    run_bench(to, endpoint, load, aim, run)


@app.command()
@with_flags
def profile(
    *,
    model: Model = DEFAULT_MODEL,
    out: Annotated[Path, flag("Where to write the profile.", metavar="FILE")],
    workers: Annotated[
        int, flag("On a CPU: how many workers, or their ranks, will share this machine's cores.", min=1)
    ] = 2,
    seconds: Annotated[float, flag("About how long to measure for, once the workers are up.", min=1, max=3600)] = 45,
    tp: Annotated[
        list[int] | None, flag("A tensor parallelism to time. Repeatable.", min=1, max=256, show_default="1")
    ] = None,
    pp: Annotated[
        list[int] | None,
        flag("A pipeline parallelism to time, with each --tp. Repeatable.", min=1, max=256, show_default="1"),
    ] = None,
    engine: EngineSettings,
) -> None:
    """Time a worker's steps and transfers on this hardware, for `simulate` and `tune`."""
    from baton.cli.tuning.profile import run_profile

    run_profile(model, out, workers, seconds, engine, [ParallelConfig(a, b) for a in tp or [1] for b in pp or [1]])


@app.command()
@with_flags
def simulate(
    *,
    profile: Annotated[Path, flag("From `baton profile`.", metavar="FILE")],
    layout: WorkerCounts,
    degrees: Degrees,
    limits: SimulatedLimits,
    hardware: HardwareSettings,
    load: WorkloadSettings,
    routing: RoutingSettings,
    run: RunSettings,
) -> None:
    """Predict what `baton bench` would report of a cluster, without running one."""
    from baton.cli.tuning.simulate import run_simulate

    run_simulate(profile, layout, degrees, limits, hardware, load, routing, run)


@app.command()
@with_flags
def tune(
    *,
    model: Annotated[str | None, typer.Argument(help="To profile first.", show_default=DEFAULT_MODEL)] = None,
    search: TuneSettings,
    hardware: HardwareSettings,
    load: WorkloadSettings,
    aim: TargetSettings,
) -> None:
    """Find the layout of some workers that has the most goodput, and what limits it."""
    from baton.cli.tuning.tune import run_tune

    run_tune(model, search, hardware, load, aim)


def _refuse_second_values(words: Sequence[str]) -> None:
    """vLLM takes several values after one flag. Here the second would be looked up on the hub as MODEL, key or not."""
    for flag_word, second in zip(words, words[2:], strict=False):
        is_model = second.startswith("-") or "/" in second or Path(second).is_dir()
        if flag_word in ("--api-key", "--served-model-name") and not is_model:
            raise SetupError(f"{flag_word} takes one value. Repeat the flag for another, and put MODEL before it.")


def _refuse_one_workers_degrees(degrees: Degrees) -> None:
    """`up` would pass over BATON_TP, which is a single worker's, and run with one rank."""
    for kind in ("tp", "pp"):
        name = f"BATON_{kind.upper()}"
        is_set = os.environ.get(name, "") not in ("", "1")
        if is_set and all(getattr(degrees.of(role), kind) == 1 for role in get_args(Role)):
            raise SetupError(
                f"{name} is for one worker. Give `up` --prefill-{kind}, --decode-{kind} or --unified-{kind}."
            )


def known_variables() -> set[str]:
    """Those of every command, as one shell or file often serves several."""
    commands = (command.callback for command in app.registered_commands if command.callback)
    return {f"BATON_{name.upper()}" for command in commands for name in inspect.signature(command).parameters}


def _warn_of(unknown: Sequence[str]) -> None:
    """They are then unset, so that the processes that this one starts do not say it again."""
    for name in unknown:
        del os.environ[name]
    if unknown:
        print(f"warning: Baton has no setting named {', '.join(unknown)}. docs/cli.md lists all.", file=sys.stderr)


def main() -> None:
    try:
        process.set_library_defaults()
        _refuse_second_values(sys.argv[1:])
        _warn_of(settle_variables(os.environ, known_variables()))
        app(prog_name="baton")
    except SetupError as error:
        sys.exit(ERROR_PREFIX + " ".join(str(error).splitlines()))
