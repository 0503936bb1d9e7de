"""Reading, examining and writing specs, and importing a network.

The standard's C++ parser (PyPI `vnnlib`) reads only 2.0, so it gets the same query in that version. It only parses,
where propc goes on to matrices.
"""

import csv
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import torch
import vnnlib
from click.testing import CliRunner
from onnx import helper, numpy_helper
from reading import to_version_2

import propc
from jobs import Job
from propc.cli.specs import vnnlib2prop
from propc.compiler.model import Model
from propc.compiler.onnx_io import Session
from propc.speclang.files import read_source
from propc.speclang.prop_syntax import parse_tree

CLASSES = 10
FAMILY = f"""
data images, labels
input  x[196] in [0, 1]
output y[{CLASSES}]
property robust for i in range(len(images)) {{
    assume abs(x - images[i]) <= 0.03
    require argmax(y) == labels[i]
}}
"""


def written(path: Path, text: str) -> Path:
    path.write_text(text)
    return path


def query(inputs: int, outputs: int, assertions: list[str]) -> str:
    names = [*(f"X_{i}" for i in range(inputs)), *(f"Y_{j}" for j in range(outputs))]
    return "\n".join([*(f"(declare-const {name} Real)" for name in names), *(f"(assert {a})" for a in assertions)])


def image_box(inputs: int, random: np.random.Generator) -> str:
    pixels = enumerate(random.random(inputs).tolist())
    bounds = [f"({sign}= X_{i} {v + step!r})" for i, v in pixels for sign, step in (("<", 0.01), (">", -0.01))]
    return query(inputs, CLASSES, [*bounds, f"(or {' '.join(f'(and (>= Y_{j} Y_0))' for j in range(1, CLASSES))})"])


def small_disjuncts(count: int, random: np.random.Generator) -> str:
    disjuncts = [
        f"(and (>= X_0 {a:.12f}) (<= X_0 {a + 0.01:.12f}) (>= X_1 {b:.12f}) (<= X_1 {b + 0.01:.12f})"
        f" ({random.choice(['<', '>'])}= Y_{random.integers(2)} {c:.12f}))"
        for a, b, c in random.random((count, 3)).tolist()
    ]
    return query(2, 2, ["(or\n" + "\n".join(disjuncts) + ")"])


def two_way_ors(count: int, inputs: int, outputs: int, random: np.random.Generator) -> str:
    """No two comparisons are alike."""
    lines = [
        f"    require {a:.4f} * y[{i}] - y[{j}] <= {b:.4f} or y[{k}] > {c:.4f}"
        for (i, j, k), (a, b, c) in zip(
            random.integers(outputs, size=(count, 3)), random.random((count, 3)), strict=True
        )
    ]
    return "\n".join([f"input x[{inputs}] in [0, 1]", f"output y[{outputs}]", "property p {", *lines, "}"])


def network(inputs: int, outputs: int, blocks: int, random: np.random.Generator) -> onnx.ModelProto:
    """Residual blocks between two dense layers."""
    nodes, weights, width = [], [], 128

    def add(operator: str, *operands: str | tuple[int, ...]) -> str:
        names = [operand if isinstance(operand, str) else weight(operand) for operand in operands]
        nodes.append(helper.make_node(operator, names, [f"t{len(nodes)}"]))
        return nodes[-1].output[0]

    def weight(shape: tuple[int, ...]) -> str:
        weights.append(numpy_helper.from_array(random.normal(0, 0.02, shape).astype(np.float32), f"w{len(weights)}"))
        return weights[-1].name

    value = add("Gemm", "x", (inputs, width), (width,))
    for _ in range(blocks):
        value = add("Add", value, add("Relu", add("Gemm", value, (width, width), (width,))))
    ends = [("x", inputs), (add("Gemm", value, (width, outputs), (outputs,)), outputs)]
    source, result = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, size]) for name, size in ends)
    graph = helper.make_graph(nodes, "network", [source], [result], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)


def jobs(scratch: Path, scale: int, random: np.random.Generator) -> Iterator[Job]:
    yield from queries(scratch, scale, random)
    yield from formulas(scratch, scale, random)
    yield from data(scratch, scale, random)
    model = network(100, CLASSES, 20 * scale, random)
    size, imported = f"{len(model.graph.node):,} nodes", lambda: Model(model, "network").net
    yield Job("import ONNX", size, imported, "an ONNX Runtime session", lambda: Session(model, "network"))


