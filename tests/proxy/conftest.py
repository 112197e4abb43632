import asyncio

import pytest

from tests.support.proxy import InProcessProxy


@pytest.fixture
async def proxy():
    """Afterwards it may hold no request, and count no load on any worker."""
    proxy = InProcessProxy()
    watching = asyncio.create_task(proxy.watch())
    yield proxy
    watching.cancel()
    await proxy.cluster.channels.close()
    assert proxy.dispatcher.in_flight == 0 and proxy.router.idle and not proxy.attempts
