"""Times every feature through the API and the command line, on a usual input and on one ten times as large.

    python benchmarks/features.py [--only TEXT] [--seed N]

Inputs are generated from the seed. An API time is the median of up to five calls in a warm process, and a command's
is that of a whole new process. A yardstick is the nearest peer, or the plainest work that the job cannot avoid.
"""

import argparse
import importlib
import pkgutil
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import jobs
import numpy as np
from measuring import PROPC, measure

ENOUGH_SECONDS = 1.0


def median_seconds(call: Callable[[], object]) -> float:
    """The first call only warms up, unless it is long."""
    times: list[float] = []
    while len(times) < 6 and (sum(times[1:]) < ENOUGH_SECONDS and sum(times) < 4 * ENOUGH_SECONDS):
        started = perf_counter()
        call()
        times.append(perf_counter() - started)
    return statistics.median(times[1:] or times)


def command_seconds(words: list[object]) -> float:
    if (run := measure(PROPC, *words)).code:
        raise SystemExit(f"propc {words} failed: {run.stdout}{run.stderr}")
    return run.seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the modules and jobs whose `module/name` has this text")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    for module in (found.name for found in pkgutil.iter_modules(jobs.__path__)):
        for scale in (1, 10) if "/" not in given.only or given.only.startswith(f"{module}/") else ():
            with tempfile.TemporaryDirectory() as scratch:
                random = np.random.default_rng(given.seed)
                for job in importlib.import_module(f"jobs.{module}").jobs(Path(scratch), scale, random):
                    if given.only in f"{module}/{job.name}":
                        own, other = median_seconds(job.call), median_seconds(job.yardstick_call)
                        command = f"{command_seconds(list(job.words)):.2f} s" if job.words else "-"
                        print(f"{job.name} | {job.size} | {own:.4f} s | {command} | {job.yardstick} {other:.4f} s")
