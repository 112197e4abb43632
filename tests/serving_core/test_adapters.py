"""The catalog of adapters' names, and a worker's slots."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serving_core.adapters import catalog as catalog_module
from serving_core.adapters.catalog import AdapterCatalog
from serving_core.adapters.slots import AdapterSlots
from serving_core.errors import AdapterMissing

COPIES = st.integers(0, 2)
CHANGES = st.tuples(COPIES, st.sampled_from("ab"), st.sampled_from([b"", b"1", b"2"]), st.integers(0, 2), COPIES)


@settings(max_examples=50)
@given(st.lists(CHANGES, max_size=8), st.permutations(range(3)))
def test_copies_agree_in_whatever_order_they_are_merged(changes, order):
    copies = [AdapterCatalog() for _ in range(3)]
    for maker, name, digest, now, listener in changes:
        entry = copies[maker].put(name, digest, "", 0, now)
        assert copies[maker].get(name) == entry  # whatever the clock says
        copies[listener].merge(copies[maker].entries())
    one, other = AdapterCatalog(), AdapterCatalog()
    for index in range(3):
        one.merge(copies[index].entries())
        other.merge(copies[order[index]].entries())
    assert one.entries() == other.entries() and not one.merge(other.entries())


def test_a_copy_that_is_behind_does_not_bring_back_an_unloaded_adapter(monkeypatch):
    monkeypatch.setattr(catalog_module, "_MAX_UNLOADED", 2)
    catalog = AdapterCatalog()
    kept = catalog.put("kept", b"1", "", 0, 0)
    for now, name in enumerate("abc", 1):
        loaded = catalog.put(name, b"2", "path", 0, now)
        catalog.put(name, b"", "", 0, now)
    assert not catalog.merge([loaded]) and catalog.loaded() == [kept]
    assert [entry.name for entry in catalog.entries()] == ["b", "c", "kept"]


def test_a_slot_is_taken_only_from_an_adapter_that_is_neither_wanted_nor_in_use():
    slots = AdapterSlots(2)
    for digest in (b"a", b"b"):
        slots.fill(slots.vacate([]), digest)
    slot = slots.acquire(b"a")
    assert not slots.has_room([b"b"]) and slots.has_room([b"a"])
    slots.release(slot)
    assert slots.vacate([b"b"]) == slot
    with pytest.raises(AdapterMissing):
        slots.acquire(b"a")
    assert (slots.acquire(b""), slots.acquire(b"b")) == (0, 2)
