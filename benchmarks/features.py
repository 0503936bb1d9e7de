"""Times every feature through the API and the command line, on a usual input and on one ten times as large.

    python benchmarks/features.py [--only TEXT] [--seed N]

Inputs are generated from the seed. An API time is the median of up to five calls in a warm process, and a command's
is that of a whole new process. A yardstick is the nearest peer, or the plainest work that the job cannot avoid.
Each cell has the figure for the usual input, then that for the large one. The widest gaps of a module come first.
"""

import argparse
import importlib
import pkgutil
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import jobs
import numpy as np
from measuring import PROPC, measure

ENOUGH_SECONDS = 1.0


class Timing(NamedTuple):
    size: str
    seconds: float
    command_seconds: float | None
    yardstick: str
    ratio: float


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


def timed(job: jobs.Job) -> Timing:
    own, other = median_seconds(job.call), median_seconds(job.yardstick_call)
    return Timing(job.size, own, command_seconds(list(job.words)) if job.words else None, job.yardstick, own / other)


def table_line(name: str, timings: list[Timing]) -> str:
    def cell(figures: list[float | None], scale: float = 1) -> str:
        return ", ".join(f"{float(f'{figure * scale:.2g}'):,g}" for figure in figures if figure is not None)

    sizes, own, commands, yardsticks, ratios = zip(*timings, strict=True)
    return f"| {name} | {sizes[0]} | {cell(own, 1e3)} | {cell(commands)} | {yardsticks[0]} | {cell(ratios)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the modules and jobs whose `module/name` has this text")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    print("| Job | Usual input | API, ms | Command, s | Yardstick | API over yardstick |", "| --- " * 6 + "|", sep="\n")
    for module in (found.name for found in pkgutil.iter_modules(jobs.__path__)):
        found = defaultdict(list)
        for scale in (1, 10) if "/" not in given.only or given.only.startswith(f"{module}/") else ():
            with tempfile.TemporaryDirectory() as scratch:
                random = np.random.default_rng(given.seed)
                for job in importlib.import_module(f"jobs.{module}").jobs(Path(scratch), scale, random):
                    if given.only in f"{module}/{job.name}":
                        found[job.name].append(timed(job))
        for name in sorted(found, key=lambda name: -max(timing.ratio for timing in found[name])):
            print(table_line(name, found[name]))
