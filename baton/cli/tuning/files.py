"""The commands' input and output files."""

import itertools
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from baton.cli.tuning.settings import WorkloadSettings
from pool_tuner.workloads.scenarios import WorkloadSpec
from pool_tuner.workloads.traces.trace import ColumnRole, Trace
from serving_core.errors import SetupError


def read_workload_spec(load: WorkloadSettings) -> WorkloadSpec:
    """Check that the workload's flags go together, and read its trace if it has one."""
    trace = _read_trace(load)
    timed = trace is not None and trace.timed
    if timed and load.burstiness != 1:
        raise SetupError("--trace has the times, so --burstiness cannot go with it.")
    if load.time_scale != 1 and (load.rate or not timed):
        raise SetupError("--time-scale is for a --trace with times, in place of --rate.")
    return WorkloadSpec(
        scenario=load.scenario,
        input_len=load.input_len or WorkloadSpec.input_len,
        output_len=load.output_len or WorkloadSpec.output_len,
        length_spread=load.length_spread,
        prefix_len=load.prefix_len,
        prefixes=load.prefixes,
        turns=load.turns,
        think_s=load.think_time,
        trace=trace,
        time_scale=load.time_scale,
        input_scale=load.input_scale,
        output_scale=load.output_scale,
        rate=load.rate,
        burstiness=load.burstiness,
        concurrency=load.concurrency,
        requests=load.requests,
        seed=load.seed,
    )


def _read_trace(load: WorkloadSettings) -> Trace | None:
    columns: dict[ColumnRole, str | None] = {
        "time": load.time_column,
        "input length": load.input_column,
        "output length": load.output_column,
    }
    chosen = {role: name for role, name in columns.items() if name}
    if not load.trace:
        if chosen:
            raise SetupError("--time-column, --input-column and --output-column are for a --trace. Give one.")
        return None

    length_flags = {
        "--input-len": load.input_len,
        "--output-len": load.output_len,
        "--prefix-len": load.prefix_len,
        "--length-spread": load.length_spread,
        f"--scenario {load.scenario}": load.scenario in ("chat", "shared-prefix"),
    }
    for flag, given in length_flags.items():
        if given:
            raise SetupError(
                f"--trace has the lengths, so {flag} cannot go with it. See --input-scale and --output-scale."
            )

    from pool_tuner.workloads.traces.reader import read_trace  # it imports pandas, which is slow to load

    return read_trace(load.trace, time_unit=load.time_unit, date_order=load.date_order, chosen=chosen)


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None] = ()) -> None:
    """Call this before the work, so that the result can be written and will replace no input."""
    # The functions of `os.path` answer for any path, where those of `Path` can raise.
    taken = [os.path.realpath(path) for path in inputs if path]
    for path in filter(None, outputs):
        real = os.path.realpath(path)
        if real in taken:
            raise SetupError(f"{str(path)!r} is named twice, and would be overwritten. Give each file its own name.")
        taken.append(real)
        if os.path.isdir(real):  # noqa: PTH112
            raise SetupError(f"Cannot write {str(path)!r}: it is a folder. Name a file.")
        must_be_writable = real if os.path.exists(real) else Path(real).parent  # noqa: PTH110
        if not os.access(must_be_writable, os.W_OK) and not _is_stream(path):
            raise SetupError(f"Cannot write {str(path)!r}: its folder is missing, or it is not yours to write.")


def write_output(path: Path, text: str) -> None:
    """A file that was already there stays whole until the new one is complete."""
    try:
        if _is_stream(path):
            path.write_text(text + "\n", "utf-8")
            return
        real = path.resolve()
        with tempfile.TemporaryDirectory(dir=real.parent) as folder:
            draft = Path(folder) / "draft"
            draft.write_text(text + "\n", "utf-8")
            draft.replace(real)
    except OSError as error:
        raise SetupError(f"Cannot write {str(path)!r}: {error.strerror}.") from None


def unused_json_path(name: str) -> Path:
    """NAME.json or else NAME-2.json and so on, in the current folder or, if that is read-only, the temporary one."""
    folder = Path.cwd() if os.access(".", os.W_OK) else Path(tempfile.gettempdir())
    path = folder / f"{name}.json"
    numbers = itertools.count(2)
    while os.path.lexists(path):
        path = folder / f"{name}-{next(numbers)}.json"
    return path


def _is_stream(path: Path) -> bool:
    """Whether this is a pipe or a device, such as /dev/stdout, which cannot be replaced."""
    return os.path.exists(path) and (not path.is_file() or path.is_relative_to("/dev"))  # noqa: PTH110
