"""Models, oracles and paths that several test files use."""

from fractions import Fraction
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from click.testing import CliRunner
from onnx import helper, numpy_helper
from scipy.optimize import linprog

from propc.cli import commands
from propc.compiler.circuit import Circuit
from propc.compiler.model import Model
from propc.runtime.bounds.backward import Graph
from propc.runtime.bounds.intervals import Interval
from propc.runtime.bounds.propagation import Walk
from propc.speclang.evaluation import holds

ROOT = Path(__file__).resolve().parents[1]
EXAMPLES, DATA = ROOT / "examples", ROOT / "tests" / "data"
CORPUS = ROOT.parent / "shared" / "corpus"
ACASXU = CORPUS / "instances" / "acasxu"
needs_corpus = pytest.mark.skipif(not CORPUS.exists(), reason="the public benchmark corpus is not in ../shared")


def acasxu(net):
    return ACASXU / "onnx" / f"ACASXU_run2a_{net}_batch_2000.onnx"


def cli(*words):
    return CliRunner().invoke(commands, list(map(str, words)), catch_exceptions=False)


def graph(nodes, inputs, weights=(), outputs=("y",), opset=17, dtype=np.float32):
    """`nodes` are `(operator, inputs, outputs, attributes)`, with names in one string each."""
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    arrays = {name: np.asarray(value) for name, value in dict(weights).items()}
    body = helper.make_graph(
        [helper.make_node(op, ins.split(), outs.split(), **dict(*rest)) for op, ins, outs, *rest in nodes],
        "test",
        [helper.make_tensor_value_info(name, kind, shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info(name, kind, None) for name in outputs],
        [numpy_helper.from_array(a.astype(dtype) if a.dtype.kind == "f" else a, name) for name, a in arrays.items()],
    )
    return helper.make_model(body, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def mlp(layers, dtype=np.float32):
    """From `(weight, bias)` pairs, each weight outputs by inputs. The hidden tensors are h0, h1, ..."""
    nodes, weights, source = [], {}, "x"
    for k, (weight, bias) in enumerate(layers):
        weights |= {f"w{k}": np.array(weight, float), f"b{k}": np.array(bias, float)}
        nodes.append(("Gemm", f"{source} w{k} b{k}", "y" if k == len(layers) - 1 else f"z{k}", {"transB": 1}))
        if k < len(layers) - 1:
            nodes.append(("Relu", f"z{k}", source := f"h{k}"))
    model = graph(nodes, {"x": ["batch", weights["w0"].shape[1]]}, weights, dtype=dtype)
    model.graph.output[0].CopyFrom(
        helper.make_tensor_value_info("y", model.graph.input[0].type.tensor_type.elem_type, ["batch", len(bias)])
    )
    return model


def identity(size):
    return mlp([(np.eye(size), np.zeros(size))])


def random_layers(seed, sizes, scale=1.0):
    random = np.random.default_rng(seed)
    return [
        ((random.normal(size=(b, a)) * scale / a**0.5).astype(np.float32), random.normal(size=b).astype(np.float32) / 2)
        for a, b in pairwise(sizes)
    ]


def run(model, **feeds):
    """The first output, from an ONNX Runtime session of our own."""
    source = str(model) if isinstance(model, Path) else model.SerializeToString()
    session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    types = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(int64)": np.int64}
    return session.run(None, {i.name: np.asarray(feeds[i.name], types[i.type]) for i in session.get_inputs()})[0]


def torch_bounds(model, lower, upper, rows, method):
    """Boxes by rows, from the torch walk over an ONNX model."""
    net = Model(model, "m").net
    weights = {name: torch.tensor(weight) for name, weight in net.weights.items()}
    walk = Walk(Graph(net.nodes), weights, Interval(torch.tensor(lower), torch.tensor(upper)), method)
    rows = {len(net.nodes) - 1: torch.tensor(rows)[None]}
    return (walk.interval_bound(rows) if method == "IBP" else walk.concrete(*walk.linear_bound(rows))).numpy()


def exact(values):
    return np.vectorize(Fraction, otypes=[object])(np.asarray(values).astype(object))


def exact_forward(layers, point):
    values = exact(point)
    for k, (weight, bias) in enumerate(layers):
        values = exact(weight) @ (np.maximum(values, 0) if k else values) + exact(bias)
    return values


def is_violated(spec, x, y):
    """Whether `x` lies in some property's region and `y` breaks one of its requirements there."""
    x, y = list(exact(x)), list(exact(y))
    return any(
        any(case.region.contains(x, box) for box in range(len(case.region.boxes)))
        and not all(holds(requirement.formula, x, y) for requirement in case.requirements)
        for prop in spec.compiled.members()
        for case in prop.cases
    )


def meaning(spec):
    """The regions and the requirements of each property, whatever the order of terms."""

    def canonical(prop):
        (case,), circuit = prop.cases, Circuit.of(type(spec.compiled)((prop,), None, ()))
        entries = zip(circuit.entry_rows, circuit.entry_columns, circuit.entries.fractions(), strict=True)
        values = [[offset, strict] for offset, strict in zip(circuit.offsets.fractions(), circuit.strict, strict=True)]
        for row, column, entry in entries:
            values[row].append((column, entry))
        values = list(map(tuple, values))
        for is_or, children in zip(circuit.gates.is_or, circuit.gates.children, strict=True):
            values.append((is_or, frozenset(values[child] for child in children)))
        boxes = frozenset(
            (
                *((end.nearest + 0.0).tobytes() for end in (b.lower, b.upper)),
                b.lower_open.tobytes(),
                b.upper_open.tobytes(),
            )
            for b in case.region.boxes
        )
        shared = None if case.region.shared is None else tuple(case.region.shared)
        return boxes, shared, frozenset(values[root] for root in circuit.gates.roots) if boxes else None

    return list(map(canonical, spec.compiled.members()))


def true_minimum(layers):
    """On [-1, 1], by one linear program for each pattern of active neurons."""
    lowest, inputs = np.inf, layers[0][0].shape[1]
    for pattern in product([0, 1], repeat=sum(len(bias) for _, bias in layers[:-1])):
        form, limits, start = np.eye(inputs, inputs + 1), [], 0
        for weight, bias in layers:
            form = weight.astype(float) @ form + np.outer(bias, np.eye(inputs + 1)[-1])
            if active := pattern[start : (start := start + len(bias))]:
                limits.append(form * (1 - 2 * np.array(active))[:, None])
                form = form * np.array(active)[:, None]
        limits = np.concatenate(limits)
        result = linprog(form[0, :-1], limits[:, :-1], -limits[:, -1], bounds=(-1, 1))
        lowest = min(lowest, result.fun + form[0, -1]) if result.status == 0 else lowest
    return float(lowest)
