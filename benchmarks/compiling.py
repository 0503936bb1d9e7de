"""Whole-process times of `propc compile`: start-up, a large family, and a formula with a huge DNF.

python benchmarks/compiling.py QUERY.vnnlib
"""

import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import EXAMPLES, PROPC, measure, record


def seconds(*command: object) -> float:
    run = measure(*command)
    if run.stderr:
        raise SystemExit(run.stderr)
    return run.seconds


def start_up(query: Path, scratch: Path) -> None:
    commands = {"import onnx, onnxruntime, lark": [sys.executable, "-c", "import onnx, onnxruntime, lark"]}
    for spec in (query, EXAMPLES / "acasxu.prop"):
        commands[f"compile {spec.name}"] = [PROPC, "compile", spec, "-o", scratch / "spec.onnx"]
    rounds = [[seconds(*command) for command in commands.values()] for _ in range(15)]
    medians = list(map(statistics.median, zip(*rounds, strict=True)))
    for name, median in zip(commands, medians, strict=True):
        print(f"{name:34} {median:.3f} s  {median / medians[0]:.2f} times")
    record("compile over import", max(medians[1:]) / medians[0])


def family(scratch: Path) -> None:
    random = np.random.default_rng(0)
    for count in (1_000, 10_000):
        np.save(scratch / "images.npy", random.random((count, 1, 28, 28), np.float32))
        np.save(scratch / "labels.npy", random.integers(10, size=count))
        data = [word for name in ("images", "labels") for word in ("--data", f"{name}={scratch / name}.npy")]
        for output in (scratch / "robust.onnx", scratch / "robust.npz"):
            elapsed = seconds(PROPC, "compile", EXAMPLES / "robustness.prop", *data, "-o", output)
            print(f"{count:6} images to {output.suffix:5} {elapsed:6.2f} s {output.stat().st_size / 1e6:7.1f} MB")
    record("compile family", elapsed)


def conjunction(scratch: Path) -> None:
    for count in (100, 1_000, 10_000):
        body = f"require forall i in range({count}): y[2 * i] > 0 or y[2 * i + 1] > 0"
        (scratch / "ors.prop").write_text(f"input x\noutput y[{2 * count}]\nproperty p {{ {body} }}")
        elapsed = seconds(PROPC, "compile", scratch / "ors.prop", "-o", scratch / "ors.onnx")
        print(f"{count:6} two-way ors {elapsed:6.2f} s {(scratch / 'ors.onnx').stat().st_size / 1e3:8.1f} KB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        start_up(Path(sys.argv[1]), Path(directory))
        family(Path(directory))
        conjunction(Path(directory))
