import random
from collections import Counter

import pytest

from proxy.router import Candidate, Router


def dispatch(router, length=1000, **cached):
    """Workers are named by their role's first letter."""
    roles = {"p": "prefill", "d": "decode", "u": "unified"}
    return router.dispatch(
        length, [Candidate(w, roles[w[0]], tokens) for w, tokens in cached.items()], random.Random(0)
    )


@pytest.fixture
def auto():
    return Router(always_split=False)


@pytest.fixture
def always():
    return Router(always_split=True)


def test_the_longest_cached_prefix_wins_in_both_pools(auto):
    booking = dispatch(auto, p1=0, p2=800, p3=400, d1=160, d2=0)
    assert (booking.prefill, booking.decode) == ("p2", "d1")


def test_load_outweighs_a_cached_prefix_in_the_end(always):
    assert [dispatch(always, p1=700, p2=0, d=0).prefill for _ in range(4)] == ["p1", "p1", "p1", "p2"]


def test_streams_outweigh_a_cached_prefix_in_the_end(always):
    assert [dispatch(always, p=0, d1=200, d2=0).decode for _ in range(3)] == ["d1", "d1", "d2"]


def test_a_burst_spreads_evenly(always):
    bookings = [dispatch(always, p1=0, p2=0, d1=0, d2=0, d3=0) for _ in range(12)]
    assert Counter(b.prefill for b in bookings) == {"p1": 6, "p2": 6}
    assert Counter(b.decode for b in bookings) == {"d1": 4, "d2": 4, "d3": 4}


@pytest.mark.parametrize(
    ("length", "on_prefill", "on_decode", "split"),
    [(1, 0, 0, True), (40, 16, 16, True), (1000, 992, 992, False), (1000, 900, 900, True), (1000, 0, 900, False)],
)
def test_auto_splits_unless_the_decode_worker_has_the_prompt(auto, always, length, on_prefill, on_decode, split):
    assert bool(dispatch(auto, length, p=on_prefill, d=on_decode).prefill) == split
    assert dispatch(always, length, p=on_prefill, d=on_decode).prefill


def test_auto_spills_from_a_busy_prefill_pool(auto):
    first, second = dispatch(auto, p=0, d=0), dispatch(auto, p=0, d=0)
    assert (first.prefill, second.prefill) == ("p", None)
    auto.prefilled(first)
    assert dispatch(auto, p=0, d=0).prefill == "p"


def test_a_unified_worker_prefills_for_itself(auto, always):
    assert dispatch(auto, p=1000, u=0).prefill is None
    assert dispatch(always, p=0, u=1000, d=0).prefill == "p"


def test_missing_pools(always):
    assert dispatch(always, d=0).prefill is None
    assert dispatch(always, p=0) is None


def test_finished_bookings_leave_nothing(auto):
    bookings = [dispatch(auto, p=0, d=0, u=1000) for _ in range(20)]
    auto.prefilled(bookings[0])
    assert not auto.idle
    for booking in bookings:
        auto.finished(booking)
    assert auto.idle
