"""How a step of the check fails."""

import time
from collections.abc import Callable


class CheckError(Exception):
    """A step did not go as it should. The message says how."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise CheckError(otherwise)


def wait_until(condition: Callable[[], object], what: str, timeout_s: float = 180) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        require(time.monotonic() < deadline, f"Waited {timeout_s:g} s for {what}.")
        time.sleep(0.5)
