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

_LARGE_BYTES = 64 << 10
_LARGE_WAITING = 256  # bounds the memory that they hold at 2 GiB
_ZLIB_FORMATS = {"gzip": 16 + zlib.MAX_WBITS, "x-gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


class BodyReader:
    """Large bodies have a few threads of their own. That bounds tokenizing's memory, and small ones never wait."""

    def __init__(self) -> None:
        self._large_threads = ThreadPoolExecutor(limits.TOKENIZING_THREADS, "large body")
        self._large_count = 0
        self._shares: dict[str, asyncio.Semaphore] = defaultdict(_share_of_threads)  # by tenant

    async def process(self, request: Request, work: Callable[[bytes], Result]) -> Result:
        body = bytearray()
        is_large = False
        try:
            async with asyncio.timeout(limits.BODY_DEADLINE_S):
                async for part in _decoded_parts(request):
                    body += part
                    _check_size(len(body))
                    if len(body) > _LARGE_BYTES and not is_large:
                        if self._large_count >= _LARGE_WAITING:
                            raise ApiError(429, f"{_LARGE_WAITING} large requests are being read. Try again shortly.")
                        self._large_count += 1
                        is_large = True
            loop = asyncio.get_running_loop()
            if not is_large:
                return await loop.run_in_executor(None, work, bytes(body))
            async with self._shares[request.scope["tenant"]]:
                return await loop.run_in_executor(self._large_threads, work, bytes(body))
        except ClientDisconnect:
            raise ApiError(400, "The client hung up before its body was complete.") from None
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {limits.BODY_DEADLINE_S:g} s.") from None
        finally:
            self._large_count -= is_large


def _share_of_threads() -> asyncio.Semaphore:
    """One tenant leaves a thread free for the others."""
    return asyncio.Semaphore(limits.TOKENIZING_THREADS - 1)


def _check_size(size_bytes: int) -> None:
    if size_bytes > limits.BODY_BYTES:
        raise ApiError(413, f"The body is over the limit of {limits.BODY_BYTES >> 20} MiB.")


def _decoded_parts(request: Request) -> AsyncIterator[bytes]:
    encoding = ", ".join(request.headers.getlist("content-encoding")).lower()
    if encoding in ("", "identity"):
        return request.stream()
    if encoding not in _ZLIB_FORMATS:
        raise ApiError(415, f"Content-Encoding {encoding[:80]!r} is not supported. Use gzip, deflate or none.")
    return _decompressed(request.stream(), encoding)


async def _decompressed(parts: AsyncIterator[bytes], encoding: str) -> AsyncIterator[bytes]:
    """In small pieces, so that a small body that would fill the memory is refused before it does."""
    broken = ApiError(400, f"The body is not one whole {encoding} stream, which its Content-Encoding says that it is.")
    stream = zlib.decompressobj(_ZLIB_FORMATS[encoding])
    received_bytes = 0
    async for part in parts:
        received_bytes += len(part)
        _check_size(received_bytes)
        try:
            while piece := stream.decompress(part, _LARGE_BYTES):
                yield piece
                part = b"" if stream.eof else stream.unconsumed_tail
                await asyncio.sleep(0)  # the streams go on meanwhile
        except zlib.error:
            raise broken from None
        if stream.unused_data:
            raise broken
    if not stream.eof:
        raise broken
