import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kv_transfer.cancellation import run_on_thread
from kv_transfer.transports.base import TransferError


async def test_a_call_that_got_no_thread_fails_the_transfer_and_never_runs_later(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    calls = []
    with ThreadPoolExecutor(1) as executor:
        with monkeypatch.context() as patch, pytest.raises(TransferError, match="can't start new thread"):
            patch.setattr(threading.Thread, "start", refuse)
            await run_on_thread(lambda: calls.append("refused"), executor)
        await run_on_thread(lambda: calls.append("next"), executor)
    assert calls == ["next"]
