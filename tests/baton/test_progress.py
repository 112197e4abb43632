"""What a start shows, on a terminal and off one."""

import contextlib
import logging
import os
import pty
import re
import subprocess
import sys
import threading

import pytest

from baton.launch.progress import Lines
from model_engine.loading.progress import Progress
from tests.support.cluster import BATON
from tests.support.waiting import wait_for

LOAD = """
import sys
from baton.launch import progress
from model_engine.loading.progress import Counter
progress.show_own_progress("decode worker", sys.argv[1], quiet=False)
for stage in ("Hashing", "Reading"):
    counter = Counter(stage, progress.report, 16 * 10**9)
    for _ in range(1000):
        counter.add(16 * 10**6)
print("done", file=sys.stderr)
"""


@contextlib.contextmanager
def on_a_terminal(command):
    """Gives a function that returns all that the command has written so far."""
    ours, theirs = pty.openpty()
    written = bytearray()

    def read():
        with contextlib.suppress(OSError):  # Linux raises it once the other end is closed
            while data := os.read(ours, 65536):
                written.extend(data)

    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        reader = threading.Thread(target=read)
        reader.start()
        try:
            yield lambda: written.decode(errors="replace")
        finally:
            process.terminate()
            reader.join()
            os.close(ours)


@pytest.mark.slow
def test_a_worker_on_a_terminal_draws_a_bar_for_each_stage():
    with on_a_terminal([sys.executable, "-c", LOAD, "plain"]) as output:
        wait_for(lambda: "done" in output())
    for stage in ("Hashing", "Reading"):
        assert re.search(f"decode worker: {stage} .*━.* 16.00 of 16.00 GB", output())


@pytest.mark.slow
def test_json_logs_and_pipes_get_no_control_characters():
    with on_a_terminal([sys.executable, "-c", LOAD, "json"]) as output:
        wait_for(lambda: "done" in output())
    piped = subprocess.run([sys.executable, "-c", LOAD, "plain"], capture_output=True, text=True)
    assert output().strip() == piped.stderr.strip() == "done"


@pytest.mark.parametrize(("seconds", "lines"), [(9, 0), (25, 2), (3600, 5)])
def test_off_a_terminal_only_a_long_load_logs_and_only_a_few_lines(caplog, seconds, lines):
    caplog.set_level(logging.INFO, "baton")
    times = iter(seconds * percent / 100 for percent in range(101))
    display = Lines(lambda: next(times))
    for percent in range(101):
        display.show("decode worker", Progress("Reading", percent * 10**9, 10**11))
    assert len(caplog.messages) == lines
    assert all(re.fullmatch(r"decode worker: Reading, [\d.]+ of 100.00 GB", line) for line in caplog.messages)


@pytest.mark.slow
def test_up_draws_a_bar_for_each_worker_from_its_reports(tiny_model):
    with on_a_terminal([*BATON, "up", tiny_model, "--port=0", "--kernels=reference"]) as output:
        wait_for(lambda: "Ready in" in output() or "error: " in output(), 240)
    for name in ("prefill worker 1", "decode worker 2"):
        assert f"{name}: Starting" in output() and f"{name}: Preparing the kernels" in output()
    assert "progress: " not in output() and "Traceback" not in output()
