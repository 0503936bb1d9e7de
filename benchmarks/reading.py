"""Text to matrices, in process, beside the VNN-LIB standard's C++ parser (PyPI `vnnlib`).

    python benchmarks/reading.py CORPUS

It takes every spec under CORPUS that unpacks to more than 100 KB. The peer reads only 2.0, so it gets a
translation, made beforehand. Its time is for parsing alone, without its own step to matrices.
"""

import gc
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from decimal import Decimal
from pathlib import Path
from time import perf_counter

import vnnlib
from measuring import record

import propc
from propc.speclang.files import read_source

SMALLEST_BYTES = 100_000
PEAK_MEMORY = """
import sys, propc
propc.load(sys.argv[1]).matrices()
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def to_version_2(text: str) -> str:
    if "vnnlib-version" in text:
        return text
    inputs, outputs = (len(re.findall(rf"declare-\w+ {letter}_", text)) for letter in "XY")
    text = re.sub(r"\(declare-.*", "", text)
    text = re.sub(r"([XY])_(\d+)", r"\1[\2]", text)
    text = re.sub(r"-?[\d.]+e[-+]?\d+", lambda number: format(Decimal(number[0]), "f"), text)
    text = re.sub(r"(?<= )(-?\d+)(?=\))", r"\1.0", text)
    network = f"(declare-network f (declare-input X Real [{inputs}]) (declare-output Y Real [{outputs}]))"
    return f"(vnnlib-version <2.0>)\n{network}\n{text}"


def seconds(job, path: Path) -> float:
    gc.collect()
    started = perf_counter()
    result = job(str(path))
    elapsed = perf_counter() - started
    del result
    return elapsed


def to_matrices(path: str) -> object:
    spec = propc.load(path)
    return spec, spec.matrices()


def peak_bytes(path: Path) -> int:
    return 1024 * int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, path]))


def robustness(inputs: int) -> str:
    lines = [f"(declare-const X_{i} Real)" for i in range(inputs)] + [f"(declare-const Y_{j} Real)" for j in range(10)]
    for i in range(inputs):
        lines += [f"(assert (>= X_{i} {i / inputs / 3!r}))", f"(assert (<= X_{i} {i / inputs / 3 + 0.01!r}))"]
    return "\n".join([*lines, f"(assert (or {' '.join(f'(and (>= Y_{j} Y_0))' for j in range(1, 10))}))"])


def main(folder: Path, scratch: Path) -> None:
    ours, theirs = scratch / "ours.vnnlib", scratch / "theirs.vnnlib"
    ours.write_text(robustness(2))
    theirs.write_text(to_version_2(robustness(2)))
    to_matrices(str(ours)), vnnlib.parse_query_file(str(theirs))
    start_up = peak_bytes(ours)
    totals, largest = defaultdict(lambda: [0, 0.0, 0.0, 0.0]), {}
    for path in sorted(folder.rglob("*.vnnlib*")):
        if len(text := read_source(path).text) > SMALLEST_BYTES:
            ours.write_text(text)
            theirs.write_text(to_version_2(text))
            family = path.relative_to(folder).parts[1]
            row = 1, len(text) / 1e6, seconds(to_matrices, ours), seconds(vnnlib.parse_query_file, theirs)
            for key in (family, "~total"):
                totals[key] = [total + value for total, value in zip(totals[key], row, strict=True)]
            largest[family] = max(largest.get(family, (0, path)), (len(text), path))
    print(f"{'family':18} files      MB   propc s   peer s   ratio   memory / size")
    memory = {family: (peak_bytes(path) - start_up) / size for family, (size, path) in largest.items()}
    for family, (files, size, own, peer) in sorted(totals.items()):
        share = memory.get(family, max(memory.values()))
        print(f"{family.lstrip('~'):18} {files:5} {size:7.1f} {own:9.3f} {peer:8.3f} {peer / own:7.2f} {share:15.1f}")
    record("reading", peer / own), record("reading memory", share)
    times = []
    for inputs in (5_000, 50_000, 500_000):
        ours.write_text(robustness(inputs))
        times.append(seconds(to_matrices, ours))
        print(f"{inputs:7} inputs, {ours.stat().st_size / 1e6:5.1f} MB: {times[-1]:.3f} s")
    record("reading growth", (times[2] / times[0]) ** 0.5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(sys.argv[1]), Path(directory))
