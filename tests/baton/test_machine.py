import pytest

from baton.machine import parse_cores, share_out, usable_cores
from baton.settings import EngineSettings
from baton.sizing import RUNTIME_BYTES, pool_blocks, spare_bytes
from serving_core.errors import SetupError


def test_cores_are_shared_only_when_there_are_too_few():
    assert share_out([0, 1, 2, 3, 4], 2) == [[0, 1], [2, 3, 4]]
    assert share_out([4, 6], 3) == [[4], [6], [4]]


def test_a_list_of_cores():
    core = usable_cores()[0]
    assert parse_cores(f"{core}-{core},{core}") == [core]


@pytest.mark.parametrize("text", ["x", "1,", "-1", "5-2", "0-99999999999"])
def test_a_bad_list_of_cores(text):
    with pytest.raises(SetupError, match="--cores"):
        parse_cores(text)


def test_workers_must_fit_together(tiny_model):
    assert 0 < spare_bytes(tiny_model, EngineSettings(), 2, 3 * RUNTIME_BYTES) < RUNTIME_BYTES / 2
    with pytest.raises(SetupError, match=r"Too little memory: 3 x .* fewer workers"):
        spare_bytes(tiny_model, EngineSettings(), 3, 3 * RUNTIME_BYTES)


def test_the_pool_takes_its_share_but_no_more_than_could_be_used():
    settings = EngineSettings(memory_fraction=0.5)
    assert pool_blocks(settings, block_bytes=10, most_blocks=200, spare=1000) == 50
    assert pool_blocks(settings, block_bytes=10, most_blocks=20, spare=1000) == 20
    with pytest.raises(SetupError, match="holds no KV block"):
        pool_blocks(settings, block_bytes=10, most_blocks=20, spare=19)
