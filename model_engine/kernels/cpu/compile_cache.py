"""Keeps the compiled kernels between runs, in the user's cache folder.

Numba's own cache goes by the path of one source file. This one goes by the contents of the whole
package, so an edit to any kernel is noticed, and two installs of one version share their code.
"""

import contextlib
import hashlib
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import numba
from numba.core import caching

from model_engine.kernels.cpu.host import SHAPE
from model_engine.quantization import int8


def cache_folder() -> Path:
    """Raises `RuntimeError` for a user who has no home."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return Path(chosen, "cpu-kernels")
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(user_cache, "baton", "cpu-kernels")


def build_name() -> str:
    """Names all that the compiled code depends on, but for the CPU's model, which Numba checks."""
    digest = hashlib.sha256(f"{numba.__version__} {int(numba.config.OPT)}".encode())
    for path in [*sorted(Path(__file__).parent.glob("*.py")), Path(int8.__file__)]:
        digest.update(path.read_bytes())
    return f"work_{SHAPE.name}_{digest.hexdigest()[:12]}"


class _Locator(caching._CacheLocator):
    """Points Numba at `cache_folder`. The function's name, from `build_name`, tells builds apart."""

    _py_file = __file__  # Numba names it when it warns that it cannot cache, as under NUMBA_OPT=0

    def get_cache_path(self) -> str:
        return str(cache_folder())

    def get_source_stamp(self) -> None:
        return None

    def get_disambiguator(self) -> str:
        return "0"

    @classmethod
    def from_function(cls, function: Any, path: str) -> "_Locator | None":
        locator = cls()
        try:
            locator.ensure_cache_path()
        except (OSError, RuntimeError):
            return None
        return locator


class _CacheImpl(caching.CompileResultCacheImpl):
    # Where the user's folder is read-only, Numba's usual places follow: first, beside the package.
    _locator_classes: ClassVar = [_Locator, *caching.CompileResultCacheImpl._locator_classes]


class _Cache(caching.FunctionCache):
    _impl_class = _CacheImpl


def load_or_compile(function: Callable[..., None], signature: tuple[Any, ...], *, compile_here: bool) -> Any:
    """The compiled `function`. If it is not cached, a child process compiles it.

    That keeps a worker small, as LLVM never gives its memory back.
    """
    function.__qualname__ = name = build_name()
    compiled: Any = numba.njit(nogil=True, error_model="numpy")(function)
    with contextlib.suppress(RuntimeError):  # there is no folder to cache in
        compiled._cache = _Cache(function)
        folder = Path(compiled.stats.cache_path)
        if not compile_here and not any(folder.glob(f"*{name}*.nbc")):
            command = [sys.executable, "-P", "-m", f"{__package__}.precompile", str(folder)]
            with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as compiler:
                compiler.wait()
    compiled.compile(signature)
    compiled.disable_compile()
    return compiled
