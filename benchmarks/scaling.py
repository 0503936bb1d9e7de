"""One single-core worker beside two, as local processes and on a Dask cluster, and the cost of one task.

    python benchmarks/scaling.py FOLDER

FOLDER is VNN-COMP's acasxu benchmark. Times are for the whole command, as medians of three alternating runs. The
schedulers and the workers listen on 127.0.0.1 and are running beforehand. They share the cores with the command itself.
"""

import csv
import os
import sys
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path
from time import perf_counter, process_time

import numpy as np
import onnx
import psutil
from measuring import ONE_THREAD, PROPC, ROOT, measure, record

from propc.runtime.workers import Job, open_pool

sys.path.append(str(ROOT / "tests"))
from clusters import Cluster
from helpers import mlp, random_layers, run

FAMILY = """data points
input x[784]
output y[10]
property p for point in points { assume abs(x - point) <= 0.01 require y[0] < 1000 }"""


def commands(folder: Path, scratch: Path) -> dict[str, list[object]]:
    onnx.save(mlp(random_layers(0, [784, 128, 128, 10])), scratch / "model.onnx")
    np.save(scratch / "points.npy", np.random.default_rng(0).random((5000, 784), np.float32))
    (scratch / "family.prop").write_text(FAMILY)
    family = scratch / "family.prop", "--model", scratch / "model.onnx", "--data", f"points={scratch}/points.npy"
    onnx.save(mlp(random_layers(1, [4, 100, 100, 100, 1], 1.5)), scratch / "hard.onnx")
    hard = run(scratch / "hard.onnx", x=np.random.default_rng(0).uniform(-1.2, 1.2, (100_000, 4)).clip(-1, 1))
    limit = hard.max() + 0.02 * np.ptp(hard)
    (scratch / "hard.prop").write_text(f"input x[4] in [-1, 1]\noutput y\nproperty p {{ require y <= {limit} }}")
    return {
        "suite": ["suite", folder / "instances.csv", "-o", scratch / "results.csv"],
        "family": ["certify", *family],
        "subtrees": ["certify", scratch / "hard.prop", "--model", scratch / "hard.onnx"],
    }


def slowest(folder: Path, results: Path, scratch: Path) -> Path:
    """A list of the 20 slowest instances, three times over, on which the cost of a task weighs less."""
    rows = sorted(csv.reader(results.read_text().splitlines()[1:]), key=lambda row: float(row[3]))[-20:] * 3
    for name, last in (("instances", lambda row: 100), ("expected", lambda row: row[2])):
        with (scratch / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([folder / row[0], folder / row[1], last(row)] for row in rows)
    return scratch / "instances.csv"


def seconds(words: list[object], *options: object) -> float:
    done = measure(PROPC, *words, *options, env=os.environ | ONE_THREAD)
    assert not done.code, done
    if words[0] == "suite":
        rows, expected = (Path(path).read_text().splitlines() for path in (words[3], words[1].with_stem("expected")))
        assert sorted(row[:3] for row in csv.reader(rows[1:])) == sorted(csv.reader(expected))
    return done.seconds


def task_cost(name: str, cluster: Cluster | None) -> None:
    """Of a job that does nothing: its round trip, and the processor time of those who handle every job."""

    def clocks() -> np.ndarray:
        scheduler = sum(psutil.Process(cluster.scheduler.pid).cpu_times()[:2]) if cluster else 0
        return np.array([perf_counter(), process_time(), scheduler])

    with open_pool(1, cluster and cluster.address) as pool:
        for count, size in ((1, 0), (300, 0), (20, 10_000_000)):
            started = clocks()
            for _ in range(count):
                pool.submit(Job(partial(len, bytes(size))), bool)
                while pool.unfinished:
                    pool.collect(1)
            if count > 1:
                trip, own, scheduler = (clocks() - started) / count * 1e3
                print(f"{name}, {size / 1e6:.0f} MB: {trip:.2f} ms, propc {own:.2f} ms, scheduler {scheduler:.2f} ms")


def compare(name: str, jobs: dict[str, list[object]], option: str, one: object, two: object) -> None:
    for job, words in jobs.items():
        slow, quick = np.median([[seconds(words, option, value) for value in (one, two)] for _ in range(3)], axis=0)
        print(f"{job} on {name}: {slow:.1f} s, then {quick:.1f} s, {slow / quick:.2f} times", flush=True)
        if words[0] == "suite":
            record(f"{job} on {name}", slow / quick)


def main(folder: Path, scratch: Path) -> None:
    jobs = commands(folder, scratch)
    seconds(jobs["suite"], "--jobs", 2)  # Fills the caches.
    jobs["slow suite"] = ["suite", slowest(folder, results := scratch / "results.csv", scratch), "-o", results]
    compare("processes", jobs, "--jobs", 1, 2)
    task_cost("processes", None)
    (other := scratch / "other").mkdir()
    with closing(Cluster(scratch, workers=1)) as one, closing(Cluster(other, workers=2)) as two:
        one.wait_for_workers(), two.wait_for_workers()
        compare("Dask", jobs, "--cluster", one.address, two.address)
        task_cost("Dask", two)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(sys.argv[1]).resolve(), Path(directory))
