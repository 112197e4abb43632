"""Standard output and error that never block or fail, so that a log cannot stop a server."""

import io
import logging
import os
import queue
import select
import threading
from typing import TextIO

log = logging.getLogger(__name__)

_BACKLOG_BYTES = 4 << 20
_DRAIN_TIMEOUT_S = 0.5


class LogWriter:
    """A thread that does the writing.

    Lines that do not fit its backlog, or that cannot be written, are dropped and counted.
    """

    def __init__(self, backlog_bytes: int = _BACKLOG_BYTES) -> None:
        self._backlog_bytes = backlog_bytes
        self._queue: queue.SimpleQueue[tuple[int, bytes] | threading.Event] = queue.SimpleQueue()
        # Reentrant, as a signal handler or a finalizer may log in the middle of `put`.
        self._lock = threading.RLock()
        self._waiting_bytes = 0
        self._lost_lines = 0
        self._stuck = False
        threading.Thread(target=self._write_all, name="log writer", daemon=True).start()

    def wrap(self, stream: TextIO) -> TextIO:
        """A stream to the same place as `stream`, by way of this thread."""
        stream.flush()
        return _Stream(self, stream)

    def put(self, descriptor: int, data: bytes) -> None:
        with self._lock:
            if self._waiting_bytes + len(data) > self._backlog_bytes:
                self._lost_lines += data.count(b"\n")
                return
            self._waiting_bytes += len(data)
        self._queue.put((descriptor, data))

    def drain(self) -> None:
        """Wait briefly for the backlog to be written.

        After one wait has timed out, there is no other until the writer has caught up.
        """
        if self._waiting_bytes and not self._stuck:
            written = threading.Event()
            self._queue.put(written)
            self._stuck = not written.wait(_DRAIN_TIMEOUT_S)

    def _write_all(self) -> None:
        while True:
            item = self._queue.get()
            if isinstance(item, threading.Event):
                item.set()
                continue
            descriptor, data = item
            written = _write(descriptor, data)
            with self._lock:
                self._waiting_bytes -= len(data)
                if not written:
                    self._lost_lines += data.count(b"\n")
                if self._waiting_bytes or not written:
                    continue
                self._stuck = False
                lost_lines = self._lost_lines
                self._lost_lines = 0
            if lost_lines:
                log.warning("%d lines were dropped, as the log was not being read or could not be written.", lost_lines)


class _Stream(io.TextIOWrapper):
    """Hands each line over as it ends. Only `flush` waits, so that the last lines get out at exit."""

    def __init__(self, writer: LogWriter, original: TextIO) -> None:
        super().__init__(_File(writer, original.fileno()), original.encoding, "backslashreplace", line_buffering=True)
        self._writer = writer
        self._original = original  # collecting it would close the descriptor

    def flush(self) -> None:
        super().flush()
        self._writer.drain()


class _File(io.BufferedIOBase):
    name = "<log writer>"

    def __init__(self, writer: LogWriter, descriptor: int) -> None:
        self._writer = writer
        self._descriptor = descriptor

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self._writer.put(self._descriptor, bytes(data))
        return len(data)


def _write(descriptor: int, data: bytes) -> bool:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:  # the pipe's creator made it non-blocking
            select.select([], [descriptor], [])
        except OSError:
            return False
    return True
