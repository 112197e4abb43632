"""A process that compiles grammars on trial, and the handle by which the proxy talks to it.

It reads the tokenizer once, and forks for each grammar. So one that overflows the stack, or runs out of time or memory,
costs only a fork.
"""

import contextlib
import os
import resource
import signal
import struct
import subprocess
import sys
import threading
from typing import IO

from proxy.errors import ApiError
from serving_core.errors import InvalidRequest
from serving_core.logits.grammar import WORKER_STACK_BYTES, GrammarCompiler
from serving_core.rpc import baton_pb2 as pb

OUT_OF_TIME = "out of time"

_MEMORY_BYTES = 4 << 30
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)
_LENGTH = struct.Struct("<I")


class Helper:
    """Starts its process when it is first asked, and again if that has died. `ask` blocks, for one thread at a time."""

    def __init__(self, model: bytes, vocab_size: int, cpu_s: float) -> None:
        """`model` is a serialised TextModel."""
        self._model = model
        self._command = [sys.executable, "-P", "-m", __name__, str(vocab_size), str(cpu_s)]
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._closed = False

    def ask(self, grammar: str) -> str:
        """What is wrong with the grammar: empty if nothing, or OUT_OF_TIME."""
        messages = [grammar.encode()]
        with self._lock:
            if self._closed:
                raise ApiError(503, "This model is no longer served. Try again.")
            if self._process is None or self._process.poll() is not None:
                self._process = self._start()
                messages.insert(0, self._model)
            process = self._process
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            for message in messages:
                _write(process.stdin, message)
        fault = _read(process.stdout)
        if fault is None:
            raise ApiError(503, f"The process that checks schemas ended with status {process.wait()}. Try again.")
        return fault.decode()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._process and self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with its fork
            self._process.wait()

    def _start(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # a panic would quote the schema
            start_new_session=True,  # it ends when its input does
        )


def _write(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(_LENGTH.pack(len(message)) + message)
    pipe.flush()


def _read(pipe: IO[bytes]) -> bytes | None:
    header = pipe.read(_LENGTH.size)
    return pipe.read(_LENGTH.unpack(header)[0]) if header else None


def _serve(vocab_size: int, cpu_s: float) -> None:
    grammars = GrammarCompiler(pb.TextModel.FromString(_read(sys.stdin.buffer) or b""), vocab_size)
    while grammar := _read(sys.stdin.buffer):
        _write(sys.stdout.buffer, _try_in_a_fork(grammars, grammar.decode(), cpu_s))


def _try_in_a_fork(grammars: GrammarCompiler, grammar: str, cpu_s: float) -> bytes:
    from_fork, to_parent = os.pipe()
    fork = os.fork()
    if not fork:
        signal.setitimer(signal.ITIMER_PROF, cpu_s)  # unhandled, its signal ends the fork
        compiling = threading.Thread(target=_compile_and_exit, args=(grammars, grammar, to_parent))
        compiling.start()
        compiling.join()
        os._exit(1)
    os.close(to_parent)
    with os.fdopen(from_fork, "rb") as pipe:
        fault = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
    if status == -signal.SIGPROF:
        return OUT_OF_TIME.encode()
    if -status in _CRASHES:
        return b"it is too large or too deeply nested to compile"
    if status:
        sys.exit(abs(status))  # which is no verdict on the grammar
    return fault


def _compile_and_exit(grammars: GrammarCompiler, grammar: str, to_parent: int) -> None:
    try:
        grammars.compile(grammar)
    except InvalidRequest as error:
        os.write(to_parent, str(error).encode())
    os._exit(0)


if __name__ == "__main__":
    os.nice(5)
    for kind, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, _MEMORY_BYTES)):
        with contextlib.suppress(ValueError, OSError):  # it is lower already
            resource.setrlimit(kind, (most, most))
    threading.stack_size(WORKER_STACK_BYTES // 4)
    _serve(int(sys.argv[1]), float(sys.argv[2]))
