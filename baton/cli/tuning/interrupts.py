"""Lets Ctrl-C end the measuring, but not the saving of what was measured."""

import contextlib
import signal
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def defer_ctrl_c() -> Iterator[None]:
    """Within this, a first Ctrl-C takes effect at the end, and a second at once."""
    pressed = False

    def on_interrupt(signal_number: int, frame: object) -> None:
        nonlocal pressed
        if pressed:
            raise KeyboardInterrupt
        pressed = True
        print("\nSaving the results. Press Ctrl-C again to leave without them.", file=sys.__stderr__)

    previous_handler = signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    if pressed:
        raise KeyboardInterrupt
