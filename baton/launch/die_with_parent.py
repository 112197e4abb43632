"""`python die_with_parent.py PARENT_PID COMMAND...` becomes COMMAND. On Linux it dies when its parent does."""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() == int(sys.argv[1]):  # otherwise the parent died before prctl took effect
        os.execv(sys.argv[2], sys.argv[2:])
