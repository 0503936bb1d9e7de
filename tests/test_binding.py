"""Which of a model's tensors each declaration stands for."""

from contextlib import nullcontext
from itertools import permutations

import numpy as np
import onnx
import pytest
from helpers import DATA, cli, graph, run

import propc

BINDING, TYPES = DATA / "cases" / "binding", DATA / "cases" / "output-type"
DIFFERENCE = graph([("Sub", "speed limit", "y")], {"speed": [1, 1], "limit": [1, 1]})


def identity(shape):
    return graph([("Identity", "x", "y")], {"x": shape})


def summed(shape):
    return graph([("ReduceSum", "x", "y", {"keepdims": 0})], {"x": shape})


def test_inputs_bind_by_the_models_own_names():
    report = propc.certify(BINDING / "names.prop", BINDING / "names.onnx")
    found = report.counterexample
    assert report.outcome == "violated"
    assert found.outputs["excess"] == pytest.approx(found.inputs["speed"] - found.inputs["limit"])


@pytest.mark.parametrize(
    ("declarations", "speed", "limit"),
    [
        ("input limit input speed", "speed", "limit"),
        ("input Limit input Speed", "Speed", "Limit"),
        ("input limit input v", "v", "limit"),
        ("input x[limit, speed]", "x[speed]", "x[limit]"),
        ("input a input b", "a", "b"),
        ("input x[2]", "x[0]", "x[1]"),
        ("input SPEED[limit, speed]", "SPEED[speed]", "SPEED[limit]"),
    ],
)
def test_each_way_to_name_an_input(load, declarations, speed, limit):
    region = f"assume 2 <= {speed} <= 3 and 0 <= {limit} <= 1"
    spec = load(f"{declarations} output y property p {{ {region} require y >= 0.9 }}")
    assert propc.certify(spec, DIFFERENCE, attack=False).certified


@pytest.mark.parametrize("order", list(permutations("abc")))
def test_inputs_and_outputs_of_several_sizes_in_any_order(load, tmp_path, order):
    sizes, ranges = {"a": 1, "b": 2, "c": 2}, {"a": [0, 1], "b": [2, 3], "c": [4, 5]}
    nodes = [("Neg", name, f"minus_{name}") for name in "abc"]
    model = graph(nodes, {name: [1, size] for name, size in sizes.items()}, outputs=[f"minus_{n}" for n in "abc"])
    lines = [f"input {name}[{sizes[name]}] in {ranges[name]}" for name in order]
    lines += [f"output minus_{name}[{sizes[name]}]" for name in reversed(order)]
    claims = [f"require abs(minus_{name} + {ranges[name][0] + 0.5}) <= 0.6" for name in order]
    spec = load("\n".join([*lines, "property p {", *claims, "}"]))
    assert propc.certify(spec, model, attack=False).certified
    assert all((bounds > 0).all() for bounds in spec.bounds(model).values())
    spec.save(tmp_path / "fused.onnx", model)
    point = [ranges[name][0] for name in order for _ in range(sizes[name])]
    assert (run(tmp_path / "fused.onnx", **{"propc/input": [point]}) > 0).all()


def test_two_runs_bound_by_name_are_proved_by_their_slope(load):
    text = "input limit in [0, 1] input speed in [0, 1] output y property p { runs a, b"
    assumed = "assume a.speed <= b.speed and a.limit == b.limit"
    assert propc.certify(load(f"{text} {assumed} require a.y <= b.y + 1e-4 }}"), DIFFERENCE, attack=False).certified
    assert propc.certify(load(f"{text} {assumed} require a.y >= b.y - 1e-4 }}"), DIFFERENCE).outcome == "violated"


def test_an_export_by_position_is_refused_if_the_orders_differ(tmp_path):
    result = cli("compile", BINDING / "names.prop", "--model", BINDING / "names.onnx", "-o", tmp_path / "q.vnnlib")
    assert (result.exit_code, "model's order" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("declarations", "message"),
    [
        ("input c input p input q[2]", "ambiguous"),
        ("input b input p input q input r", "another place"),
        ("input p[2] input q[2]", r"declares 2 \+ 2 input"),
    ],
)
def test_declarations_that_fit_in_no_one_way_are_refused(load, declarations, message):
    model = graph([("Concat", "a b c", "y", {"axis": 0})], {"a": [1], "b": [2], "c": [1]})
    (finding,) = (f for f in load(f"{declarations} output y[4] property p0 {{ require y > 0 }}").lint(model)[-1:])
    with pytest.raises(propc.PropcError, match=message):
        raise finding.diagnostic


