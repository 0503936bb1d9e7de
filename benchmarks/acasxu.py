"""ACAS Xu: the whole suite, then 17 instances side by side with vibecheck.

    python benchmarks/acasxu.py FOLDER [VIBECHECK]

FOLDER is VNN-COMP's acasxu benchmark, with `instances.csv` and `expected.csv`. VIBECHECK is that tool's
command. Each tool gets a new process for each instance. Solving time is a tool's own clock, which for
both includes reading the files and first-call costs, but not the first imports. A peer that gives no
answer counts as the time limit. The search alone is solving without the time spent in the checker.
"""

import csv
import re
import sys
import tempfile
from pathlib import Path

from measuring import PROPC, measure, record

LIMIT = 30
INSTANCES = [
    *[("1_1", 1), ("2_7", 1), ("4_9", 1), ("1_1", 2), ("2_1", 2), ("3_3", 2), ("4_2", 2), ("5_3", 2), ("1_1", 3)],
    *[("1_7", 3), ("1_1", 4), ("1_1", 5), ("1_1", 6), ("1_9", 7), ("2_9", 8), ("3_3", 9), ("4_5", 10)],
]
SOLVE = """
import sys
sys.path.append(sys.argv[3])
from checker_clock import spent
from functools import partial
from propc.queries import Deadline, Options, load, run_search
report = run_search(partial(load, sys.argv[1]), sys.argv[2], Deadline(30), Options(is_query=True), False)
print(report.seconds, spent[0])
"""


def files(net: str, number: int) -> tuple[str, str]:
    return f"onnx/ACASXU_run2a_{net}_batch_2000.onnx", f"vnnlib/prop_{number}.vnnlib"


def suite(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        run = measure(PROPC, "suite", folder / "instances.csv", "-o", f"{scratch}/results.csv")
        rows = list(csv.reader(Path(scratch, "results.csv").read_text().splitlines()))[1:]
    expected = list(csv.reader((folder / "expected.csv").read_text().splitlines()))
    seconds, right = sorted(float(row[3]) for row in rows), sum(row[:3] in expected for row in rows)
    print(f"{right} of {len(expected)} as published in {run.seconds:.1f} s,", end=" ")
    print(f"median {seconds[len(seconds) // 2]:.3f} s, slowest {seconds[-1]:.2f} s, {run.megabytes:.0f} MB")
    assert right == len(expected)
    record("acasxu seconds", run.seconds), record("acasxu megabytes", run.megabytes)


def side_by_side(folder: Path, peer: str) -> None:
    print("net prop | propc: answer  solving  process      MB | vibecheck: answer  solving  process")
    rows = []
    for net, number in INSTANCES:
        model, query = (folder / name for name in files(net, number))
        words = "verify", query, "--network", f"N={model}", "--timeout", LIMIT
        ours, timed = measure(PROPC, *words), measure(sys.executable, "-c", SOLVE, query, model, Path(__file__).parent)
        solving, checking = map(float, timed.stdout.split())
        theirs = measure(peer, *words, "--device", "cpu", limit=2 * LIMIT)
        answer = theirs.stdout.partition("\n")[0]
        peer_times = [LIMIT, LIMIT]
        if answer in ("sat", "unsat"):
            clock = re.search(r"verdict: \w+ +\(([\d.]+)s\)", theirs.stderr)
            peer_times = [min(LIMIT, float(clock[1])), min(LIMIT, theirs.seconds)]
        rows.append([solving - checking, solving, ours.seconds, peer_times[0], *peer_times])
        print(f"{net} {number:4} | {ours.stdout.split()[0]:>13} {solving:8.2f} {ours.seconds:8.2f}", end=" ")
        print(f"{ours.megabytes:7.0f} | {answer:>17} {peer_times[0]:8.2f} {peer_times[1]:8.2f}", flush=True)
    totals = [sum(column) for column in zip(*rows, strict=True)]
    for name, own, other in zip(("search alone", "solving", "whole process"), totals[:3], totals[3:], strict=True):
        print(f"{name}: {own:.1f} s against {other:.1f} s, {other / own:.1f} times lower")
        record(name, other / own)


if __name__ == "__main__":
    warm_model, warm_query = (Path(sys.argv[1], name) for name in files("1_1", 1))
    measure(PROPC, "verify", warm_query, "--network", warm_model)  # Fills the cache of machine code.
    suite(Path(sys.argv[1]))
    if sys.argv[2:]:
        side_by_side(Path(sys.argv[1]), sys.argv[2])
