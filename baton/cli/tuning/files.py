"""The commands' input and output files."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from baton.cli.tuning.settings import WorkloadSettings
from pool_tuner.workloads.scenarios import WorkloadSpec
from pool_tuner.workloads.traces import Meaning, read_trace
from serving_core.errors import SetupError


def read_recipe(load: WorkloadSettings) -> WorkloadSpec:
    trace, usual = None, WorkloadSpec()
    columns: dict[Meaning, str | None] = {
        "time": load.time_column,
        "input length": load.input_column,
        "output length": load.output_column,
    }
    named = {meaning: name for meaning, name in columns.items() if name}
    if named and not load.trace:
        raise SetupError("--time-column, --input-column and --output-column are for a --trace. Give one.")
    if load.trace:
        given = {"--input-len": load.input_len, "--output-len": load.output_len, "--prefix-len": load.prefix_len}
        given |= {"--length-spread": bool(load.length_spread)}
        given |= {f"--scenario {load.scenario}": load.scenario in ("chat", "shared-prefix")}
        if clash := next((name for name, value in given.items() if value), None):
            raise SetupError(
                f"--trace has the lengths, so {clash} cannot go with it. See --input-scale and --output-scale."
            )
        trace = read_trace(load.trace, time_unit=load.time_unit, date_order=load.date_order, named=named)
        if trace.timed and load.burstiness != 1:
            raise SetupError("--trace has the times, so --burstiness cannot go with it.")
    if load.time_scale != 1 and (load.rate or not (trace and trace.timed)):
        raise SetupError("--time-scale is for a --trace with times, in place of --rate.")
    fields: dict[str, Any] = {name: getattr(load, name) for name in vars(usual) if name in vars(load)}
    fields |= {"input_len": load.input_len or usual.input_len, "output_len": load.output_len or usual.output_len}
    fields |= {"trace": trace, "think_s": load.think_time}
    return WorkloadSpec(**fields)


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None] = ()) -> None:
    """Before the work, so that its result is not lost, and so that it replaces no input."""
    taken = [os.path.realpath(path) for path in inputs if path]
    for path in filter(None, outputs):
        if (real := os.path.realpath(path)) in taken:
            raise SetupError(f"{str(path)!r} is named twice, and would be overwritten. Give each file its own name.")
        taken.append(real)
        if os.path.isdir(real):  # noqa: PTH112
            raise SetupError(f"Cannot write {str(path)!r}: it is a folder. Name a file.")
        if not os.access(real if os.path.exists(real) else Path(real).parent, os.W_OK) and not _is_stream(path):  # noqa: PTH110
            raise SetupError(f"Cannot write {str(path)!r}: its folder is missing, or it is not yours to write.")


def write_output(path: Path, text: str) -> None:
    """A file that was there stays whole until the new one is."""
    try:
        if _is_stream(path):
            path.write_text(text + "\n", "utf-8")
            return
        with tempfile.TemporaryDirectory(dir=(real := path.resolve()).parent) as folder:
            (draft := Path(folder) / "draft").write_text(text + "\n", "utf-8")
            draft.replace(real)
    except OSError as error:
        raise SetupError(f"Cannot write {str(path)!r}: {error.strerror}.") from None


def _is_stream(path: Path) -> bool:
    return os.path.exists(path) and (not path.is_file() or path.is_relative_to("/dev"))  # noqa: PTH110
