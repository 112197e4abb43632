"""A checkpoint is hashed once, and a changed one never keeps its digest."""

import hashlib
import json
import mmap
import os
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from filelock import FileLock
from huggingface_hub import constants

from model_engine.loading import digest
from model_engine.loading.digest import WeightsDigest
from serving_core.errors import SetupError
from serving_core.kv.block_hash import hash_fields
from serving_core.mounts import is_in_memory

NAMES = [f"model-{index}.safetensors" for index in range(3)]
SIZE_BYTES = 1 << 20
UNSAMPLED = 5000  # an offset that only a whole hash reads


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(digest, "_SMALL_BYTES", 0)
    monkeypatch.setattr(digest, "is_in_memory", lambda path: not path.is_relative_to(tmp_path) and is_in_memory(path))
    return tmp_path / "assets"


@pytest.fixture
def hashed(monkeypatch):
    """The name of each file that is read whole."""
    names = []
    sha256 = digest._sha256

    def counted(path, count):
        names.append(path.name)
        return sha256(path, count)

    monkeypatch.setattr(digest, "_sha256", counted)
    return names


def make_checkpoint(root, layout="folder"):
    """The hub links a snapshot's file to a blob, and after a Xet download it links that on to a shared store."""
    folder = root / "models--org--model/snapshots/commit"
    folder.mkdir(parents=True)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {name: name for name in NAMES}}))
    for index, name in enumerate(NAMES):
        data = bytes([index]) * SIZE_BYTES
        blob = root / "models--org--model/blobs" / hashlib.sha256(data).hexdigest()
        shared = root / "blobs/ab" / ("ab" + str(index) * 62)
        *links, file = [folder / name, blob, shared][: {"folder": 1, "download": 2, "xet": 3}[layout]]
        for link in reversed(links):
            file.parent.mkdir(parents=True, exist_ok=True)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.relpath(file, link.parent))
            file = link
        (folder / name).write_bytes(data)
    return folder


def expected(folder):
    sums = {name: hashlib.sha256((folder / name).read_bytes()).hexdigest().encode() for name in NAMES}
    return hash_fields(**sums).hex()[:32]


def change_a_byte(path):
    """In place, and with its modification time put back."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(UNSAMPLED)
        file.write(b"x")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("layout", ["folder", "download", "xet"])
def test_only_what_is_new_is_hashed(tmp_path, hashed, layout):
    folder = make_checkpoint(tmp_path, layout)
    first = expected(folder)
    assert [WeightsDigest(folder).confirmed() for _ in range(2)] == [first, first]
    assert sorted(hashed) == NAMES
    change_a_byte(folder / NAMES[1])
    assert WeightsDigest(folder).confirmed() == expected(folder) != first
    assert hashed[3:] == [NAMES[1]]


@pytest.mark.slow
def test_a_hub_model_and_its_copy_have_the_digest_that_earlier_versions_gave(real_model, tmp_path):
    shutil.copy(real_model / "model.safetensors", tmp_path)
    assert (
        WeightsDigest(tmp_path).confirmed()
        == WeightsDigest(real_model).confirmed()
        == "b456e8636c3acb6002e4b303ac9c3bb4"
    )
    (tmp_path / "model.safetensors").unlink()


def test_two_checkpoints_that_a_file_system_describes_alike_are_told_apart(tmp_path, monkeypatch):
    folder = make_checkpoint(tmp_path)
    status = (folder / NAMES[0]).stat()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fstat", lambda descriptor: status)
        stamps = {digest._stamp(folder / name) for name in NAMES}
    assert len(stamps) == len(NAMES)


def test_workers_that_start_together_hash_each_file_once_and_in_parallel(tmp_path, hashed, monkeypatch):
    folder = make_checkpoint(tmp_path)
    all_under_way = threading.Barrier(len(NAMES), timeout=60)
    sha256 = digest._sha256

    def meet_and_hash(path, count):
        all_under_way.wait()
        return sha256(path, count)

    monkeypatch.setattr(digest, "_sha256", meet_and_hash)
    monkeypatch.setattr(digest, "_SLOWEST_BYTES_PER_S", SIZE_BYTES / 60)
    with ThreadPoolExecutor(4) as workers:
        digests = set(workers.map(lambda _: WeightsDigest(folder).confirmed(), range(4)))
    assert digests == {expected(folder)} and sorted(hashed) == NAMES


def test_a_worker_that_froze_while_hashing_holds_up_no_other(tmp_path, cache):
    folder = make_checkpoint(tmp_path)
    (cache / "baton/sha256").mkdir(parents=True)
    with FileLock(cache / "baton/sha256" / f"{digest._stamp(folder / NAMES[0])}.lock"):
        assert WeightsDigest(folder).confirmed() == expected(folder)


def test_a_cache_that_cannot_be_written_costs_one_hash_a_start(tmp_path, cache, hashed, caplog):
    folder = make_checkpoint(tmp_path)
    cache.touch()  # a file in the folder's place stops root too
    assert WeightsDigest(folder).confirmed() == expected(folder)
    assert sorted(hashed) == NAMES and caplog.text.count("Set HF_ASSETS_CACHE") == 1


def test_a_damaged_record_is_replaced(tmp_path, cache, hashed):
    folder = make_checkpoint(tmp_path)
    WeightsDigest(folder)
    for record in (cache / "baton/sha256").iterdir():
        record.write_bytes(record.read_bytes()[:40])
    assert [WeightsDigest(folder).confirmed() for _ in range(2)] == [expected(folder)] * 2
    assert len(hashed) == 2 * len(NAMES)


def test_weights_that_change_during_the_load_are_refused(tmp_path):
    folder = make_checkpoint(tmp_path)
    taken = WeightsDigest(folder)
    os.utime(folder / NAMES[0])
    assert taken.confirmed() == expected(folder)
    change_a_byte(folder / NAMES[0])
    with pytest.raises(SetupError, match="changed while they were loaded"):
        taken.confirmed()
    (folder / NAMES[0]).unlink()
    with pytest.raises(SetupError, match=f"Cannot read the weights .*{NAMES[0]}"):
        taken.confirmed()


@pytest.mark.parametrize("parent", ["/dev/shm", None], ids=["in memory", "the temporary folder"])
def test_writes_through_a_mapping_that_stays_open_change_the_digest(parent):
    with tempfile.TemporaryDirectory(dir=parent) as root:
        make_checkpoint(Path(root))
        path, digests = next(Path(root).rglob(NAMES[0])), set()
        with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
            for _ in range(3):
                mapping[UNSAMPLED] += 1
                digests.add(WeightsDigest(path.parent).confirmed())
    assert len(digests) == 3
