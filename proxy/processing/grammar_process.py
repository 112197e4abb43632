"""The helper process of grammar_check.py, and the handle by which the proxy talks to it.

The process reads the tokenizer once, and forks for each grammar. So a grammar that overflows the stack, or runs out of
time or memory, costs only a fork. Each message on its pipes is a length and then that many bytes: the model goes in
first, and then each grammar that goes in is answered by what is wrong with it.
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

_MAX_MEMORY_BYTES = 4 << 30
_CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)
_LENGTH = struct.Struct("<I")


class GrammarProcess:
    """The proxy's handle on one helper process, which is started when first needed, and again if it has died."""

    def __init__(self, model: bytes, vocab_size: int, cpu_s: float) -> None:
        """`model` is a serialised TextModel."""
        self._model = model
        self._command = [sys.executable, "-P", "-m", __name__, str(vocab_size), str(cpu_s)]
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._closed = False

    def try_compile(self, grammar: str) -> str:
        """Return what is wrong with the grammar: empty if nothing, or OUT_OF_TIME. One thread at a time may call it."""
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
                _write_message(process.stdin, message)
        problem = _read_message(process.stdout)
        if problem is None:
            raise ApiError(503, f"The process that checks schemas ended with status {process.wait()}. Try again.")
        return problem.decode()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._process and self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # and its fork with it
            self._process.wait()

    def _start(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # a panic would quote the schema
            start_new_session=True,  # Ctrl-C does not reach it. It ends when its input does.
        )


def _write_message(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(_LENGTH.pack(len(message)) + message)
    pipe.flush()


def _read_message(pipe: IO[bytes]) -> bytes | None:
    header = pipe.read(_LENGTH.size)
    if not header:
        return None
    (length,) = _LENGTH.unpack(header)
    return pipe.read(length)


def _serve(vocab_size: int, cpu_s: float) -> None:
    model = pb.TextModel.FromString(_read_message(sys.stdin.buffer) or b"")
    compiler = GrammarCompiler(model, vocab_size)
    while grammar := _read_message(sys.stdin.buffer):
        _write_message(sys.stdout.buffer, _try_in_a_fork(compiler, grammar.decode(), cpu_s))


def _try_in_a_fork(compiler: GrammarCompiler, grammar: str, cpu_s: float) -> bytes:
    from_fork, to_parent = os.pipe()
    pid = os.fork()
    if pid == 0:
        signal.setitimer(signal.ITIMER_PROF, cpu_s)  # its signal has no handler, and so ends the fork
        # A new thread has the stack size that `_main` sets.
        compiling = threading.Thread(target=_compile_and_exit, args=(compiler, grammar, to_parent))
        compiling.start()
        compiling.join()
        os._exit(1)
    os.close(to_parent)
    with os.fdopen(from_fork, "rb") as pipe:
        problem = pipe.read()
    _, wait_status = os.waitpid(pid, 0)
    status = os.waitstatus_to_exitcode(wait_status)
    if status == -signal.SIGPROF:
        return OUT_OF_TIME.encode()
    if -status in _CRASH_SIGNALS:
        return b"it is too large or too deeply nested to compile"
    if status:
        sys.exit(abs(status))  # this says nothing about the grammar, so the proxy answers with a 503
    return problem


def _compile_and_exit(compiler: GrammarCompiler, grammar: str, to_parent: int) -> None:
    try:
        compiler.compile(grammar)
    except InvalidRequest as error:
        os.write(to_parent, str(error).encode())
    os._exit(0)


def _main() -> None:
    os.nice(5)
    for kind, limit in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, _MAX_MEMORY_BYTES)):
        with contextlib.suppress(ValueError, OSError):  # the limit is lower already
            resource.setrlimit(kind, (limit, limit))
    # A grammar that compiles on a quarter of a worker's stack is safe on the whole of it.
    threading.stack_size(WORKER_STACK_BYTES // 4)
    _serve(vocab_size=int(sys.argv[1]), cpu_s=float(sys.argv[2]))


if __name__ == "__main__":
    _main()
