"""What a client can and cannot do with a connection, over real sockets."""

import asyncio
import contextlib
import errno
import json
import socket
import ssl

import trustme
import uvloop

from proxy.http.connection import ConnectionLimits
from proxy.http.listener import Listener
from serving_core.rpc.sockets import listen
from tests.support.waiting import DEADLINE_S, until

GET = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"
NEVER_S = 10 * DEADLINE_S


class Site:
    """`/hold` answers once `release` is set, `/endless` writes until the client is gone, and the rest at once."""

    def __init__(self):
        self.release, self.begun, self.hung_up, self.clients = asyncio.Event(), 0, 0, []

    async def __call__(self, scope, receive, send):
        self.begun += 1
        if scope["path"] == "/hold":
            await self.release.wait()
        if scope["path"] == "/endless":
            await receive()
            gone = asyncio.ensure_future(receive())
            await send({"type": "http.response.start", "status": 200, "headers": []})
            while not gone.done():
                await send({"type": "http.response.body", "body": bytes(1 << 16), "more_body": True})
                await asyncio.sleep(0)
            self.hung_up += 1
            return
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"2")]})
        await send({"type": "http.response.body", "body": b"ok"})

    async def connect(self, first_bytes=b"", **options):
        reader, writer = await asyncio.open_connection(*self.address, **options)
        self.clients.append(writer)
        writer.write(first_bytes)
        return reader, writer


@contextlib.asynccontextmanager
async def serving(capacity=99, certificate=None, listening=None, **limits):
    site, listening = Site(), listening or listen("127.0.0.1", 0)
    site.address = listening.getsockname()
    limits = ConnectionLimits(**{"header_s": NEVER_S, "idle_s": NEVER_S} | limits)
    running = asyncio.create_task(Listener(site, listening, capacity, limits, certificate).run())
    try:
        yield site
        assert not running.done()
    finally:
        site.release.set()
        for writer in site.clients:
            writer.transport.abort()
        running.cancel()
        await asyncio.wait([running])


def on_uvloop(test):
    """As the proxy runs. The two loops differ in just these matters."""

    def run(request):
        names = test.__code__.co_varnames[: test.__code__.co_argcount]
        uvloop.run(asyncio.wait_for(test(*map(request.getfixturevalue, names)), DEADLINE_S))

    return run


async def rest_of(reader):
    with contextlib.suppress(ConnectionResetError):
        return await reader.read()
    return b""


async def is_served(reader):
    return (await reader.readuntil(b"\r\n\r\nok")).startswith(b"HTTP/1.1 200")


@on_uvloop
async def test_headers_past_the_limit_are_a_431_before_they_end():
    async with serving() as site:
        for head in (
            b"GET /" + b"x" * 70_000,
            b"GET / HTTP/1.1\r\nX: " + b"x" * 5_000_000,
            GET[:-2] + b"a:b\r\n" * 20_000,
        ):
            reader, _ = await site.connect(head)
            status, _, body = (await reader.read()).partition(b"\r\n\r\n")
            assert status.startswith(b"HTTP/1.1 431") and "64 KiB" in json.loads(body)["error"]["message"]
        assert site.begun == 0


@on_uvloop
async def test_the_limit_is_for_each_request_and_not_for_its_body():
    async with serving() as site:
        reader, writer = await site.connect()
        for _ in range(3):
            writer.write(
                b"POST / HTTP/1.1\r\nContent-Length: 300000\r\nX: %s\r\n\r\n" % (b"x" * 65_000) + bytes(300_000)
            )
            assert await is_served(reader)


@on_uvloop
async def test_trailers_are_bounded_too():
    async with serving() as site:
        head = b"POST /hold HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX: "
        reader, _ = await site.connect(head + b"x" * 200_000)
        assert await rest_of(reader) == b""


@on_uvloop
async def test_silence_and_half_a_header_are_closed_but_not_a_slow_answer():
    async with serving(header_s=0.3) as site:
        held, _ = await site.connect(GET.replace(b"/", b"/hold", 1))
        silent, _ = await site.connect()
        half, _ = await site.connect(GET[:20])
        half_of_second, _ = await site.connect(GET + GET[:20])
        assert await silent.read() == b""
        assert (await half.read()).startswith(b"HTTP/1.1 408")
        assert await is_served(half_of_second)
        site.release.set()
        assert await is_served(held)


@on_uvloop
async def test_trickling_a_refused_body_does_not_keep_a_connection():
    async with serving(idle_s=0.1) as site:
        reader, writer = await site.connect(b"POST / HTTP/1.1\r\nContent-Length: 999999\r\n\r\n")
        assert await is_served(reader)
        closed = asyncio.ensure_future(rest_of(reader))
        while not closed.done() and not writer.is_closing():
            writer.write(b"x")
            await asyncio.sleep(0.02)
        assert await closed == b""


@on_uvloop
async def test_pipelining_works_up_to_a_limit():
    async with serving() as site:
        reader, _ = await site.connect(GET * 10)
        assert [await is_served(reader) for _ in range(10)] == [True] * 10
        reader, _ = await site.connect(GET.replace(b"/", b"/hold", 1) + GET * 1000)
        assert await rest_of(reader) == b""


@on_uvloop
async def test_a_client_that_takes_nothing_loses_its_connection():
    async with serving(unread_s=0.1) as site:
        await site.connect(GET.replace(b"/", b"/endless", 1))
        await until(lambda: site.hung_up)


@on_uvloop
async def test_idle_connections_give_way_and_busy_ones_do_not():
    async with serving(capacity=4, evictable_s=0.2) as site:
        held, _ = await site.connect(GET.replace(b"/", b"/hold", 1))
        await until(lambda: site.begun)
        idle = [(await site.connect(first))[0] for first in [b"", GET[:20]] * 4]
        assert await is_served((await site.connect(GET))[0])
        assert await rest_of(idle[0]) == await rest_of(idle[1]) == b""
        site.release.set()
        assert await is_served(held)


@on_uvloop
async def test_connections_that_never_shake_hands_give_way_too(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "cert.pem")
    async with serving(capacity=3, certificate=tmp_path / "cert.pem", evictable_s=0.3, idle_s=0.1) as site:
        silent = [(await site.connect())[0] for _ in range(5)]
        reader, _ = await site.connect(GET, ssl=context)
        assert await is_served(reader)
        assert await rest_of(silent[0]) == await rest_of(reader) == b""


@on_uvloop
async def test_running_out_of_descriptors_only_delays_a_connection():
    class Exhausted(socket.socket):
        failures = 3

        def accept(self):
            if self.failures:
                self.failures -= 1
                raise OSError(errno.EMFILE, "Too many open files")
            return super().accept()

    listening = Exhausted(fileno=listen("127.0.0.1", 0).detach())
    listening.setblocking(False)
    async with serving(listening=listening) as site:
        assert await is_served((await site.connect(GET))[0]) and not listening.failures
