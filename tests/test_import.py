import gzip

import numpy as np
import onnx
import pytest
import torch
from helpers import graph, mlp, random_layers, torch_bounds

import propc
from propc.compiler.layers import fold_layers
from propc.compiler.model import Model
from propc.compiler.onnx_import.walk import RULES
from propc.compiler.system import Models

RANDOM = np.random.default_rng(0)
W = {name: RANDOM.normal(size=shape) for name, shape in {"m33": (3, 3), "m34": (3, 4), "m42": (4, 2), "v3": 3}.items()}
W |= {"positive": np.abs(W["v3"]) + 0.5, "column": RANDOM.normal(size=(2, 1)), "zero": [0], "one": [1], "three": [3]}
ROW, GRID = {"x": ["batch", 3]}, {"x": [2, 3]}

GRAPHS = {
    "gemm": ([("Gemm", "x m34", "h"), ("Relu", "h", "r"), ("Gemm", "r m34 v3", "y", {"transB": 1})], ROW),
    "gemm factors": ([("Gemm", "x m33 v3", "y", {"alpha": -0.3, "beta": 2.5})], GRID),
    "gemm transposed input": ([("Gemm", "x column", "y", {"transA": 1})], GRID),
    "gemm weight first": ([("Gemm", "m34 x", "y", {"transA": 1, "transB": 1})], GRID),
    "gemm computed bias": ([("Relu", "x", "r"), ("Gemm", "x m33 r", "y", {"beta": -1.0})], ROW),
    "matmul weight first": ([("MatMul", "m42 x", "h"), ("Relu", "h", "y")], GRID),
    "matmul vectors": ([("MatMul", "m33 x", "h"), ("Relu", "h", "r"), ("MatMul", "r v3", "y")], {"x": [3]}),
    "matmul batched": ([("MatMul", "v3 x", "h"), ("MatMul", "h m33", "y")], {"x": [2, 3, 3]}),
    "normalisation": ([("Sub", "x v3", "a"), ("Div", "a positive", "b"), ("Sub", "column b", "y")], ROW),
    "broadcast": ([("Mul", "column x", "a"), ("Neg", "a", "b"), ("Sum", "b x v3", "y")], ROW),
    "residual": ([("MatMul", "x m33", "h"), ("Relu", "h", "r"), ("Add", "r x", "s"), ("Relu", "s", "y")], ROW),
    "branches": (
        [("Slice", "x one three one", "a"), ("Relu", "a", "r"), ("Concat", "r x column r", "y", {"axis": 1})],
        GRID,
    ),
    "split and transpose": (
        [("Split", "x", "a b", {"axis": 0}), ("Transpose", "b", "t"), ("Relu", "t", "r"), ("Add", "a r", "y")],
        GRID,
    ),
    "shape arithmetic": (
        [
            ("Shape", "x", "s"),
            ("Gather", "s zero", "n"),
            ("Constant", "", "rest", {"value_ints": [-1]}),
            ("Concat", "rest n", "to", {"axis": 0}),
            ("Reshape", "x to", "r"),
            ("MatMul", "r column", "y"),
        ],
        GRID,
    ),
    "batch norm": ([("BatchNormalization", "x v3 positive v3 positive", "h"), ("Dropout", "h", "y")], {"x": [2, 3, 2]}),
    "two inputs": ([("Relu", "b", "r"), ("Sub", "r a", "y")], {"a": [1, 3], "b": [2, 1]}),
    "nothing": ([("Identity", "x", "y")], ROW),
}


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_folded_layers_and_the_torch_walk_match_onnx_runtime(name, dtype):
    model = Model(graph(*GRAPHS[name], W, dtype=dtype), name)
    points = np.random.default_rng(1).normal(size=(6, sum(model.input_sizes)))
    expected = np.array([model.run(point) for point in points])
    np.testing.assert_allclose(fold_layers(model.net).forward(points.T)[0].T, expected, atol=1e-5)
    for method in ("IBP", "CROWN-IBP", "CROWN"):
        found = torch_bounds(model.proto, points, points, np.eye(expected.shape[1]), method)
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_import_and_gradient_match_onnx2torch():
    from onnx2torch import convert

    proto = mlp(random_layers(0, [3, 8, 8, 2]))
    x = torch.randn(5, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)
    y = convert(proto)(x)
    y[:, 1].sum().backward()
    layers = fold_layers(Model(proto, "m").net)
    outputs, values = layers.forward(x.detach().numpy().T)
    np.testing.assert_allclose(outputs.T, y.detach(), atol=1e-5)
    np.testing.assert_allclose(layers.gradient(values, np.tile([[0.0], [1.0]], 5)).T, x.grad, atol=1e-5)


