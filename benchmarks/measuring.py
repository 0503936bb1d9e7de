"""Runs a command and measures it, and keeps figures for `run.py`."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

PROPC = Path(sys.executable).with_name("propc")
ROOT = Path(__file__).resolve().parents[1]
EXAMPLES = ROOT / "examples"
ONE_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS", "NUMBA")}
FIGURES_VARIABLE = "PROPC_BENCHMARK_FIGURES"


@dataclass(frozen=True)
class Measured:
    stdout: str
    stderr: str
    seconds: float
    megabytes: float
    code: int


def measure(*command: object, limit: float = 600, stop: int = signal.SIGKILL, **options: Any) -> Measured:
    """The signal `stop` is sent at the limit. `options` are those of `subprocess.Popen`."""
    log = partial(tempfile.TemporaryFile, "w+", errors="replace")
    with log() as stdout, log() as stderr:
        started = perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=stdout, stderr=stderr, **options)
        timer = threading.Timer(limit, os.kill, (process.pid, stop))
        timer.daemon = True
        timer.start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = perf_counter() - started
        timer.cancel()
        process.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0), stderr.seek(0)
        return Measured(stdout.read(), stderr.read(), seconds, usage.ru_maxrss / 1024, process.returncode)


def record(key: str, figure: float) -> None:
    """`key` is one of `targets.TARGETS`."""
    if path := os.environ.get(FIGURES_VARIABLE):
        with Path(path).open("a") as file:
            print(json.dumps([key, float(figure)]), file=file)
