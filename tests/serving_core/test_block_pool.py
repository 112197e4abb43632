import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, invariant, rule

from serving_core.kv.block_pool import BlockPool, Lease

KEYS = st.sampled_from([b"a", b"b", b"c", b"d", b"tail"])


def stored(pool, *keys):
    lease = Lease()
    pool.acquire(lease, [], len(keys))
    for index, key in enumerate(keys):
        pool.publish(lease, index, key)
    return lease


def hits(pool, *keys):
    lease = Lease()
    count = pool.acquire(lease, keys)
    pool.release(lease)
    return count


def test_eviction_takes_the_least_recently_used_tail_first():
    pool = BlockPool(4)
    pool.release(stored(pool, b"a1", b"a2"))
    pool.release(stored(pool, b"b1", b"b2"))
    assert hits(pool, b"a1", b"a2") == 2
    pool.acquire(Lease(), [], 1)
    assert set(pool.stored_keys()) == {b"a1", b"a2", b"b1"}


def test_a_hit_on_a_cached_block_is_not_also_counted_as_free():
    pool = BlockPool(2)
    pool.release(stored(pool, b"a"))
    assert pool.acquire(Lease(), [b"a"], 3) is None
    assert pool.acquire(Lease(), [b"a"], 2) == 1


def test_twins_share_one_block():
    pool = BlockPool(2)
    assert stored(pool, b"a").blocks == stored(pool, b"a").blocks
    assert pool.held == 1


def test_a_partial_block_is_found_only_while_held():
    pool, lease = BlockPool(1), Lease()
    pool.acquire(lease, [], 1)
    pool.publish(lease, 0, b"tail", partial=True)
    assert (hits(pool, b"tail"), pool.stored_keys(), pool.has_changes) == (1, [], False)
    pool.release(lease)
    assert hits(pool, b"tail") == 0


class PoolMachine(RuleBasedStateMachine):
    """Tracks what each block holds, and an index fed only by `take_changes`."""

    leases = Bundle("leases")

    def __init__(self):
        super().__init__()
        self.pool = BlockPool(6)
        self.contents = {}
        self.expected = {}  # for each live lease, what its blocks must hold
        self.index = set()

    def take_fresh(self, lease):
        for block in lease.blocks[len(self.expected[lease]) :]:
            self.contents[block] = object()
            self.expected[lease].append(self.contents[block])

    @rule(target=leases, keys=st.lists(KEYS, max_size=3, unique=True), extra=st.integers(0, 3))
    def acquire(self, keys, extra):
        lease, before = Lease(), (self.pool.free, self.pool.stored_keys())
        count = self.pool.acquire(lease, keys, len(keys) + extra)
        if count is None:
            assert not lease.blocks and before == (self.pool.free, self.pool.stored_keys())
        else:
            assert len(lease.blocks) == len(keys) + extra
            assert count == len(keys) or keys[count] not in before[1]
            self.expected[lease] = keys[:count]
            self.take_fresh(lease)
        return lease

    @rule(lease=leases, extra=st.integers(1, 3))
    def grow(self, lease, extra):
        if lease in self.expected:
            possible = extra <= self.pool.free
            assert self.pool.grow(lease, len(lease.blocks) + extra) == possible
            self.take_fresh(lease)

    @rule(lease=leases, key=KEYS)
    def fill_and_publish(self, lease, key):
        for index, content in enumerate(self.expected.get(lease, [])):
            if not isinstance(content, bytes):
                self.contents[lease.blocks[index]] = self.expected[lease][index] = key
                self.pool.publish(lease, index, key, partial=key == b"tail")
                return

    @rule(lease=leases)
    def release(self, lease):
        self.pool.release(lease)
        self.expected.pop(lease, None)

    @rule(keys=st.lists(KEYS, min_size=1, max_size=3, unique=True))
    def leave_in_the_cache(self, keys):
        lease = self.acquire(keys, 0)
        for key in keys[sum(isinstance(content, bytes) for content in self.expected.get(lease, [])) :]:
            self.fill_and_publish(lease, key)
        self.release(lease)

    @rule()
    def report(self):
        added, evicted = self.pool.take_changes()
        assert self.index.isdisjoint(added) and self.index.issuperset(evicted)
        self.index = self.index.union(added).difference(evicted)
        assert self.index == set(self.pool.stored_keys())

    @invariant()
    def every_lease_sees_its_own_contents(self):
        self.pool.check_invariants()
        for lease, expected in self.expected.items():
            assert [self.contents[block] for block in lease.blocks] == expected

    def teardown(self):
        for lease in self.expected:
            self.pool.release(lease)
        assert self.pool.held == 0


TestPoolMachine = PoolMachine.TestCase
TestPoolMachine.settings = settings(max_examples=150, stateful_step_count=50)


@pytest.mark.parametrize(("hits", "survivors"), [(0, {b"copy"}), (1, {b"own"}), (2, {b"copy"})])
def test_a_copy_of_a_peers_block_goes_first_once_used_unless_used_again(hits, survivors):
    pool, lease = BlockPool(2), Lease()
    for key in (b"own", b"copy"):
        pool.acquire(lease, [], 1)
        pool.publish(lease, 0, key)
        pool.mark_copies(lease.blocks if key == b"copy" else [])
        pool.release(lease)
    for _ in range(hits):
        for total in (1, 0):  # the request, and its hand-off
            pool.acquire(lease, [b"copy"], total)
            pool.release(lease)
    pool.acquire(lease, [], 1)
    assert set(pool.stored_keys()) == survivors
