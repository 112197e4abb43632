"""Runs every test that is marked `gpu` or `on_any_device`. Its arguments go to pytest.

Only the files that carry those marks are collected, since others import packages that a GPU machine need not have.
"""

import os
import re
import sys
from pathlib import Path

from baton.hardware.gpus import count_gpus_by_driver

TESTS = Path(__file__).parents[1] / "tests"
MARK = re.compile(r"\bmark\.(gpu|on_any_device)\b")


def marked_files() -> list[Path]:
    return [file for file in sorted(TESTS.rglob("test_*.py")) if MARK.search(file.read_text())]


def main(arguments: list[str]) -> None:
    count, why_none = count_gpus_by_driver()
    if not count and "--collect-only" not in arguments:
        sys.exit(f"error: make gpu-check needs a GPU, but {why_none}.")
    options = ["--numprocesses=4", "--dist=load", "-m", "gpu or on_any_device"]
    os.execv(sys.executable, [sys.executable, "-m", "pytest", *options, *arguments, *marked_files()])


if __name__ == "__main__":
    main(sys.argv[1:])
