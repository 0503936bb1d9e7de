"""Starts a module of propc in a process of its own, which answers on a pipe."""

import os
import subprocess
import sys
from collections.abc import Mapping
from typing import BinaryIO

OPENING = b"propc answers from here on\n"  # Whatever Python's start-up has printed comes before it.


def start_module(name: str, settings: Mapping[str, str], stderr: int | None = None) -> subprocess.Popen[bytes]:
    """It imports what this process would, `settings` join its environment, and Ctrl-C does not reach it."""
    environment = {**os.environ, **settings, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    pipe, command = subprocess.PIPE, [sys.executable, "-P", "-m", name]
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=stderr, env=environment, start_new_session=True)


def open_answers() -> BinaryIO:
    """In the child. Its own printing goes to stderr from now on."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    answers.write(OPENING)
    return answers
