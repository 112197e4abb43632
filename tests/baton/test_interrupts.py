"""Ctrl-C on `baton bench` and `baton tune`, at an exact point of each."""

import json
import multiprocessing
import os
import shlex
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from baton.cli.main import app
from baton.cli.tuning import tune
from baton.hardware import cpu as machine
from pool_tuner.search.goodput import GoodputEvaluator
from pool_tuner.search.layout_search import processes
from tests.support.profiles import make_profile

TUNE = "tune --workers 3 --profile p.json --input-len 50 --output-len 4 --requests 40"


@pytest.fixture(autouse=True)
def in_a_folder_with_a_profile(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "default_threads", lambda cores: 1)  # which keeps the search in this process
    (tmp_path / "p.json").write_text(make_profile().model_dump_json())
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits that it is ignored
    yield
    signal.signal(signal.SIGINT, before)


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def interrupted(line):
    result = CliRunner().invoke(app, [*shlex.split(line), "--json=o.json"], catch_exceptions=False)
    assert result.exit_code == 130, result.output
    return result.output


@pytest.fixture
def server():
    """It answers `answers` requests after the trial one, and presses Ctrl-C at the next."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(b'{"data": [{"id": "m"}]}')

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            with lock:
                left = server.answers = server.answers - 1
            if left >= -1:
                self.answer(b'data: {"choices": [{"text": "a", "finish_reason": "length"}]}\n\n')
                return
            if left == -2:
                press_ctrl_c()
            over.wait()

        def answer(self, body):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

    lock, over = threading.Lock(), threading.Event()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.bench = f"bench --url 127.0.0.1:{server.server_port} --input-len 4 --output-len 1 --slo-ttft 1e6"
        yield server
        over.set()
        server.shutdown()


def test_bench_saves_the_requests_that_had_ended(server, tmp_path):
    server.answers = 3
    output = interrupted(f"{server.bench} --concurrency 1")
    figures = json.loads((tmp_path / "o.json").read_text())
    assert (figures["completed"], figures["failed"], figures["interrupted"]) == (3, 0, True)
    assert "when 3 of 100 requests had ended. The 1 under way" in output


def test_bench_with_no_result_leaves_an_older_file_alone(server, tmp_path):
    server.answers = 0
    (tmp_path / "o.json").write_text("older")
    assert "nothing is saved" in interrupted(f"{server.bench} --concurrency 1")
    assert (tmp_path / "o.json").read_text() == "older"


def test_a_search_for_the_rate_keeps_the_rates_that_were_run(server, tmp_path):
    server.answers = 5
    interrupted(f"{server.bench} --find-rate --rate 1000 --requests 2")
    figures = json.loads((tmp_path / "o.json").read_text())
    assert [each["rate"] for each in figures["rates_tried"]] == pytest.approx([1000, 1250])
    assert (figures["highest_rate"], figures["completed"]) == (pytest.approx(1250), 2)


def press_at_call(monkeypatch, owner, name, count):
    real, calls = getattr(owner, name), []

    def pressing(*arguments):
        calls.append(arguments)
        if len(calls) == count:
            press_ctrl_c()
        return real(*arguments)

    monkeypatch.setattr(owner, name, pressing)


@pytest.mark.parametrize("measured", [1, 2])
def test_tune_ranks_the_layouts_that_it_had_simulated(measured, monkeypatch, tmp_path):
    press_at_call(monkeypatch, GoodputEvaluator, "goodput", measured + 1)
    output = interrupted(f"{TUNE} --verify")
    result = json.loads((tmp_path / "o.json").read_text())
    assert sum(each["simulated"] for each in result["candidates"]) == measured and result["best"]["simulated"]
    assert result["interrupted"] and "Ctrl-C stopped the search" in output and "baton up m " in output
    assert ("not known whether splitting pays" in output) == (measured == 1)


@pytest.mark.parametrize("step", ["advise", "_verify", "write_output"])
def test_tune_keeps_a_finished_search_whenever_it_is_stopped(step, monkeypatch, tmp_path):
    press_at_call(monkeypatch, tune, step, 1)
    interrupted(f"{TUNE} --time-limit 0 --verify")
    assert json.loads((tmp_path / "o.json").read_text())["best"]["goodput"] > 0


def test_the_searchs_processes_ignore_ctrl_c_from_their_start():
    others = set(multiprocessing.active_children())
    with processes(2) as mapper:
        children = set(multiprocessing.active_children()) - others
        for child in children:
            os.kill(child.pid, signal.SIGINT)
        assert list(mapper(abs, [-1, -2])) == [1, 2]
        assert [child.is_alive() for child in children] == [True, True]
