"""Repairs the ACAS Xu networks that break property 2, 7 or 8, and instances from five other families.

    python benchmarks/repair.py CORPUS FOLDER [VIBECHECK]

CORPUS holds VNN-COMP's families, each with `expected.csv`. Each repair is a new process, timed whole, with the default
settings. ACAS Xu networks go two at a time, each on one core, and must also keep every property that they met.
Agreement is that of the advisory, in ONNX Runtime, on 100,000 uniform points of the full input range.
`propc.check` then redoes each proof, and VIBECHECK looks for a counterexample in a sample of the files.
Everything is written to FOLDER.
"""

import csv
import gzip
import os
import statistics
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from measuring import PROPC, measure, record

import propc

LOWER, UPPER = [-0.328422877, -0.5, -0.5, -0.5, -0.5], [0.679857769, 0.5, 0.5, 0.5, 0.5]
REPAIRED = ("prop_2.vnnlib", "prop_7.vnnlib", "prop_8.vnnlib")
OTHERS = ("rl_benchmarks", "safenlp", "mnist_fc", "sri_resnet_a", "collins_rul_cnn")


def verdicts(family: Path) -> list[list[str]]:
    return list(csv.reader((family / "expected.csv").read_text().splitlines()))


def advisories(path: Path, points: np.ndarray) -> np.ndarray:
    model = onnx.load(path)
    model.graph.input[-1].type.tensor_type.shape.dim[0].dim_param = "batch"
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {"input": points.reshape(-1, 1, 1, 5)})[0].argmin(axis=1)


def repaired(model: Path, specs: list[Path], output: Path, *options: object) -> float | None:
    certificate = output.with_suffix(".cert")
    run = measure(PROPC, "repair", *specs, "--model", model, "-o", output, "--certificate", certificate, *options)
    if "\nrepaired: " not in run.stdout:
        print(output.stem, "failed:", (run.stdout or run.stderr).strip(), flush=True)
        return None
    assert all(propc.check(certificate, spec, output) for spec in specs)
    return run.seconds


def challenge(peer: str, output: Path, spec: Path) -> None:
    if spec.suffix == ".gz":
        (plain := output.with_suffix(".vnnlib")).write_bytes(gzip.decompress(spec.read_bytes()))
        spec = plain
    run = measure(peer, "verify", spec, "--network", f"N={output}", "--timeout", 10, "--device", "cpu", limit=30)
    print(f"vibecheck on {output.stem}: {run.stdout.partition(chr(10))[0] or 'no answer'}", flush=True)


def main(corpus: Path, folder: Path, peer: str | None) -> None:
    family, specs, broken = corpus / "acasxu", defaultdict(list), {}
    for model, spec, verdict in verdicts(family):
        if verdict == "unsat" or spec.endswith(REPAIRED):
            specs[model].append(family / spec)
        if verdict == "sat" and spec.endswith(REPAIRED):
            broken[model] = family / spec
    points = np.random.default_rng(2027).uniform(LOWER, UPPER, (100_000, 5)).astype(np.float32)
    times, agreements, files, waiting = [], [], [], iter(broken.items())

    def lane(core: int) -> None:
        os.sched_setaffinity(0, {core})  # For this thread, and so for the processes that it starts.
        for model, spec in waiting:
            output = folder / f"{'_'.join(Path(model).name.split('_')[2:4])}.onnx"
            options = "--decision", "argmin", "--domain", family / "vnnlib" / "prop_7.vnnlib"
            if seconds := repaired(family / model, specs[model], output, *options):
                agreement = 100 * (advisories(family / model, points) == advisories(output, points)).mean()
                times.append(seconds), agreements.append(agreement), files.append((output, spec))
                print(f"{output.stem}: {len(specs[model])} properties, {seconds:.1f} s, {agreement:.3f}%", flush=True)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lane, sorted(os.sched_getaffinity(0))[:2]))
    print(
        f"{len(times)} of {len(broken)} repaired. Median {statistics.median(times):.1f} s, slowest {max(times):.1f} s."
    )
    print(f"Agreement: mean {statistics.mean(agreements):.3f}%, least {min(agreements):.3f}%.", flush=True)
    record("repaired", len(times)), record("repair seconds", statistics.median(times))
    record("agreement mean", statistics.mean(agreements)), record("agreement least", min(agreements))
    files = files[:: len(files) // 4]
    for name in OTHERS:
        model, spec = next((corpus / name / m, corpus / name / s) for m, s, v in verdicts(corpus / name) if v == "sat")
        if seconds := repaired(model, [spec], folder / f"{name}.onnx"):
            files.append((folder / f"{name}.onnx", spec))
            print(f"{name}: {seconds:.1f} s", flush=True)
    for output, spec in files if peer else ():
        challenge(peer, output, spec)


if __name__ == "__main__":
    Path(sys.argv[2]).mkdir(exist_ok=True)
    main(Path(sys.argv[1]), Path(sys.argv[2]), next(iter(sys.argv[3:]), None))
