"""Runs a `baton` command that must fail with one line of error, and returns that line."""

import contextlib
import logging
import os
import subprocess
import sys
from unittest import mock

import pytest

from baton.cli.main import main
from tests.support.cluster import BATON


def error_of_process(*arguments, **env):
    """In a real process, which takes seconds."""
    result = subprocess.run([*BATON, *map(str, arguments)], env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 1, result
    assert result.stderr.startswith("error: ") and result.stderr.count("\n") == 1, result
    return result.stderr


@contextlib.contextmanager
def _recording_logs():
    """Gives a mock that is called with each record that a real process would print."""
    with contextlib.ExitStack() as undo:
        for logger in map(logging.getLogger, ("baton", "proxy")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.INFO)
        yield undo.enter_context(mock.patch.object(logging.Logger, "handle"))


def error_of(*arguments, **env):
    """In this process, for a command that fails before it starts others.

    The logging, limits and garbage collector of this process are left as they are. Python prints the text of a
    `SystemExit` to standard error, and exits with status 1.
    """
    with (
        mock.patch.dict(os.environ, env),
        mock.patch.object(sys, "argv", ["baton", *map(str, arguments)]),
        mock.patch.object(sys, "stderr") as stderr,
        _recording_logs() as log,
        mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
        mock.patch("baton.launch.process.prepare"),
        mock.patch("baton.launch.process.allow_many_sockets"),
        mock.patch("gc.set_threshold"),
        pytest.raises(SystemExit) as exit,
    ):
        main()
    assert not stderr.write.call_args_list and not log.call_args_list
    message = exit.value.code
    assert isinstance(message, str) and message.startswith("error: ") and "\n" not in message, message
    return message
