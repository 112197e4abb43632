"""Messages on a plain socket, each after its length. The ranks of one worker talk so."""

import asyncio
from typing import TypeVar

from google.protobuf.message import Message

Kind = TypeVar("Kind", bound=Message)


def framed(message: Message) -> bytes:
    body = message.SerializeToString()
    return len(body).to_bytes(4) + body


async def read_framed(reader: asyncio.StreamReader, kind: type[Kind]) -> Kind | None:
    """None once the other end has gone."""
    try:
        return kind.FromString(await reader.readexactly(int.from_bytes(await reader.readexactly(4))))
    except (asyncio.IncompleteReadError, OSError):
        return None
