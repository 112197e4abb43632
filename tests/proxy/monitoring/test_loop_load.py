"""How busy an event loop is, by its CPU time and its timers."""

import pytest

from proxy.monitoring.loop_load import busy_share


@pytest.mark.parametrize(
    ("cpu_share", "delays_ms", "busy"),
    [
        pytest.param(0.7, [12, 9, 15, 8], 1.0, id="it waits for the GIL for the rest of the time"),
        pytest.param(0.5, [0, 9, 1, 8], 0.5, id="it works in bursts"),
        pytest.param(0.6, [0, 1, 1, 0], 0.6, id="its turns are too short to delay a timer"),
        pytest.param(0.01, [12, 9, 15, 8], 0.02, id="it is idle on a crowded machine"),
    ],
)
def test_a_loop_is_busy_while_it_computes_or_waits_to(cpu_share, delays_ms, busy):
    assert busy_share(cpu_share, [ms / 1e3 for ms in delays_ms]) == busy
