"""The IR, its complement and every back end agree with an independent evaluation, ties included."""

import itertools

import numpy as np
import onnx
import pytest
import torch
from helpers import exact, is_violated, meaning, run
from hypothesis import given
from hypothesis import strategies as st
from strategies import INPUTS, formulas, margin, points, prop_text, truth, vnnlib_text

import propc
from propc.compiler.feasibility import can_hold
from propc.compiler.matrices import matrix_margins
from propc.compiler.passes import Simplifier, simplify_spec
from propc.speclang.evaluation import holds, margins
from propc.speclang.formula import complement
from propc.speclang.spec_printer import format_spec

batches = st.lists(points, min_size=8, max_size=8)


@given(formulas(), batches)
def test_complement_is_exact(load, tree, batch):
    formula = load(prop_text(tree)).source.properties[0].variants[0].requirement
    opposite = complement(formula)
    for point in batch:
        x, y = point[:INPUTS], point[INPUTS:]
        assert holds(formula, x, y) == truth(tree, point) != holds(opposite, x, y)
        assert margins([formula, opposite], exact([x]), exact([y])).tolist() == [
            [margin(tree, point), -margin(tree, point)]
        ]


@given(formulas(max_leaves=16), batches)
def test_matrices_torch_and_onnx_give_the_margin(load, tmp_path, tree, batch):
    spec = load(prop_text(tree))
    spec.save(tmp_path / "spec.onnx")
    spec.save(tmp_path / "spec.npz")
    x, y = np.split(np.array(batch, float), [INPUTS], axis=1)
    results = [
        run(tmp_path / "spec.onnx", x=x, y=y),
        matrix_margins(np.load(tmp_path / "spec.npz"), x, y, None),
        spec.head()(torch.tensor(y), torch.tensor(x)).numpy(),
        spec.head(relu=True)(torch.tensor(y), torch.tensor(x)).numpy(),
    ]
    for result in results:
        assert np.array_equal(result, results[0])
        assert result.min(axis=1).tolist() == [margin(tree, point) for point in batch]
    assert meaning(propc.load(tmp_path / "spec.onnx")) == meaning(spec) == meaning(propc.load(tmp_path / "spec.npz"))


@given(formulas(), formulas(range(INPUTS)), batches, st.sampled_from([1, 2]))
def test_regions_and_vnnlib_exports_keep_the_meaning(load, tmp_path, requirement, assumption, batch, version):
    spec = load(prop_text(requirement, assumption))
    spec.save(tmp_path / "out.vnnlib", vnnlib_version=version)
    for point in batch:
        expected = truth(assumption, point) and not truth(requirement, point)
        for candidate in (spec, propc.load(tmp_path / "out.vnnlib")):
            assert is_violated(candidate, point[:INPUTS], point[INPUTS:]) == expected


@given(st.lists(formulas(max_leaves=6), min_size=1, max_size=3), batches)
def test_a_query_and_its_translation_are_violated_where_it_is_satisfied(load, trees, batch):
    query = load(vnnlib_text(*trees))
    translation = load(format_spec(simplify_spec(query.source)))
    for point in batch:
        for candidate in (query, translation):
            assert is_violated(candidate, point[:INPUTS], point[INPUTS:]) == all(truth(t, point) for t in trees)


@given(st.lists(formulas(range(INPUTS), max_leaves=4), min_size=2, max_size=4))
def test_feasibility_agrees_with_every_vertex_edge_and_cell(load, trees):
    """Each face of an arrangement of lines holds a vertex, the middle of two, or the centre of three."""
    tree = ("and", trees)
    spec = load(prop_text(tree))
    formula = Simplifier()(spec.source.properties[0].variants[0].requirement)

    def leaves(node):
        return [leaf for term in node[1] for leaf in leaves(term)] if isinstance(node[1], list) else [node]

    lines = {(terms.get(0, 0), terms.get(1, 0), limit) for _, terms, limit in leaves(tree)}
    lines |= {(1, 0, exact(2).item()), (1, 0, exact(-2).item()), (0, 1, exact(2).item()), (0, 1, exact(-2).item())}
    crossings = (
        ((c * e - b * f) / (a * e - b * d), (a * f - c * d) / (a * e - b * d))
        for (a, b, c), (d, e, f) in itertools.combinations(lines, 2)
        if a * e != b * d
    )
    vertices = {point for point in crossings if max(map(abs, point)) <= 2}
    samples = (
        [sum(axis) / 3 for axis in zip(*three, strict=True)]
        for three in itertools.combinations_with_replacement(vertices, 3)
    )
    boxes = spec.compiled.properties[0].cases[0].region.boxes
    assert can_hold(formula, boxes) == any(truth(tree, sample) for sample in samples)


