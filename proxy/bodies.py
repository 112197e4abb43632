"""Reads request bodies, and does the slow work on them in threads."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from proxy import limits
from proxy.errors import ApiError

Result = TypeVar("Result")

_LARGE_BYTES = 64 << 10
_LARGE_WAITING = 256  # bounds the memory that they hold at 2 GiB


class Bodies:
    """Large bodies have one thread to themselves. That bounds the memory of tokenizing, and small ones never wait."""

    def __init__(self) -> None:
        self._large, self._large_count = ThreadPoolExecutor(1, "large body"), 0

    async def work_on(self, request: Request, work: Callable[[bytes], Result]) -> Result:
        body, is_large = bytearray(), False
        try:
            async with asyncio.timeout(limits.BODY_DEADLINE_S):
                async for part in request.stream():
                    body += part
                    if len(body) > limits.BODY_BYTES:
                        raise ApiError(413, f"The body is over the limit of {limits.BODY_BYTES >> 20} MiB.")
                    if len(body) > _LARGE_BYTES and not is_large:
                        if self._large_count >= _LARGE_WAITING:
                            raise ApiError(429, f"{_LARGE_WAITING} large requests are being read. Try again shortly.")
                        self._large_count, is_large = self._large_count + 1, True
            return await asyncio.get_running_loop().run_in_executor(
                self._large if is_large else None, work, bytes(body)
            )
        except ClientDisconnect:
            raise ApiError(400, "The client hung up before its body was complete.") from None
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {limits.BODY_DEADLINE_S:g} s.") from None
        finally:
            self._large_count -= is_large
