"""Length-prefixed protobuf messages on a plain socket, for the ranks of one worker."""

import asyncio
from typing import TypeVar

from google.protobuf.message import Message

_Message = TypeVar("_Message", bound=Message)

_LENGTH_BYTES = 4


def framed(message: Message) -> bytes:
    body = message.SerializeToString()
    return len(body).to_bytes(_LENGTH_BYTES) + body


async def read_framed(reader: asyncio.StreamReader, kind: type[_Message]) -> _Message | None:
    """Read one message. Returns None once the other end has gone."""
    try:
        length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
        return kind.FromString(await reader.readexactly(length))
    except (asyncio.IncompleteReadError, OSError):
        return None