def test_another_layout_is_refused():
    with pytest.raises(propc.PropcError, match=r"\[2, 2, 3\], but .* \[1, 3, 2, 2\]"):
        propc.certify(BINDING / "layout.prop", BINDING / "layout.onnx")
    assert cli("lint", BINDING / "layout.prop", "--model", BINDING / "layout.onnx").exit_code == 2


@pytest.mark.parametrize("side", ["input", "output"])
@pytest.mark.parametrize(
    ("declared", "own", "fits"),
    [
        ([12], [1, 3, 2, 2], True),
        ([3, 4], [1, 3, 2, 2], True),
        ([6, 1, 2], [1, 3, 2, 2], True),
        ([2, 2, 3], [1, 12], True),
        ([2, 2, 3], [1, 3, 2, 2], False),
        ([4, 3], [1, 3, 2, 2], False),
        ([3, 4], [4, 3], False),
    ],
)
def test_a_shape_may_differ_only_by_flattening(load, side, declared, own, fits):
    shapes = {"input": [12], "output": [12]} | {side: declared}
    spec = load(f"input x{shapes['input']} in [0, 1] output y{shapes['output']} property p {{ require y < 2 }}")
    assert (spec.lint(identity(own)) == []) == fits


def test_parts_of_a_tensor_are_held_to_its_layout(load):
    def findings(shape):
        return load(f"input a{shape} in [0, 1] input b{shape} in [0, 1] output y property p {{ require y < a + b }}")

    assert findings([3, 2, 2]).lint(summed([2, 3, 2, 2])) == []
    assert "[2, 2, 3]" in str(findings([2, 2, 3]).lint(summed([2, 3, 2, 2]))[0])


@pytest.mark.parametrize(
    ("own", "declared", "sizes"),
    [
        ([1, "seq", 1], "", "seq = 1"),
        ([1, "seq", 1], "[5]", "seq = 5"),
        (["batch", "seq", 2], "[3, 2]", "batch = 1, seq = 3"),
        (["batch", "seq", 2], "[6]", "batch = 1, seq = 3"),
        (["batch", 2, "h", "w"], "[2, 3, 4]", "batch = 1, h = 3, w = 4"),
        ([None, 2], "[3, 2]", "axis 0 of x = 3"),
        (None, "[3, 2]", "axis 0 of x = 3, axis 1 of x = 2"),
    ],
)
def test_a_symbolic_axis_takes_its_size_from_the_spec(load, tmp_path, own, declared, sizes):
    spec = load(f"input x{declared} in [0, 1] output y property p {{ require abs(y - sum([x])) < 0.01 }}")
    report = propc.certify(spec, summed(own))
    report.save_certificate(tmp_path / "p.cert")
    assert f"taken as {sizes}, and no other size" in str(report)
    assert sizes in report.to_dict()["scope"][0]
    assert sizes in str(propc.check(tmp_path / "p.cert", spec, summed(own)))


def test_symbolic_axes_that_the_spec_leaves_open(load):
    spec, model = load("input x[12] in [0, 1] output y property p { require y < 13 }"), summed(["n", "h", "w"])
    with pytest.raises(propc.PropcError, match="does not settle the symbolic axes"):
        propc.certify(spec, model)
    assert "n = 1, h = 3, w = 4" in str(propc.certify(spec, model, input_shape=(3, 4)))
    pair = graph([("Add", "a b", "y")], {"a": ["n"], "b": ["n"]})
    with pytest.raises(propc.PropcError, match="the sizes 1 and 2"):
        propc.certify(load("input a in [0, 1] input b[2] in [0, 1] output y[2] property p { require y < 3 }"), pair)


@pytest.mark.parametrize(
    ("query", "model", "answer"),
    [
        ("dynamic_dim", "dyn", "sat"),
        ("overridable_input", "init", "sat"),
        ("initialized", "init", "unsat"),
        ("tight_minus", "relu", "sat"),
    ],
)
def test_queries_follow_the_standard(query, model, answer):
    result = cli("verify", TYPES / f"{query}.vnnlib", "--network", TYPES / f"{model}.onnx")
    assert result.stdout.split()[0] == answer


def test_a_query_must_have_the_type_of_each_output():
    result = cli("verify", TYPES / "wrong_output_type.vnnlib", "--network", TYPES / "out64.onnx")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "float64" in result.stderr


def query(inputs, assertions):
    return f"(vnnlib-version <2.0>) (declare-network f {inputs} (declare-output Y real [1])) {assertions}"


