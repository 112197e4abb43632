"""`make compare`: the arithmetic of its figures, and turns against a stand-in server."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
STAND_IN = Path(__file__).with_name("stand_in_peer.py")

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(BENCHMARKS)
    from compare import __main__ as cli
    from compare import install, workloads
    from compare.client import Timing
    from compare.report import print_report
    from compare.turns import Record, Turn, plan_turns, read_latest
    from harness import json_lines


def stream(sent_at_s, ttft_s, gaps_s):
    arrivals_s = [sent_at_s + ttft_s]
    for gap_s in gaps_s:
        arrivals_s.append(arrivals_s[-1] + gap_s)
    return Timing(sent_at_s, arrivals_s)


@pytest.mark.parametrize(
    ("ttft_s", "gaps_s", "met"),
    [
        (3.9, [0.14] * 39 + [0.9], True),
        (4.1, [0.01] * 40, False),
        (0.1, [0.01] * 38 + [0.16] * 2, False),
        (0.1, [0.01] * 39 + [1.1], False),
    ],
)
def test_a_request_counts_only_if_it_meets_all_three_targets(ttft_s, gaps_s, met):
    assert workloads.meets_targets(stream(0, ttft_s, gaps_s)) == met


def test_mixed_counts_only_the_gaps_that_overlap_the_long_prompts():
    reader = Timing(0, [0, 9, 11, 12, 15, 16, 40])
    long = [stream(10, 1, []), stream(11, 1.5, []), stream(12.5, 3, [])]
    figures = workloads.mixed_figures([reader], long)
    assert figures == {"mixed_p99_itl_ms": 3000, "mixed_ttft_ms": 1500}


@pytest.mark.parametrize(("rate", "requests"), [(0.5, 20), (2, 40)])
def test_a_trial_has_its_rate_and_the_same_lengths_as_any_other(rate, requests):
    trial = workloads.plan_trial(rate)
    assert len(trial) == requests
    assert trial[-1].at_s == pytest.approx(requests / rate)
    assert [(each.input_len, each.output_len) for each in trial[:2]] == [(558, 37), (651, 94)]


@pytest.mark.parametrize("capacity", [0.3, 0.5, 1.3, 9])
async def test_the_search_ends_just_under_the_capacity_or_gives_up(capacity):
    tried = []

    async def holds(rate):
        tried.append(rate)
        return rate <= capacity

    found = await workloads.highest_rate(holds)
    if capacity < workloads.LOWEST_RATE_TRIED:
        assert found == 0
        assert round(min(tried), 2) == workloads.LOWEST_RATE_TRIED
    else:
        assert capacity / 1.07 < found <= capacity


def test_servers_take_a_workload_one_after_another_and_rounds_come_whole():
    chosen = cli.choose_workloads(["vllm:goodput,single,chat", "baton-split"], ["goodput", "single"])
    turns = plan_turns(chosen, rounds=2, goodput_rounds=1)
    assert turns == [
        Turn(round_number, workload, server)
        for round_number, workload in [(1, "single"), (1, "goodput"), (2, "single")]
        for server in ["vllm", "baton-split"]
    ]
    assert [turn.seed for turn in turns] == [0, 0, 4, 4, 10, 10]


def test_a_lead_is_over_the_best_peer_of_each_whole_round(capsys):
    records = []
    for key, server, values in [
        ("batch_tok_s", "vllm", [200, 100, 250, 50]),
        ("batch_tok_s", "vllm-64", [150, 200, 100]),
        ("batch_tok_s", "baton-unified", [300, 280, 500, 500]),
        ("batch_tok_s", "llama-q4", [400]),
        ("batch_tok_s", "baton-unified-q4", [500]),
        ("mixed_ttft_ms", "vllm", [2000]),
        ("mixed_ttft_ms", "vllm-64", [3000]),
        ("mixed_ttft_ms", "baton-split", [4000]),
        ("goodput_req_s", "vllm", [0]),
        ("goodput_req_s", "vllm-64", [1.2]),
        ("goodput_req_s", "baton-split", [3]),
        ("goodput_req_s", "baton-unified", [0]),
    ]:
        for round_number, value in enumerate(values, 1):
            records.append(Record(round_number, key, server, f"run {server}", "a CPU", {key: value}))
    print_report(records)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    for line in [
        "| vllm | | 150 | | 2,000 | | under 0.42 |",
        "| Figure | Best peer | baton-unified | baton-split |",
        "| Batch, tokens/s | vllm | 1.50x (1.40-2.00 in 3 rounds) | |",
        "| Batch, tokens/s | llama-q4 | 1.25x (1 round) |",
        "| Mixed TTFT, ms | vllm | | 0.50x (1 round) |",
        "| Goodput, requests/s | vllm-64 | | 2.50x (1 round) |",
        "baton-split: run baton-split",
    ]:
        assert line in lines


@pytest.fixture
def flags(tmp_path, monkeypatch):
    """Of a race in which the stand-in is llama.cpp."""
    monkeypatch.setattr(cli, "interrupt_on_stop_signals", lambda: None)  # they are pytest's
    peers = install.Peers(tmp_path / "peers")
    peers.llama_server.parent.mkdir(parents=True)
    peers.vllm_env.mkdir()
    for step in install._steps(peers):
        step.marker.touch()
    peers.llama_server.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{STAND_IN}" "$@"\n')
    peers.llama_server.chmod(0o755)
    return [f"--peers={peers.folder}", f"--folder={tmp_path}"]


def race(*arguments):
    return CliRunner().invoke(cli.app, ["run", *arguments])


def processes_in(folder):
    return [each for each in psutil.process_iter(["cmdline"]) if str(folder) in str(each.info)]


@pytest.mark.slow
def test_a_race_goes_on_after_a_failed_turn_and_resumes_with_what_is_missing(flags, tmp_path, monkeypatch):
    arguments = ["llama:single", "llama-64:batch", "--rounds=2", *flags]
    assert "4 of 4 turns have no figures" in race(*arguments, "--minutes=0").output
    assert not (tmp_path / "figures.jsonl").exists()

    with monkeypatch.context() as patch:
        patch.setenv("STAND_IN_MISCOUNTS_WITH", "--ubatch-size")
        result = race(*arguments)
    assert result.exit_code == 1
    assert "Round 1, batch, llama-64 FAILED: an answer's usage has 7 tokens, not 8" in result.output
    assert "2 of 4 turns have no figures" in result.output
    assert "Add --resume" in race(*arguments).output

    result = race(*arguments, "--resume")
    assert result.exit_code == 0, result.output
    assert "Starting llama:" not in result.output
    assert len(json_lines.read(tmp_path / "figures.jsonl", Record)) == 6
    latest = read_latest(tmp_path / "figures.jsonl")
    assert [list(record.figures) for record in latest] == [["single_tok_s"], ["batch_tok_s"]] * 2
    assert not processes_in(tmp_path)


@pytest.mark.slow
def test_ctrl_c_in_a_turn_ends_the_servers_and_reports_what_there_is(flags, tmp_path):
    command = [sys.executable, "-m", "compare", "run", "llama:single,goodput", *flags]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(BENCHMARKS), str(BENCHMARKS.parent)])}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        log = tmp_path / "llama.log"
        # Single has a warm-up and three requests, so the sixth is a goodput trial's.
        while not (log.exists() and log.read_text().count("POST") >= 6):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate()
    assert "Single, tokens/s" in output
    assert errors == "error: 3 of 4 turns have no figures. Add --resume to take them.\n"
    assert not processes_in(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["vlm"], "There is no server 'vlm'. Choose from: llama, "),
        (["vllm:singel"], "There is no workload 'singel'. Choose from: single, "),
        (["vllm", "vllm-64", "--vllm-kv-gib=50000"], "need about 100005.0 GiB of memory"),
        (["vllm:chat", "--workload=batch"], "None of these servers takes batch"),
        (["llama", "--peers=/no/peers"], "The peers are not in /no/peers. Run `make compare-install`."),
    ],
)
def test_a_mistake_is_named_before_anything_starts(flags, arguments, message):
    result = race(*flags, *arguments)
    assert result.exit_code == 1
    assert message in result.output
    assert "Starting" not in result.output


def test_a_race_from_another_machine_is_not_resumed(flags, tmp_path):
    json_lines.append(tmp_path / "figures.jsonl", Record(1, "chat", "vllm", "", "an abacus"))
    assert "is from an abacus, and this is " in race("llama", "--resume", *flags).output
