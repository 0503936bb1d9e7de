"""Starts a module of propc in a process of its own."""

import os
import subprocess
import sys
from collections.abc import Mapping


def start_module(name: str, settings: Mapping[str, str], stderr: int | None = None) -> subprocess.Popen[bytes]:
    """With pipes to its stdin and stdout. It imports what this process would, and `settings` join its environment."""
    environment = {**os.environ, **settings, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    command = [sys.executable, "-P", "-m", name]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr, env=environment)
