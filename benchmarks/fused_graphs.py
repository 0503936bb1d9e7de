"""Whether other verifiers read propc's fused graphs and queries, and agree with it.

    python benchmarks/fused_graphs.py ACASXU_FOLDER 'NAME=COMMAND {model} {query} {result}' ...

A command prints its answer or writes it to {result}. A `sat` counts only if its witness, run through the
original models, breaks the source formula.
"""

import re
import shlex
import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import ROOT, measure

import propc
from propc.compiler.system import Models

sys.path.append(str(ROOT / "tests"))
from helpers import EXAMPLES, is_violated, mlp, random_layers

HEAD = "input x[3] in [-1, 1]\noutput y[3]\n"


def cases(folder: Path, scratch: Path):
    yield "controller", propc.load(EXAMPLES / "controller.prop"), EXAMPLES / "controller.onnx"
    for net, number in [("2_1", 2), ("2_4", 3), ("1_7", 3), ("3_3", 4), ("1_1", 1), ("2_9", 8)]:
        model = folder / "onnx" / f"ACASXU_run2a_{net}_batch_2000.onnx"
        yield f"ACAS Xu {net}, {number}", propc.load(folder / "vnnlib" / f"prop_{number}.vnnlib"), model
    bodies = {
        "nested": "require (y[0] < {0} and y[1] < {0}) or (y[2] > 9 and y[0] > y[1])",
        "coupled": "assume x[0] <= x[1] require y[0] + x[2] < {0}",
        "union": "assume abs(x[0]) >= 0.5 require min(y) < {0} - 1",
        "two runs": "runs a, b assume a.x[1:] == b.x[1:] require abs(a.y[0] - b.y[0]) < {0} + 0.1",
    }
    for name, body in bodies.items():
        for limit in (3, 0):
            (scratch / "case.prop").write_text(f"{HEAD}property p {{ {body.format(limit)} }}")
            yield f"{name} {limit}", propc.load(scratch / "case.prop"), mlp(random_layers(1, [3, 12, 12, 3]))


def breaks_source(spec, model, output: str) -> bool:
    values = [float(value) for value in re.findall(r"\(X_\d+\s+([^\s)]+)\)", output)]
    prop = spec.compiled.properties[0]
    region = prop.cases[0].region
    system = Models(spec.compiled, model).system(prop.signature, region.shared)
    x = np.float32(values)[np.unique(system.shared, return_inverse=True)[1]]
    # A witness on a face may have been rounded off the box.
    ends = [(b.lower.round(np.float32, up=True), b.upper.round(np.float32, up=False)) for b in region.boxes]
    return any(is_violated(spec, point, system.run(point)) for point in (np.clip(x, *box) for box in ends))


def main(folder: Path, peers: dict[str, str], scratch: Path) -> None:
    print(f"{'case':18} {'propc':10}", *(f"{name:22}" for name in peers))
    for name, spec, model in cases(folder, scratch):
        graph, query = spec.save(scratch / "fused.onnx", model)
        answers, result = [], scratch / "result.txt"
        for command in peers.values():
            result.write_text("")
            run = measure(
                *(word.format(model=graph, query=query, result=result) for word in shlex.split(command)), limit=60
            )
            output = result.read_text() or run.stdout
            answer = re.match(r"unsat|sat|unknown|timeout|", output)[0] or "no answer"
            answers.append(
                "sat, not replayed" if answer == "sat" and not breaks_source(spec, model, output) else answer
            )
        print(f"{name:18} {propc.certify(spec, model).outcome:10}", *(f"{answer:22}" for answer in answers), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(sys.argv[1]), dict(word.split("=", 1) for word in sys.argv[2:]), Path(directory))
