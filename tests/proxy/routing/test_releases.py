"""A model's name stays with the weights that the operator chose. Real Redis; proxies and workers in this process."""

import asyncio
import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from proxy.errors import ApiError
from proxy.monitoring.cluster_status import describe_workers
from serving_core.directory import in_redis, redis_keys
from serving_core.directory.in_redis import RedisDirectory
from serving_core.directory.release import Release, ReleaseRecord, check_label
from serving_core.directory.release_check import ReleaseCheck
from serving_core.directory.reporter import Reporter
from serving_core.errors import SetupError
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc.auth import OPEN, ClusterAuth
from tests.support.proxy import InProcessProxy, route_of
from tests.support.waiting import running, until


@pytest.fixture
def start_proxy(redis_server, monkeypatch):
    monkeypatch.setattr(in_redis, "_RESTORE_S", 0)

    @contextlib.asynccontextmanager
    async def start():
        proxy, directory = InProcessProxy(), RedisDirectory(redis_server.url)
        async with running(directory.follow(proxy.cluster.mirror)), running(proxy.watch()):
            yield proxy
        await proxy.cluster.close()
        await directory.close()

    return start


@pytest.fixture
def worker(redis_server, start_worker):
    @contextlib.asynccontextmanager
    async def start(name, weights, release="", auth=OPEN):
        worker = await start_worker(name, weights=weights)
        worker.info.release = release
        worker.standing = ReleaseCheck(worker.info, redis_server.url, auth)
        reporter = Reporter(worker.info, worker.service, RedisDirectory(redis_server.url))
        async with running(reporter.run()), running(worker.standing.run()):
            yield worker

    return start


def shows(proxy, **states):
    return until(lambda: proxy.states() == states)


async def weighs_them_up(proxy):
    """Returns once the proxy has made a whole decision on the workers that it has now."""
    adoption = proxy.cluster._adoption
    update, done = adoption.update, asyncio.Event()

    async def counted(workers):
        await update(workers)
        done.set()

    adoption.update = counted
    await done.wait()
    del adoption.update


async def test_other_weights_never_take_over_as_a_majority_alone_or_under_a_new_proxy(
    redis_server, start_proxy, worker
):
    async with contextlib.AsyncExitStack() as strays:
        async with start_proxy() as first:
            async with worker("right", "a"):
                await shows(first, right="ready")
                stray = await strays.enter_async_context(worker("one", "b"))
                await strays.enter_async_context(worker("two", "b"))
                await shows(first, right="ready", one="mismatched", two="mismatched")
            await until(lambda: "right" not in first.states())
            await weighs_them_up(first)
            assert first.states() == {"one": "mismatched", "two": "mismatched"}
            with pytest.raises(ApiError, match=r"mismatched.*--release v2"):
                first.cluster.serving()
            told = (await describe_workers(first.cluster))[0]
            assert told["mismatch"] == "weights is 'b', expected 'a'" and "--release v2" in told["fix"]
        async with start_proxy() as second:
            await shows(second, one="mismatched", two="mismatched")
            async with worker("restarted", "a"):
                await until(second.cluster.ready)
                assert (await route_of(second.generate())).decode_worker == "restarted"
        await until(lambda: stray.standing.mismatch)
        assert "weights is 'b', expected 'a'" in stray.standing.mismatch and "--release v2" in stray.standing.mismatch


async def test_the_release_outlives_the_whole_cluster_in_a_redis_that_survives(redis_server, start_proxy, worker):
    async with start_proxy() as first, worker("right", "a"):
        await until(lambda: redis_server.client.exists(redis_keys.release("")) and first.cluster.ready())
    async with worker("stray", "b"), start_proxy() as second:
        await shows(second, stray="mismatched")
        async with worker("meant", "b", release="v2"):
            await until(lambda: second.states().get("meant", "starting") != "starting")  # as `baton up` waits
            assert second.states() == {"stray": "ready", "meant": "ready"}