def queries(scratch: Path, scale: int, random: np.random.Generator) -> Iterator[Job]:
    """Each command compiles its file."""
    inputs, count, to_npz = 3072 * scale, 3000 * scale, ("-o", scratch / "out.npz")
    box, many = scratch / "box.vnnlib", scratch / "many.vnnlib"

    def peer(path: Path):
        translated = str(written(path.with_suffix(".v2.vnnlib"), to_version_2(path.read_text())))
        return "the standard's parser", lambda: vnnlib.parse_query_file(translated)

    def read(name: str, size: str, path: Path) -> Job:
        return Job(name, size, lambda: propc.load(path).matrices(), *peer(path), ("compile", path, *to_npz))

    yield read("read a VNN-LIB box", f"{inputs:,} inputs", written(box, image_box(inputs, random)))
    yield read("read VNN-LIB disjuncts", f"{count:,} disjuncts", written(many, small_disjuncts(count, random)))
    words = [str(box), "-o", str(scratch / "box.prop")]
    translate = lambda: CliRunner().invoke(vnnlib2prop, words, catch_exceptions=False)  # noqa: E731
    yield Job("vnnlib2prop", f"{inputs:,} inputs", translate, *peer(box), ["vnnlib2prop", *words])
    few, out = written(scratch / "few.vnnlib", small_disjuncts(count // 10, random)), scratch / "out.vnnlib"
    spec, size, words = propc.load(few), f"a family of {count // 10:,}", ["compile", few, "-o", out]
    yield Job("write VNN-LIB", size, lambda: spec.save(out), *peer(few), words)


def formulas(scratch: Path, scale: int, random: np.random.Generator) -> Iterator[Job]:
    """The back ends start from a compiled spec, and their commands from its text."""
    count, inputs, outputs = 100 * scale, 100, 100
    path = written(scratch / "ors.prop", two_way_ors(count, inputs, outputs, random))
    size, loaded = f"{count:,} two-way ors", propc.load(path)
    head, fused, model = (scratch / f"{name}.onnx" for name in ("head", "fused", "model"))
    onnx.save(network(inputs, outputs, 4, random), model)

    def spec() -> propc.Specification:
        return propc.Specification(loaded.compiled, path, loaded.source)  # With nothing cached.

    def session(graph: Path):
        return "an ONNX Runtime session on it", lambda: Session(onnx.load(graph), "the graph")

    parsing = "Lark alone", lambda: parse_tree(read_source(path))
    yield Job("read .prop", size, lambda: propc.load(path), *parsing, ("compile", path, "-o", scratch / "ors.npz"))
    yield Job("lint", size, loaded.lint, *parsing, ("lint", path))
    loaded.save(head, check_torch=False)
    words = "compile", path, "-o", head
    yield Job("write an ONNX head", size, lambda: spec().save(head, check_torch=False), *session(head), words)
    words = "compile", head, "-o", scratch / "again.npz"
    yield Job("reopen an ONNX head", size, lambda: propc.load(head), *session(head), words)
    words = "compile", path, "--model", model, "-o", fused
    yield Job("fuse", size, lambda: spec().save(fused, model, check_torch=False), *session(fused), words)
    module, batch = loaded.head(), torch.zeros(256, outputs, dtype=torch.float64)
    yield Job("make a torch head", size, lambda: spec().head(), "one call on 256 points", lambda: module(batch))


def data(scratch: Path, scale: int, random: np.random.Generator) -> Iterator[Job]:
    count, path, out = 300 * scale, written(scratch / "family.prop", FAMILY), scratch / "family.npz"
    files = {name: scratch / f"{name}.csv" for name in ("images", "labels")}
    np.savetxt(files["images"], random.random((count, 196)), "%.6f", ",")
    np.savetxt(files["labels"], random.integers(CLASSES, size=count), "%d")
    size, bound = f"{count:,} images", [word for name in files for word in ("--data", f"{name}={files[name]}")]

    def cells() -> object:
        with files["images"].open() as file:
            return list(csv.reader(file))

    words = "lint", path, *bound
    yield Job("read CSV data", size, lambda: propc.load(path, data=files), "csv.reader", cells, words)
    spec = propc.load(path, data=files)
    arrays, words = spec.matrices(), ("compile", path, *bound, "-o", out)
    saving = "numpy.savez", lambda: np.savez(scratch / "plain.npz", **arrays)
    yield Job("write .npz", size, lambda: propc.Specification(spec.compiled, path, None).save(out), *saving, words)