def test_an_initialized_input_has_the_models_value(load):
    model = onnx.load(TYPES / "init.onnx")
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32([0.25]), "b"))
    inputs = "(declare-input X real [1]) (declare-input B real [1] initialized)"
    box = "(assert (>= X[0] 0.0)) (assert (<= X[0] 1.0))"
    assert propc.certify(load(query(inputs, f"{box} (assert (> B[0] 0.3))")), model).certified
    assert propc.certify(load(query(inputs, f"{box} (assert (> Y[0] 1.2))")), model).counterexample.outputs["B"] == 0.25
    inputs = "(declare-input B real [1] initialized) (declare-input X real [1])"
    with pytest.raises(propc.PropcError, match="no initializer"):
        propc.certify(load(query(inputs, f"{box} (assert (> Y[0] 1.2))")), model)


def test_a_spec_may_declare_an_input_that_has_an_initializer(load):
    def outcome(declarations):
        return propc.certify(
            load(f"{declarations} output y property p {{ require y < 1.5 }}"), TYPES / "init.onnx"
        ).outcome

    assert outcome("input x in [0, 1]") == "certified"
    assert outcome("input b in [0, 1] input x in [0, 1]") == "violated"


def test_a_query_whose_names_contradict_their_positions_is_refused(load):
    inputs = "(declare-input limit real [1]) (declare-input speed real [1])"
    with pytest.raises(propc.PropcError, match="by position"):
        propc.certify(load(query(inputs, "(assert (> Y[0] 0.0))")), DIFFERENCE)


def test_repair_takes_a_symbolic_size_from_the_spec_and_refuses_another_order(load, tmp_path):
    model = graph([("MatMul", "x w", "y")], {"x": [1, "seq", 2]}, {"w": [[1.0], [0.5]]})
    spec = load("input x[3, 2] in [0, 1] output y[3] property p { require y <= 1.4 }")
    assert propc.repair(spec, model, tmp_path / "fixed.onnx", timeout=120).repaired
    assert run(tmp_path / "fixed.onnx", x=np.ones((1, 3, 2))).max() <= 1.4
    with pytest.raises(propc.PropcError, match="model's order"):
        propc.repair(BINDING / "names.prop", BINDING / "names.onnx", tmp_path / "other.onnx")


def test_the_name_of_an_initialised_input_never_stands_for_another(load):
    model = graph([("Sub", "a b", "s"), ("Mul", "s gain", "y")], {"a": [1], "b": [1], "gain": [1]}, {"gain": [1.0]})
    spec = load("input a in [2, 3] input gain in [-1, 1] output y property p { require y >= 0.5 }")
    with pytest.raises(propc.PropcError, match=r"declares 1 \+ 1 input value\(s\), but the model has 1 \+ 1 \+ 1"):
        propc.certify(spec, model)


def test_labels_bind_even_if_their_vector_has_an_outputs_name(load):
    model = graph([("Identity", "s", "y"), ("Neg", "s", "x")], {"s": [1]}, outputs=["x", "y"])
    spec = load("input s in [1, 2] output Y[y, x] property p { require Y[x] >= 0.5 }")
    assert propc.certify(spec, model).outcome == "violated"


def test_a_vector_may_span_batched_inputs_of_which_one_has_its_name(load):
    model = graph([("Sub", "x h", "y")], {"x": ["N", 2], "h": ["N", 2]})
    spec = load("input x[4] in [[2, 2, 0, 0], [3, 3, 1, 1]] output y[2] property p { require y >= 0.9 }")
    assert propc.certify(spec, model, attack=False).certified


@pytest.mark.parametrize("suffix", [".npz", ".onnx"])
def test_a_compiled_query_keeps_the_standards_rules(tmp_path, suffix):
    query = propc.load(TYPES / "wrong_output_type.vnnlib")
    query.save(tmp_path / f"query{suffix}")
    with pytest.raises(propc.PropcError, match="returns float64"):
        propc.certify(tmp_path / f"query{suffix}", TYPES / "out64.onnx")


@pytest.mark.parametrize(("input_shape", "fits"), [((3, 2, 2), True), ((12,), True), ((2, 2, 3), False), ((5,), False)])
def test_input_shape_must_fit_a_model_of_fixed_shape(load, input_shape, fits):
    spec = load("input x[12] in [0, 1] output y property p { require y <= 13 }")
    with nullcontext() if fits else pytest.raises(propc.PropcError, match="`input_shape` is"):
        assert propc.certify(spec, summed([1, 3, 2, 2]), input_shape=input_shape).certified
