"""Runs a command and measures it."""

import os
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

PROPC = Path(sys.executable).with_name("propc")


@dataclass(frozen=True)
class Measured:
    stdout: str
    stderr: str
    seconds: float
    megabytes: float


def measure(*command: object, limit: float = 600) -> Measured:
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        started = perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=stdout, stderr=stderr)
        timer = threading.Timer(limit, process.kill)
        timer.start()
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = perf_counter() - started
        timer.cancel()
        stdout.seek(0), stderr.seek(0)
        return Measured(stdout.read(), stderr.read(), seconds, usage.ru_maxrss / 1024)
