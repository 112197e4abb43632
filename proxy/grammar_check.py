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
import sys
import threading
from collections import OrderedDict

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
        self._turns = asyncio.Semaphore(_HELPERS)
        self._idle: list[asyncio.subprocess.Process] = []
        self._passed = OrderedDict[bytes, None]()

    async def check(self, grammar: str, param: str) -> None:
        if (digest := hashlib.sha256(grammar.encode()).digest()) in self._passed:
            return
        try:
            async with asyncio.timeout(_WAIT_S), self._turns:
                fault = await self._ask(grammar)
        except TimeoutError:
            raise ApiError(429, "Too many schemas are waiting to be compiled. Try again shortly.") from None
        if fault:
            raise ApiError(400, f"{param}: {fault.rstrip('.')}.", param)
        self._passed[digest] = None
        if len(self._passed) > _REMEMBERED:
            self._passed.popitem(last=False)

    async def close(self) -> None:
        while self._idle:
            await _end(self._idle.pop())

    async def _ask(self, grammar: str) -> str:
        self._idle = [helper for helper in self._idle if helper.returncode is None]
        helper = self._idle.pop() if self._idle else await self._start()
        assert helper.stdin and helper.stdout
        try:
            helper.stdin.write(_framed(grammar.encode()))
            (length,) = _LENGTH.unpack(await helper.stdout.readexactly(_LENGTH.size))
            fault = (await helper.stdout.readexactly(length)).decode()
        except asyncio.IncompleteReadError:
            status = await helper.wait()
            if status == -signal.SIGPROF:
                return f"it takes over {self._arguments[1]} s to compile, which is the limit"
            if status in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
                return "it is too large or too deeply nested to compile"
            raise ApiError(503, f"The process that checks schemas ended with status {status}. Try again.") from None
        except BaseException:
            await _end(helper)
            raise
        self._idle.append(helper)
        return fault

    async def _start(self) -> asyncio.subprocess.Process:
        helper = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "proxy.grammar_check", *self._arguments),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,  # a panic would quote the schema
            start_new_session=True,  # it ends when its input does
        )
        assert helper.stdin
        helper.stdin.write(_framed(self._model))
        return helper


async def _end(helper: asyncio.subprocess.Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        helper.kill()
    await helper.wait()


def _framed(message: bytes) -> bytes:
    return _LENGTH.pack(len(message)) + message


def _read_frame() -> bytes:
    header = sys.stdin.buffer.read(_LENGTH.size)
    return sys.stdin.buffer.read(_LENGTH.unpack(header)[0]) if header else b""


def _help(vocab_size: int, cpu_s: float) -> None:
    grammars = Grammars(pb.TextModel.FromString(_read_frame()), vocab_size)
    while grammar := _read_frame():
        signal.setitimer(signal.ITIMER_PROF, cpu_s)  # unhandled, its signal ends the process
        try:
            grammars.compile(grammar.decode())
            fault = ""
        except InvalidRequest as error:
            fault = str(error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(_framed(fault.encode()))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    os.nice(5)
    for kind, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, _HELPER_MEMORY_BYTES)):
        with contextlib.suppress(ValueError, OSError):  # it is lower already
            resource.setrlimit(kind, (most, most))
    threading.stack_size(WORKER_STACK_BYTES // 4)
    threading.Thread(target=_help, args=(int(sys.argv[1]), float(sys.argv[2]))).start()
