"""The checker's forward forms and its unwritten convolutions, against ONNX Runtime."""

import numpy as np
from helpers import graph, random_layers, run
from hypothesis import given
from hypothesis import strategies as st

from propc.compiler.model import Model
from propc.runtime.checker import network
from propc.runtime.checker.convolution import Convolution
from propc.runtime.checker.lines import LOWER, UPPER
from propc.runtime.checker.walk import Effort, Walk
from propc.speclang.affine import FIRST_OUTPUT, Affine

seeds = st.integers(0, 10**6)


@given(seeds, st.tuples(*[st.integers(1, 2)] * 4), st.integers(0, 2))
def test_any_part_of_a_convolution_is_that_part_of_its_matrix(monkeypatch, seed, steps, pad):
    random, attributes = np.random.default_rng(seed), {"strides": steps[:2], "dilations": steps[2:], "pads": [pad] * 4}
    model = graph(
        [("Conv", "x w", "y", attributes)], {"x": ["batch", 2, 6, 7]}, {"w": random.normal(size=(3, 2, 2, 3))}
    )
    whole = run(model, x=np.eye(84).reshape(84, 2, 6, 7)).reshape(84, -1).T
    monkeypatch.setattr(network, "_LARGEST_SPARSE", 0)
    matrices = (m for step in network.lowered(Model(model, "m").net).steps for m in getattr(step, "matrices", ()))
    (matrix,) = (own for own in matrices if isinstance(own, Convolution))
    rows, columns = (np.unique(random.integers(size, size=9)) for size in whole.shape)
    assert (matrix[rows].columns_read() >= whole[rows].any(axis=0)).all()
    part, expected = matrix[rows][:, columns], whole[rows][:, columns]
    np.testing.assert_allclose(part @ np.eye(len(columns)), expected, atol=1e-6)
    np.testing.assert_allclose(abs(part).T @ np.eye(len(rows)), np.abs(expected).T, atol=1e-6)


@given(seeds, st.sampled_from(["Relu", "Sigmoid", "Tanh", "Sin", "Mul", "Floor"]), st.sampled_from([0, 1e-6, 0.01, 1]))
def test_forward_forms_enclose_float32_runs(seed, operator, radius):
    random, (first, second, last) = np.random.default_rng(seed), random_layers(seed, [3, 9, 9, 2], 2)
    nodes = [("Gemm", "x a b", "z", {"transB": 1}), ("Relu", "z", "h"), ("Gemm", "h c d", "u", {"transB": 1})]
    nodes += [(operator, "u z" if operator == "Mul" else "u", "v"), ("Gemm", "v e f", "y", {"transB": 1})]
    model = graph(nodes, {"x": ["batch", 3]}, dict(zip("abcdef", (*first, *second, *last), strict=True)))
    rows = [Affine.variable(FIRST_OUTPUT + output) for output in range(2)]
    walk = Walk(network.lowered(Model(model, "m").net).with_rows(rows), "float32")
    centres, radii = random.normal(size=(3, 4)), radius * (random.random((3, 4)) > 0.3)
    ends = np.zeros((3, walk.network.variables, 4))
    ends[LOWER], ends[UPPER] = -np.inf, np.inf
    ends[LOWER, :3], ends[UPPER, :3] = centres - radii, centres + radii
    with np.errstate(all="ignore"):
        lower, upper = walk.tightened(ends, Effort(0))[: UPPER + 1, -2:].transpose(0, 2, 1)
    points = centres.T + radii.T * np.clip(random.uniform(-2, 2, (200, 4, 3)), -1, 1)
    outputs = run(model, x=points.reshape(-1, 3)).reshape(200, 4, 2)
    assert np.isfinite([lower, upper]).all() and (lower <= outputs).all() and (outputs <= upper).all()
