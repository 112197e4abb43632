import os

import hypothesis
import pytest
import torch

from baton.settings import DEFAULT_MODEL
from model_engine.model_files import locate
from tests.support.devices import GPUS
from tests.support.redis_server import RedisServer
from tests.support.tiny import make_tiny_model
from tests.support.waiting import until
from tests.support.workers import Worker

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)  # its threads spin, which beside other tests' processes makes it many times slower
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["BATON_DEVICE"] = "cpu"  # a test that wants a GPU says so


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        if (needed := mark.kwargs.get("count", 1)) > GPUS:
            pytest.skip(f"needs {needed} GPU(s), and torch finds {GPUS}")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def real_model():
    return locate(DEFAULT_MODEL)


@pytest.fixture
def redis_server(tmp_path):
    server = RedisServer(tmp_path)
    server.start()
    yield server
    server.stop()


@pytest.fixture
async def start_worker():
    """Starts workers in this process. Afterwards none of them may hold anything."""
    workers = []

    async def start(name, **options):
        workers.append(worker := Worker(name, **options))
        await worker.start()
        return worker

    yield start
    try:
        for worker in workers:
            worker.runner.resume()
        await until(lambda: all(worker.idle for worker in workers))
    finally:
        for worker in workers:
            await worker.stop()
            worker.scheduler.check_invariants()
