import fcntl
import os

from serving_core.telemetry.log_writer import LogWriter
from tests.support.waiting import wait_for


def test_lines_past_the_backlog_are_dropped_and_counted_once_the_reader_is_back(caplog):
    reading, writing = os.pipe()
    filling = os.write(writing, bytes(fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ)))
    with os.fdopen(reading, "rb") as reader, os.fdopen(writing, "w") as writer:
        stream = LogWriter(backlog_bytes=30).wrap(writer)
        for number in range(10, 100):
            print(number, file=stream)
        assert reader.read(filling + 30)[filling:].split() == [b"%d" % number for number in range(10, 20)]
        wait_for(lambda: "80 lines were dropped" in caplog.text)
