"""How a long-running command logs, runs and stops."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import sys
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any

import uvloop

from baton.settings import TelemetrySettings
from serving_core.rpc.sockets import allow_many_sockets
from serving_core.telemetry.log_writer import LogWriter
from serving_core.telemetry.logs import REQUESTS, JsonFormatter, PlainFormatter
from serving_core.telemetry.tracing import OtlpTracer, Tracer

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_YOUNG_OBJECTS = 20_000  # more than a step's tokens make, or those would be taken for old and set off full collections


def set_library_defaults() -> None:
    """Call it before the libraries are imported. Their start-up notes are noise here, and their threads unwanted."""
    for name, value in {
        "GRPC_VERBOSITY": "NONE",
        "GRPC_ENABLE_FORK_SUPPORT": "0",
        "TRANSFORMERS_VERBOSITY": "error",
        "HF_HUB_VERBOSITY": "error",
        "TOKENIZERS_PARALLELISM": "false",
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        "OPENBLAS_NUM_THREADS": "1",
    }.items():
        os.environ.setdefault(name, value)


class _LogHandler(logging.Handler):
    def __init__(self, outlet: LogWriter) -> None:
        super().__init__()
        self._outlet = outlet

    def emit(self, record: logging.LogRecord) -> None:
        try:
            # Looked up each time: while progress bars are drawn, it is replaced by a file that writes above them.
            sys.stderr.write(self.format(record) + "\n")
        except Exception:
            self.handleError(record)
        if record.levelno >= logging.ERROR:  # it may be the last thing that the process says
            self.flush()

    def flush(self) -> None:
        self._outlet.drain()


def _detach_output() -> LogWriter:
    """From now on, nothing that this process prints or logs can block it or raise."""
    outlet = LogWriter()
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name) or Path(os.devnull).open("w")  # noqa: SIM115  # None, if it was closed at the start
        setattr(sys, name, outlet.wrap(stream))
    return outlet


def prepare(label: str, telemetry: TelemetrySettings, *, quiet: bool = False) -> None:
    if telemetry.log_format == "json":
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    handler = _LogHandler(_detach_output())
    handler.setFormatter((JsonFormatter if telemetry.log_format == "json" else PlainFormatter)(label))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    REQUESTS.setLevel(logging.INFO if telemetry.log_requests else logging.WARNING)
    for name in ("baton", "proxy"):
        logging.getLogger(name).setLevel(logging.WARNING if quiet else logging.INFO)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until `stop_on_signals`, there is nothing to wind down


@contextlib.contextmanager
def tracing(label: str, telemetry: TelemetrySettings) -> Iterator[Tracer]:
    endpoint = telemetry.otlp_traces_endpoint
    with contextlib.closing(OtlpTracer(endpoint, f"baton-{label}") if endpoint else Tracer()) as tracer:
        yield tracer


def run(main: Coroutine[Any, Any, None]) -> None:
    allow_many_sockets()
    gc.set_threshold(_YOUNG_OBJECTS)
    with contextlib.suppress(asyncio.CancelledError):
        uvloop.run(main)


def exit_now() -> None:
    """Once all is closed. Taking torch apart takes a second, and can hang on NCCL while its graphs live."""
    logging.shutdown()
    os._exit(0)


def stop_on_signals() -> asyncio.Event:
    """From now on a signal cancels the calling task, once, so that it can wind down. A second sets the event."""
    task = asyncio.current_task()
    assert task
    hurry = asyncio.Event()
    stopping = False

    def stop(number: int) -> None:
        nonlocal stopping
        if not stopping:
            stopping = True
            task.cancel()
        elif number != signal.SIGHUP:  # a terminal that closes sends it twice
            hurry.set()

    for number in _heeded_signals():
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    return hurry


def on_stop_signals(stop: Callable[[], None]) -> asyncio.Event:
    """From now on each signal calls `stop`, and a second Ctrl-C sets the event.

    A second SIGTERM does not: each of a worker's ranks passes on the one that it gets.
    """
    hurry = asyncio.Event()
    heard: set[int] = set()

    def hear(number: int) -> None:
        if number == signal.SIGINT and number in heard:
            hurry.set()
        heard.add(number)
        stop()

    for number in _heeded_signals():
        asyncio.get_running_loop().add_signal_handler(number, hear, number)
    return hurry


def _heeded_signals() -> list[signal.Signals]:
    return [number for number in _STOP_SIGNALS if signal.getsignal(number) is not signal.SIG_IGN]  # as under nohup
