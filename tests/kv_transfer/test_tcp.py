import asyncio

from kv_transfer.host_buffers import HostBatch
from kv_transfer.transports.tcp import TcpTransport


async def test_a_caller_without_the_transfer_id_gets_nothing():
    transport, transfer_id = TcpTransport("127.0.0.1", "127.0.0.1"), b"k" * 16
    async with transport.sending(transfer_id, b"") as send:
        sent = asyncio.create_task(send(HostBatch([memoryview(b"secret")])))
        reader, writer = await asyncio.open_connection(*transport.address.decode().split())
        writer.write(b"x" * 16)
        assert await reader.read() == b""
        writer.close()
        async with transport.receiving(transfer_id, transport.address) as receive:
            await receive(HostBatch([memoryview(buffer := bytearray(6))]))
        await sent
    assert buffer == b"secret"
    await transport.close()