@pytest.mark.parametrize("survivor", ["proxy", "worker"])
async def test_any_one_process_restores_the_release_to_an_empty_redis(
    redis_server, start_proxy, worker, survivor, monkeypatch
):
    async with contextlib.AsyncExitStack() as proxies, contextlib.AsyncExitStack() as workers:
        await proxies.enter_async_context(start_proxy())
        async with worker("right", "a"):
            await until(lambda: redis_server.client.exists(redis_keys.release("")))
        stray = await workers.enter_async_context(worker("stray", "b"))
        await until(lambda: stray.standing.mismatch)
        await (workers if survivor == "proxy" else proxies).aclose()
        redis_server.stop()
        redis_server.start()
        monkeypatch.undo()  # a new proxy waits, as it does by default
        async with worker("newcomer", "b"), start_proxy() as new:
            await until(lambda: new.states().get("newcomer") == "mismatched")
            assert not [event for event in new.cluster.events.recent() if event.kind == "release"]


async def test_a_worker_knows_that_its_secret_is_not_the_proxies(start_proxy, worker):
    async with start_proxy(), worker("stranger", "a", auth=ClusterAuth("another")) as stranger:
        await until(lambda: stranger.standing.mismatch)
        assert "--cluster-secret" in stranger.standing.mismatch


async def labelled(start_worker, name, weights, release):
    worker = await start_worker(name, weights=weights)
    worker.info.release = release
    return worker


async def test_a_new_label_takes_over_with_half_the_workers_and_old_streams_keep_their_weights(proxy, start_worker):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(16))  # each worker's steps keep a thread
    await proxy.add(first := await start_worker("old1"))
    first.runner.pause()
    await anext(old_stream := proxy.generate())
    await proxy.add(second := await start_worker("old2"), await labelled(start_worker, "new1", "b", "v2"))
    await weighs_them_up(proxy)
    assert proxy.states() == {"old1": "ready", "old2": "ready", "new1": "standby"}

    await proxy.add(new2 := await labelled(start_worker, "new2", "b", "v2"))
    await shows(proxy, old1="mismatched", old2="mismatched", new1="ready", new2="ready")
    assert (await route_of(proxy.generate())).decode_worker in ("new1", "new2")
    await first.server.stop(None)
    assert (await route_of(old_stream)).decode_worker == second.info.id

    for name in ("new1", new2.info.id):  # the old weights do not come back, and nor does a spent label bring others
        proxy.cluster.mirror.remove(name)
    stray = await labelled(start_worker, "stray", "c", "v2")
    proxy.cluster.mirror.apply(pb.Report(worker=stray.info, sequence=1), float("inf"))
    await weighs_them_up(proxy)
    assert not proxy.cluster.ready()
    await proxy.add(await labelled(start_worker, "back", "w", "v3"))
    assert (proxy.states()["old2"], proxy.cluster.release_label) == ("ready", "v3")


async def test_a_label_that_changed_nothing_is_spent_all_the_same(proxy, start_worker):
    await proxy.add(await start_worker("first"))
    await proxy.add(await labelled(start_worker, "same", "w", "v2"))
    await until(lambda: proxy.cluster.release_label == "v2")
    await proxy.add(await labelled(start_worker, "stray", "b", "v2"))
    assert proxy.states() == {"first": "ready", "same": "ready", "stray": "mismatched"}


def test_copies_agree_in_any_order_and_ignore_what_the_secret_has_not_signed():
    def stored(release, secret="secret"):
        (record := ReleaseRecord(ClusterAuth(secret))).propose(release)
        return record.write()

    first = Release({"weights": "a"}, [], founded_at=10.0)
    second = Release({"weights": "b"}, ["v2"], founded_at=10.0, generation=1)
    founded_in_ignorance = Release({"weights": "c"}, ["x", "y"], founded_at=20.0, generation=2)
    foreign = stored(Release({"weights": "d"}, [], founded_at=0.0), "another")
    for order in itertools.permutations([*map(stored, (first, second, founded_in_ignorance)), foreign, b"\xff"]):
        record = ReleaseRecord(ClusterAuth("secret"))
        for each in order:
            record.read(each)
        assert record.release == second


@pytest.mark.parametrize("label", ["two words", "-x", "a\nb", "x" * 129])
def test_a_label_that_could_not_be_typed_again_is_refused(label):
    with pytest.raises(SetupError, match="--release is"):
        check_label(label)
