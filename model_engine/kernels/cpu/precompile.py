"""The child process that compiles the kernels into the cache, whose folder is its argument."""

import contextlib
import fcntl
import gc
import os
import sys
import threading

from model_engine.kernels.cpu.thread_pool import compiled_work


def fill_cache(folder: str) -> None:
    """Processes that start together take turns by a lock on the folder, so only the first compiles."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with contextlib.suppress(OSError):  # some file systems have no locks
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
    gc.disable()  # collecting would be a fifth of the time
    compiled_work(compile_here=True)


def _exit_with_parent() -> None:
    os.read(0, 1)  # the parent's death closes this pipe
    os._exit(1)


if __name__ == "__main__":
    fill_cache(sys.argv[1])
