"""What a client gets for some pieces."""

import orjson


async def events_of(reply, pieces):
    return [orjson.loads(orjson.dumps(chunk)) for piece in pieces for chunk in await reply.chunks(piece)]


async def body_of(reply, pieces):
    for piece in pieces:
        reply.keep(piece)
    return orjson.loads(b"".join([part async for part in reply.whole()]))
