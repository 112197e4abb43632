"""How the two races refuse a mistake, and how they are stopped."""

import signal
import sys
from collections.abc import Collection, Iterable
from typing import NoReturn

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def interrupt_on_stop_signals() -> None:
    """The first raises `KeyboardInterrupt`. Later ones are ignored, so that every server is ended."""

    def interrupt(*_: object) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in _STOP_SIGNALS:
        signal.signal(number, interrupt)


def check_names(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            fail(f"There is no {kind} {name!r}. Choose from: {', '.join(known)}.")


def fail(message: str) -> NoReturn:
    sys.exit(f"error: {message}")
