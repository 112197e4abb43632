"""Counts the work that code does on text, where a clock would make a test flaky."""

import sys


def characters_handled(function):
    """The lengths of all the strings whose methods `function` calls, added up."""
    total = 0

    def count(frame, event, callee):
        nonlocal total
        if event == "c_call" and isinstance(getattr(callee, "__self__", None), str):
            total += len(callee.__self__)

    sys.setprofile(count)
    try:
        function()
    finally:
        sys.setprofile(None)
    return total