SPEC = "input x[3] in [0, 1]\noutput y[3]\nproperty p { require y <= 100 }"


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([("Erf", "x", "y", {"name": "gate"})], "no bound rule for the Erf node `gate`"),
        ([("Pow", "v3 x", "y")], "exponent depends on the input"),
        ([("Cast", "x", "h", {"to": 10}), ("Cast", "h", "y", {"to": 1})], "`to` is float16"),
        ([("RandomNormal", "", "noise", {"shape": [3]}), ("Add", "x noise", "y")], "may not be constant"),
        ([("Add", "x broken", "y")], "`broken` is not finite"),
        ([("Add", "x missing", "y")], "ONNX Runtime cannot load"),
    ],
)
def test_what_cannot_be_bounded_is_named(nodes, message):
    with pytest.raises(propc.PropcError, match=message):
        _ = Model(graph(nodes, ROW, W | {"broken": [np.nan]}), "m").net


def test_a_wrong_import_is_caught_by_onnx_runtime(load, monkeypatch):
    monkeypatch.setitem(RULES, "Div", RULES["Mul"])
    with pytest.raises(propc.PropcError, match="differs from the original"):
        propc.certify(load(SPEC), graph([("Div", "x positive", "y")], ROW, W))


@pytest.mark.parametrize("last", ["Relu", "Sign", "Floor", "Softmax"])
def test_rounding_in_a_deep_net_raises_no_alarm(load, last):
    nodes = [node for k in range(40) for node in [("MatMul", f"h{k} w", f"z{k}"), ("Tanh", f"z{k}", f"h{k + 1}")]]
    nodes += [("Mul", "h40 large", "wide"), ("Add", "wide tenth", "more"), ("Sub", "more wide", "d")]
    # `rest` is nothing but rounding error.
    nodes += [("Sub", "d tenth", "rest"), (last, "rest", "y")]
    model = graph(nodes, {"h0": [1, 3]}, {"w": W["m33"], "large": 1000.0, "tenth": 0.1})
    spec = load(SPEC).compiled_for(model)
    system = Models(spec, model).system(spec.properties[0].signature)
    system.check_import(np.random.default_rng(0).normal(size=(50, 3)))
    assert system.net.dtype is np.float32


def test_a_system_keeps_what_is_inexact(load):
    model = graph([("Cos", "v3", "c"), ("Div", "x positive", "h"), ("Add", "h c", "y")], ROW, W)
    spec = load(SPEC).compiled_for(model)
    signature = spec.properties[0].signature
    lowered = Models(spec, model).system(signature, np.array([0, 0, 2])).net
    assert len(lowered.inexact) == 2
    assert lowered.inexact.keys() <= lowered.weights.keys()


def test_gzipped_models_and_external_weights_load(load, tmp_path):
    proto = mlp(random_layers(0, [3, 8, 3]))
    (tmp_path / "m.onnx.gz").write_bytes(gzip.compress(proto.SerializeToString()))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    assert propc.certify(load(SPEC), tmp_path / "m.onnx.gz").certified
    assert propc.certify(load(SPEC), tmp_path / "m.onnx").certified
    (tmp_path / "m.data").unlink()
    with pytest.raises(propc.PropcError, match="keeps in another file"):
        propc.certify(load(SPEC), tmp_path / "m.onnx")
