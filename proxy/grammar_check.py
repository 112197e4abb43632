"""Tries each new grammar in a helper process, before a worker sees it.

A hostile schema can overflow llguidance's stack, or keep it busy for minutes. Here that costs only the helper.
"""

import asyncio
import contextlib
import hashlib
import os
import resource
import signal
import struct
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from typing import IO

from proxy import limits
from proxy.errors import ApiError
from serving_core.errors import InvalidRequest
from serving_core.grammar import WORKER_STACK_BYTES, Grammars
from serving_core.messages import baton_pb2 as pb

_HELPERS = 2  # so that one slow schema does not hold up the others
_WAIT_S = 60.0
_REMEMBERED = 4096
_HELPER_MEMORY_BYTES = 4 << 30
_LENGTH = struct.Struct("<I")


class GrammarChecker:
    def __init__(self, model: pb.TextModel, vocab_size: int, cpu_s: float = limits.SCHEMA_CPU_S) -> None:
        self._model, self._arguments = model.SerializeToString(), (str(vocab_size), str(cpu_s))
        # Threads, as the event loop's own way to start a process is a fork, which stalls it while memory is mapped.
        self._threads = ThreadPoolExecutor(_HELPERS, "grammar check")
        self._helpers: dict[int, subprocess.Popen[bytes]] = {}  # by thread
        self._passed = OrderedDict[bytes, None]()
        self._closed = False

    async def check(self, grammar: str, param: str) -> None:
        if (digest := hashlib.sha256(grammar.encode()).digest()) in self._passed:
            return
        try:
            async with asyncio.timeout(_WAIT_S):
                fault = await asyncio.get_running_loop().run_in_executor(self._threads, self._ask, grammar)
        except TimeoutError:
            raise ApiError(429, "Too many schemas are waiting to be compiled. Try again shortly.") from None
        if fault:
            raise ApiError(400, f"{param}: {fault.rstrip('.')}.", param)
        self._passed[digest] = None
        if len(self._passed) > _REMEMBERED:
            self._passed.popitem(last=False)

    async def close(self) -> None:
        self._closed = True
        for helper in list(self._helpers.values()):
            helper.kill()
            await asyncio.to_thread(helper.wait)

    def _ask(self, grammar: str) -> str:
        helper, messages = self._helpers.get(threading.get_ident()), [grammar.encode()]
        if self._closed:
            raise ApiError(503, "This model is no longer served. Try again.")
        if helper is None or helper.poll() is not None:
            helper = self._helpers[threading.get_ident()] = subprocess.Popen(
                [sys.executable, "-P", "-m", "proxy.grammar_check", *self._arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # a panic would quote the schema
                start_new_session=True,  # it ends when its input does
            )
            messages.insert(0, self._model)
        assert helper.stdin and helper.stdout
        with contextlib.suppress(BrokenPipeError):
            for message in messages:
                _write(helper.stdin, message)
        if (fault := _read(helper.stdout)) is not None:
            return fault.decode()
        if (status := helper.wait()) == -signal.SIGPROF:
            return f"it takes over {self._arguments[1]} s to compile, which is the limit"
        if status in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
            return "it is too large or too deeply nested to compile"
        raise ApiError(503, f"The process that checks schemas ended with status {status}. Try again.")


def _write(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(_LENGTH.pack(len(message)) + message)
    pipe.flush()


def _read(pipe: IO[bytes]) -> bytes | None:
    header = pipe.read(_LENGTH.size)
    return pipe.read(_LENGTH.unpack(header)[0]) if header else None


def _help(vocab_size: int, cpu_s: float) -> None:
    grammars = Grammars(pb.TextModel.FromString(_read(sys.stdin.buffer) or b""), vocab_size)
    while grammar := _read(sys.stdin.buffer):
        signal.setitimer(signal.ITIMER_PROF, cpu_s)  # unhandled, its signal ends the process
        try:
            grammars.compile(grammar.decode())
            fault = ""
        except InvalidRequest as error:
            fault = str(error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        _write(sys.stdout.buffer, fault.encode())


if __name__ == "__main__":
    os.nice(5)
    for kind, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, _HELPER_MEMORY_BYTES)):
        with contextlib.suppress(ValueError, OSError):  # it is lower already
            resource.setrlimit(kind, (most, most))
    threading.stack_size(WORKER_STACK_BYTES // 4)
    threading.Thread(target=_help, args=(int(sys.argv[1]), float(sys.argv[2]))).start()
