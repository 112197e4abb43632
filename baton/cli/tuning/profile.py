"""`baton bench` and `baton profile`: the commands that time real requests."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import grpc
import uvloop

from baton.cli.tuning.files import check_outputs, write_output
from baton.cli.tuning.trial_cluster import TrialCluster, trial_cluster, workers_of
from baton.hardware import cpu as machine
from baton.hardware.gpus import count_elsewhere, settle_device
from baton.settings import EngineSettings, as_flags
from pool_tuner.bench.endpoint import Endpoint, connect
from pool_tuner.profiling.fitting import fit_crowding, fit_overheads, fit_steps
from pool_tuner.profiling.profile import Profile, Sizes
from pool_tuner.profiling.trials import Trials
from pool_tuner.report.terminal import make_console, number, plain
from serving_core.cost_model.capacity import StepWork
from serving_core.errors import SetupError
from serving_core.sharding import ParallelConfig

_LEAST_ROOM = 32
_NOT_SIMULATED = {"speculate", "kv_offload_gb", "kv_offload_dir"}  # and so left off while profiling
# A profile is data, and may come from anyone. So it cannot ask for a model's code to be run.
KEPT_SETTINGS = {field.name for field in dataclasses.fields(EngineSettings)} - {
    "trust_remote_code",
    "threads",
    "pipeline_batches",
    *_NOT_SIMULATED,
}


def run_profile(
    model: str, out: Path, workers: int, seconds: float, engine: EngineSettings, degrees: Sequence[ParallelConfig]
) -> None:
    """The file is written after each degree, so that one that fails does not lose the others."""
    check_outputs([out])
    made: list[Profile] = []
    for degree in sorted(set(degrees), key=lambda degree: (degree.ranks, degree.pp)):
        made.append(make_profile(model, workers, seconds, engine, degree))
        write_output(out, made[0].model_copy(update={"others": tuple(made[1:])}).model_dump_json(indent=2))
    make_console(soft_wrap=True).print(plain(f"Wrote {out}"))


def make_profile(
    model: str, workers: int, seconds: float, engine: EngineSettings, degree: ParallelConfig = ParallelConfig()
) -> Profile:
    console, (settled, gpus) = make_console(soft_wrap=True), settle_device(engine, count_elsewhere)
    threads = engine.threads or max(1, machine.default_threads(machine.usable_cores()) // workers)
    if 0 < len(gpus) < 2 * degree.ranks and not engine.kv_blocks:
        console.print("Two workers share the GPUs here. Give --kv-blocks to simulate workers that have their own.")
    if engine.speculate != "none" or engine.kv_offload_gb:
        console.print("The simulator models neither --speculate nor --kv-offload-gb, so the profile is made without.")
    flags = {name: value for name, value in dataclasses.asdict(settled).items() if name not in _NOT_SIMULATED}
    flags |= {"prefill": 1, "decode": 1, "split": "always"}
    flags |= {f"{role}_{name}": count for role in ("prefill", "decode") for name, count in vars(degree).items()}
    flags |= {"pipeline_batches": 1}  # so that a step is timed through all stages, with no wait behind another
    flags |= {} if gpus else {"threads": threads}
    with console.status("Starting two workers") as status, trial_cluster(model, as_flags(flags)) as cluster:
        status.update(f"Timing their steps and transfers, for about {seconds:g} s")
        try:
            made = uvloop.run(_profile(cluster, model, threads, seconds, engine))
        except grpc.aio.AioRpcError as error:
            raise SetupError(f"A worker was lost while it was being profiled ({error.details()}).") from None
    step, sizes = made.step, made.sizes
    streams, chunk = min(32, sizes.batch_size), sizes.batch_tokens
    figures = {
        "A step of one stream": step.of(StepWork(1, 0, 512, 1)),
        f"A step of {streams} streams, 512 tokens each": step.of(StepWork(streams, 0, 512 * streams, streams)),
        f"A prompt's first {chunk} tokens": step.of(StepWork(chunk, chunk**2 / 2)),
        "A hand-off of as many": made.overheads.handoff_s + chunk * made.overheads.transfer_s,
    }
    console.print(plain(f"{made.describe()}; the fit is within {made.fit_error:.1%} of the steps timed, on average."))
    console.print("\n".join(f"  {name}: {number(1e3 * seconds)} ms" for name, seconds in figures.items()))
    slower = f"prompts {made.crowding.prompts:.0%} and streams {made.crowding.decodes:.0%} slower"
    console.print(f"  Beside another busy worker: {slower}")
    return made


async def _profile(cluster: TrialCluster, model: str, threads: int, seconds: float, engine: EngineSettings) -> Profile:
    async with connect(Endpoint(cluster.url)) as (client, _), workers_of(cluster, client.session) as workers:
        worker = await workers.describe()
        sizes = Sizes(
            **{
                name: worker[name]
                for name in ("max_model_len", "block_size", "block_bytes", "batch_tokens", "mixed_tokens")
            },
            blocks=worker["blocks_total"],
            batch_size=worker["seats"],
            waiting=engine.max_waiting,
            hold_s=engine.hold_timeout,
        )
        if sizes.max_request_tokens < _LEAST_ROOM or sizes.batch_tokens < 2:
            raise SetupError(f"Profiling needs room for {_LEAST_ROOM} tokens, and a --max-batch-tokens of 2 or more.")
        timings = await Trials(client, workers, sizes).run(seconds)
    step, fit_error = fit_steps(timings.steps)
    given = dataclasses.asdict(engine).items() - dataclasses.asdict(EngineSettings()).items()
    return Profile(
        model=str(Path(model).resolve()) if Path(model).is_dir() else model,
        device=worker["device"],
        threads=threads,
        tp=worker["tp"],
        pp=worker["pp"],
        transport=worker["transport"],
        settings={name: value for name, value in sorted(given) if name in KEPT_SETTINGS},
        sizes=sizes,
        step=step,
        overheads=fit_overheads(timings.lone, sizes),
        crowding=fit_crowding(timings.apart, timings.together, step),
        fit_error=fit_error,
    )
