"""Where Triton's compiled kernels go."""

import os
import tempfile
from pathlib import Path

import pytest
from triton.runtime.cache import get_cache_manager

from baton.worker.kernel_cache import ensure_writable
from serving_core.errors import SetupError

KEY = "ab" * 32


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TRITON_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TRITON_CACHE_DIR", "")  # so that it is put back afterwards
    monkeypatch.delenv("TRITON_CACHE_DIR")
    return tmp_path / "home"


def test_a_writable_home_is_where_triton_would_go_anyway(home, caplog):
    ensure_writable()
    assert not caplog.text and (home / ".triton/cache").is_dir()
    assert Path(get_cache_manager(KEY).put(b"code", "kernel")).is_relative_to(home / ".triton/cache")


def test_without_one_the_next_start_still_finds_the_kernels(home, caplog):
    home.touch()  # a file in the folder's place stops root too
    ensure_writable()
    stored = get_cache_manager(KEY).put(b"code", "kernel")
    del os.environ["TRITON_CACHE_DIR"]
    ensure_writable()
    assert get_cache_manager(KEY).get_file("kernel") == stored
    assert "Set TRITON_CACHE_DIR" in caplog.text


def test_a_folder_that_others_can_write_to_is_not_used(home, tmp_path):
    home.touch()
    shared = tmp_path / f"baton-triton-{os.getuid()}"
    shared.mkdir()
    shared.chmod(0o777)
    with pytest.raises(SetupError, match="others can write"):
        ensure_writable()
