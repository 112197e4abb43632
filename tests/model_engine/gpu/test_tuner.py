"""Choosing kernels by timing, with a clock that the test sets."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from baton import tune_kernels
from model_engine.kernels.gpu.card import Gpu
from model_engine.kernels.gpu.tuner import TimingTuner, Trial, timing_files
from serving_core.errors import SetupError

RESULTS = {"slow": 1.0, "quick": 1.0, "rounded": 1.001, "wrong": 2.0}
TIMES = {"slow": 9.0, "quick": 5.0, "rounded": 3.0, "wrong": 1.0, "broken": 1.0}


class Card:
    def __init__(self, folder):
        self.shipped, self.cached, self.timed = folder / "shipped.json", folder / "cache" / "card.json", []

    def start(self, *candidates, exact=False, results=RESULTS):
        """What a new worker chooses."""
        self.tuner = TimingTuner(self.shipped, self.cached, lambda work: work())
        trial = Trial(lambda name: torch.tensor([results[name]]), torch.ones(1), exact, self.work)
        return self.tuner.choose("task", candidates, lambda: trial)

    def work(self, name):
        self.timed.append(name)
        return TIMES[name]


@pytest.fixture
def card(tmp_path):
    return Card(tmp_path)


@pytest.mark.parametrize(("exact", "chosen"), [(False, "rounded"), (True, "quick")])
def test_the_quickest_that_is_right_is_chosen(card, exact, chosen):
    assert card.start(*TIMES, exact=exact) == chosen
    assert set(card.tuner.rejections) == {"wrong", "broken", *["rounded"] * exact}


def test_a_later_start_times_only_what_is_new(card):
    assert [card.start("slow"), card.start("slow", "quick"), card.start("slow", "quick")] == ["slow", "quick", "quick"]
    assert card.timed == ["slow", "quick"]


def test_workers_that_start_together_time_once(card):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: card.start("slow", "quick"), range(4))) == {"quick"}
    assert card.timed == ["slow", "quick"]


def test_shipped_times_are_used_and_nothing_is_written(card):
    card.shipped.write_text(json.dumps({"task": {"slow": 1, "quick": 2, "gone": 0}}))
    assert card.start("quick", "slow") == "slow" and not card.timed and not card.cached.exists()


def test_a_stored_time_does_not_vouch_for_the_bits(card):
    assert card.start("slow", "rounded") == "rounded"
    assert card.start("slow", "rounded", exact=True) == "slow"
    with pytest.raises(SetupError, match=r"No kernel for task .* rounded gave other bits .* Leave --deterministic out"):
        card.start("rounded", exact=True)


def test_a_result_that_is_not_a_number_is_wrong(card):
    assert card.start("slow", "quick", results=RESULTS | {"quick": torch.nan}) == "slow"


@pytest.mark.parametrize("content", [b"", b'{"task": {"slow"', b'{"task": {"slow": null}}', b"[]", b"\xff\xfe"])
def test_a_damaged_file_is_timed_again(card, content):
    card.cached.parent.mkdir()
    card.cached.write_bytes(content)
    assert card.start("slow", "quick") == "quick"
    assert json.loads(card.cached.read_text()) == {"task": {"slow": 9.0, "quick": 5.0}}


def test_running_out_of_memory_is_not_taken_for_a_bad_candidate(card):
    class Full(dict):
        def __getitem__(self, name):
            raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        card.start("slow", results=Full())


def test_each_card_has_its_file_beside_the_compiled_kernels(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    shipped, cached = timing_files(Gpu("NVIDIA H100 80GB HBM3", 90, 132, 0))
    assert shipped.name == cached.name == "nvidia-h100-80gb-hbm3.json" and cached.is_relative_to(tmp_path)


def test_tuning_for_shipping_starts_afresh_and_covers_both_modes(card, tiny_model, monkeypatch):
    def load(plan, **options):
        card.start("slow", "rounded" if plan.settings.deterministic else "quick")

    monkeypatch.setattr(tune_kernels, "load_model", load)
    card.shipped.write_text(old := json.dumps({"task": {"slow": 1}}))
    with pytest.raises(SetupError):
        tune_kernels.tune([tiny_model, tiny_model / "missing"], card.shipped, card.cached)
    assert card.shipped.read_text() == old

    tune_kernels.tune([tiny_model], card.shipped, card.cached)
    assert json.loads(card.shipped.read_text()) == {"task": {"slow": 9.0, "quick": 5.0, "rounded": 3.0}}
    assert tune_kernels.report(card.shipped).startswith("task: rounded, 3.0 us; then quick, 5.0 us")
