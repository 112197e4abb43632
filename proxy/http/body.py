"""Reads request bodies, and does the slow work on them in threads."""

import asyncio
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from proxy import limits
from proxy.errors import ApiError

Result = TypeVar("Result")

_LARGE_BODY_BYTES = 64 << 10
_MAX_LARGE_BODIES = 256  # at one time. This bounds the memory that they hold at 2 GiB.
_ZLIB_WBITS = {"gzip": 16 + zlib.MAX_WBITS, "x-gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


class BodyReader:
    """Reads a request's body within the limits, and runs a function on it off the event loop.

    Large bodies have a few threads of their own. That bounds tokenizing's memory, and small ones never wait for them.
    """

    def __init__(self) -> None:
        self._large_body_threads = ThreadPoolExecutor(limits.TOKENIZING_THREADS, "large body")
        self._num_large_bodies = 0
        self._tenant_threads: dict[str, asyncio.Semaphore] = defaultdict(_threads_for_one_tenant)

    async def process(self, request: Request, work: Callable[[bytes], Result]) -> Result:
        body = bytearray()
        is_large = False
        try:
            async with asyncio.timeout(limits.BODY_DEADLINE_S):
                async for chunk in _decoded_chunks(request):
                    body += chunk
                    _check_size(len(body))
                    if len(body) > _LARGE_BODY_BYTES and not is_large:
                        self._admit_large_body()
                        is_large = True
            loop = asyncio.get_running_loop()
            if not is_large:
                return await loop.run_in_executor(None, work, bytes(body))
            async with self._tenant_threads[request.scope["tenant"]]:
                return await loop.run_in_executor(self._large_body_threads, work, bytes(body))
        except ClientDisconnect:
            raise ApiError(400, "The client hung up before its body was complete.") from None
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {limits.BODY_DEADLINE_S:g} s.") from None
        finally:
            if is_large:
                self._num_large_bodies -= 1

    def _admit_large_body(self) -> None:
        if self._num_large_bodies >= _MAX_LARGE_BODIES:
            raise ApiError(429, f"{_MAX_LARGE_BODIES} large requests are being read. Try again shortly.")
        self._num_large_bodies += 1


def _threads_for_one_tenant() -> asyncio.Semaphore:
    """A tenant may use all the threads but one, which is left for the others."""
    return asyncio.Semaphore(limits.TOKENIZING_THREADS - 1)


def _check_size(size_bytes: int) -> None:
    if size_bytes > limits.BODY_BYTES:
        raise ApiError(413, f"The body is over the limit of {limits.BODY_BYTES >> 20} MiB.")


def _decoded_chunks(request: Request) -> AsyncIterator[bytes]:
    encoding = ", ".join(request.headers.getlist("content-encoding")).lower()
    if encoding in ("", "identity"):
        return request.stream()
    if encoding not in _ZLIB_WBITS:
        raise ApiError(415, f"Content-Encoding {encoding[:80]!r} is not supported. Use gzip, deflate or none.")
    return _decompressed(request.stream(), encoding)


async def _decompressed(chunks: AsyncIterator[bytes], encoding: str) -> AsyncIterator[bytes]:
    """Decompress a little at a time, so that a small body that would fill the memory is refused before it does."""
    broken = ApiError(400, f"The body is not one whole {encoding} stream, which its Content-Encoding says that it is.")
    decompressor = zlib.decompressobj(_ZLIB_WBITS[encoding])
    received_bytes = 0
    async for chunk in chunks:
        received_bytes += len(chunk)
        _check_size(received_bytes)
        try:
            while output := decompressor.decompress(chunk, _LARGE_BODY_BYTES):
                yield output
                chunk = b"" if decompressor.eof else decompressor.unconsumed_tail
                await asyncio.sleep(0)  # so that other requests are served meanwhile
        except zlib.error:
            raise broken from None
        if decompressor.unused_data:
            raise broken
    if not decompressor.eof:
        raise broken