def relu_depth(model):
    depth = {}
    for node in model.graph.node:
        depth[node.output[0]] = max(depth.get(name, 0) for name in node.input) + (node.op_type == "Relu")
    return depth["margin"]


@pytest.mark.parametrize(("count", "depth"), [(2, 1), (5, 3), (64, 6), (1000, 10)])
def test_depth_is_logarithmic(load, tmp_path, count, depth):
    spec = load(f"input x\noutput y[{count}]\nproperty p {{ require max(y) > 0 }}")
    model = onnx.load(spec.save(tmp_path / "spec.onnx")[0])
    onnx.checker.check_model(model, full_check=True)
    assert relu_depth(model) == depth
    assert {node.op_type for node in model.graph.node} <= {"Gemm", "MatMul", "Gather", "Concat", "Mul", "Add", "Relu"}
    y = np.random.default_rng(0).normal(size=(5, count))
    np.testing.assert_allclose(run(model, y=y)[:, 0], y.max(axis=1), atol=1e-5)


def test_a_conjunction_needs_no_relu_and_shares_equal_rows(load, tmp_path):
    spec = load("input x\noutput y[2]\nproperty p { require y <= 1 and 1 >= y[0] }\nproperty q { require y[1] <= 1 }")
    assert spec.requirements() == [("p", "y[0] <= 1"), ("p", "y[1] <= 1"), ("q", "y[1] <= 1")]
    assert spec.matrices()["C_y"].tolist() == [[-1, 0], [0, -1]]
    model = onnx.load(spec.save(tmp_path / "spec.onnx")[0])
    assert relu_depth(model) == 0
    assert [value.name for value in model.graph.input] == ["y"]


def test_many_ors_give_a_graph_of_linear_size(load, tmp_path):
    sizes = []
    for count in (100, 1000):
        body = f"forall i in range({count}): y[2 * i] > 0 or y[2 * i + 1] > 0"
        load(f"input x\noutput y[{2 * count}]\nproperty p {{ require {body} }}").save(tmp_path / "spec.onnx")
        sizes.append(onnx.load(tmp_path / "spec.onnx").graph.ByteSize())
    assert sizes[1] < 11 * sizes[0] < 200_000


def test_shared_subformulas_do_not_blow_up(load, tmp_path):
    lets = "".join(f"let f{k + 1} = (f{k} or y[0] > {k}) and (f{k} or y[1] > {k})\n" for k in range(60))
    spec = load(f"input x\noutput y[2]\nlet f0 = y[0] > y[1]\n{lets}property p {{ require f60 }}")
    spec.save(tmp_path / "spec.onnx")
    assert run(tmp_path / "spec.onnx", y=[[3, 1]]).min() == 2
    with pytest.raises(propc.PropcError, match="limit"):
        spec.save(tmp_path / "spec.vnnlib")


def test_a_condition_exports_as_its_failure_or_the_requirement(load, tmp_path):
    spec = load("input x[2] in [0, 1]\noutput y\nproperty p { assume x[0] <= x[1] require y < 0.25 }")
    spec.save(tmp_path / "spec.onnx")
    assert run(tmp_path / "spec.onnx", x=[[1, 0], [0, 1], [0, 1]], y=[[9], [0], [0.5]]).tolist() == [
        [1],
        [0.25],
        [-0.25],
    ]


def test_margins_are_in_declared_units_and_boxes_in_the_models(load):
    spec = load("input x in [10, 30] normalized(20, 5)\noutput y normalized(100, 8)\nproperty p { require y <= 110 }")
    arrays = spec.matrices()
    assert (arrays["lower"].item(), arrays["upper"].item()) == (-2, 2)
    assert spec.head()(torch.tensor([[1.0]])).item() == 2


def test_the_torch_head_passes_gradients_and_has_no_parameters(load):
    head = load("input x\noutput y[3]\nproperty p { require argmax(y) != 0 }").head()
    y = torch.tensor([[1.0, 5.0, 2.0]], requires_grad=True)
    head(y).sum().backward()
    assert y.grad.tolist() == [[-1, 1, 0]]
    assert not list(head.parameters())
