"""The IBP and CROWN certificates."""

import json
from decimal import Decimal
from fractions import Fraction

import numpy as np
import onnx
import pytest
from helpers import cli, exact, graph, mlp, random_layers, run
from hypothesis import given, settings
from hypothesis import strategies as st

from propc.runtime.leaves.graph import read_graph
from propc.runtime.leaves.intervals import Interval, interval_bounds
from propc.runtime.leaves.rounding import add_down, multiply_down, round_outward

SQUARE = "input x[2] in [-1, 1]\noutput y[1]\nproperty p { require y <= 9 }\n"
WEIGHTS = {"a": [[1.0, 1], [1, -1]], "b": [[1.0, 1]]}
DOUBLING = graph([("Gemm", "x a", "h", {"transB": 1}), ("Gemm", "h b", "y", {"transB": 1})], {"x": [1, 2]}, WEIGHTS)
# On the square, the hidden values lie in [-1, 3], [0, 2] and [-3, -1].
RELU = mlp([([[1, 1], [1, 0], [0, 1]], [1, 1, -2]), ([[1, -2, 1]], [0.5])])


def box(lo, hi):
    return {"lo": lo, "hi": hi}


def forms(lo_a, lo_c, hi_a=None, hi_c=None):
    return {"loA": lo_a, "loC": lo_c, "hiA": hi_a or lo_a, "hiC": hi_c or lo_c}


def crown(first=1, second=1, **extra):
    """RELU's certificate, worked out on paper for these lower slopes of its first two neurons."""
    lower = [[first, first], [second, 0], [0, 0]], [first, second, 0]
    return {
        "ctx": {"inputId": 0, "inputDim": 2},
        "ibp": [box([-1, -1], [1, 1]), box([-1, 0, -3], [3, 2, -1]), box([0, 0, 0], [3, 2, 0]), box([-3.5], [3.5])],
        "crown": [
            forms([[1, 0], [0, 1]], [0, 0]),
            forms([[1, 1], [1, 0], [0, 1]], [1, 1, -2]),
            forms(*lower, [[0.75, 0.75], [1, 0], [0, 0]], [1.5, 1, 0]),
            forms([[first - 2, first]], [first - 1.5], [[0.75 - 2 * second, 0.75]], [2 - 2 * second]),
        ],
        **extra,
    }


@pytest.fixture
def check(tmp_path):
    def on(kind, claim, model, *options, spec=SQUARE):
        paths = [tmp_path / name for name in ("claim.json", "m.onnx", "box.prop")]
        paths[0].write_text(claim if isinstance(claim, str) else json.dumps(claim))
        onnx.save(model, paths[1])
        paths[2].write_text(spec)
        return cli("leaves", "check", paths[0], "--kind", kind, "--model", paths[1], "--spec", paths[2], *options)

    return on


@pytest.mark.parametrize(("radius", "code"), [(4, 0), (5, 0), (2, 1)])
def test_widening_passes_and_shrinking_fails_even_if_true(check, radius, code):
    assert [run(DOUBLING, x=[x]).item() for x in [(1, 1), (1, -1), (-1, 1), (-1, -1)]] == [2, 2, -2, -2]
    output = box([-radius], [radius])
    result = check("ibp-output", {"result": output}, DOUBLING)
    assert result.exit_code == code
    assert f"[ibp-output] {['pass', 'rejected'][code]} (level: recomputed)" in result.stdout
    assert (
        check("ibp-node", {"ibp": [box([-1, -1], [1, 1]), box([-2, -2], [2, 2]), output]}, DOUBLING).exit_code == code
    )


def test_a_named_node_and_subdivision(check):
    for node in ("1", "h"):
        assert check("ibp-output", {"result": box([-2, -2], [2, 2])}, DOUBLING, "--node", node).exit_code == 0
    assert check("ibp-output", {"result": box([-2, -2], [2, 1.9])}, DOUBLING, "--node", "h").exit_code == 1
    assert "no node `3`" in check("ibp-output", {"result": {}}, DOUBLING, "--node", "3").stderr
    claim = {"result": box([-3], [3])}
    assert [check("ibp-output", claim, DOUBLING, "--splits", splits).exit_code for splits in range(4)] == [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("input_radius", "output_radius", "code", "message"),
    [
        (1, 4, 0, "pass"),
        (2, 8, 0, "pass"),
        (2, 4, 1, "[-4, 4] does not contain [-8.0, 8.0]"),
        (0.5, 2, 1, "input_box leaves out part of the spec's box"),
        (0.5, 4, 1, "input_box leaves out part of the spec's box"),
    ],
)
def test_the_claims_are_about_the_certificates_own_input_box(check, input_radius, output_radius, code, message):
    inputs = box([-input_radius] * 2, [input_radius] * 2) | {"id": 0, "dim": 2}
    output, wide = box([-output_radius], [output_radius]), box([-9, -9], [9, 9])
    for kind, claim in [("ibp-output", {"result": output}), ("ibp-node", {"ibp": [wide, wide, output]})]:
        result = check(kind, claim | {"input_box": inputs}, DOUBLING)
        assert result.exit_code == code and message in result.stdout
    assert check("crown-node", crown(input_box=inputs), RELU).exit_code == (0 if input_radius == 1 else 1)


def test_a_certificate_names_its_own_node(check):
    """The input lies in [-1, 1], and its absolute value in [0, 1]."""
    model, claim = graph([("Abs", "x", "y")], {"x": [1, 2]}), box([0, 0], [1, 1])
    assert [check("ibp-output", {"result": claim | {"node_id": k}}, model).exit_code for k in range(3)] == [1, 0, 2]
    assert check("ibp-output", {"result": claim, "node_id": 0}, model).exit_code == 1
    assert check("ibp-output", {"result": claim | {"node_id": 1}}, model, "--node", "y").exit_code == 0
    assert (
        "`--node` asks for node 1"
        in check("ibp-output", {"result": claim | {"node_id": 0}}, model, "--node", "y").stderr
    )


@pytest.mark.parametrize(
    ("kind", "claim", "message"),
    [
        ("ibp-output", {"result": box([-4], [4]) | {"dim": 2}}, "result.dim must be 1"),
        ("ibp-output", {"result": box([-4], [4]) | {"node_id": 3}, "node_id": 2}, "node_id must be 3"),
        ("ibp-output", {"result": box([-4], [4]) | {"node_id": "y"}}, "must be a natural number"),
        ("ibp-output", {"input_box": box([-1, -1], [1, 1]) | {"id": 1}}, "input_box.id must be 0"),
        ("ibp-output", {"input_box": box([-1], [1])}, "input_box.lo has length 1"),
        ("ibp-node", crown(ctx={"inputId": 1, "inputDim": 2}), "ctx.inputId must be 0"),
        ("ibp-node", crown(ibp=[box([-9, -9], [9, 9]) | {"node_id": 3}] * 4), "ibp[0].node_id must be 0"),
    ],
)
def test_a_certificate_about_something_else_is_malformed(check, kind, claim, message):
    result = check(kind, claim, RELU)
    assert result.exit_code == 2 and message in result.stderr


def test_a_pass_names_the_fields_that_it_did_not_check(check):
    assert 'Not checked: "crown", "result"' in check("ibp-node", crown(result=box([0], [0])), RELU).stdout


def test_the_spec_of_a_bound_certificate_needs_no_property(check):
    results = [
        check("ibp-output", {"result": box([-4], [4])}, DOUBLING, spec=f"input x[2] in [-1, {k}]") for k in (1, 2)
    ]
    assert [result.exit_code for result in results] == [0, 1]


def test_a_leaf_file_must_agree_with_itself_on_its_box(tmp_path):
    leaf = box([0], [1]) | {"lb": [1], "threshold": [0]}
    artifact = {"format": "abcrown_leaf_artifact_v0_1", "input_dim": 1, "root": box([0], [1]), "leaves": [leaf]}
    (path := tmp_path / "leaves.json").write_text(json.dumps(artifact | {"input_box": box([0], [2])}))
    assert "input_box disagrees with root" in cli("leaves", "check", path, "--coverage").stderr
    path.write_text(json.dumps({"input_dim": 2, "leaves": [leaf]}))
    assert "input_dim must be 1, not 2" in cli("leaves", "convert", path, "-o", tmp_path / "out.json").stderr


def test_claimed_boxes_are_not_fed_forward_and_null_is_refused(check):
    wide = {"ibp": [box([-9, -9], [9, 9]), box([-2, -2], [2, 2]), box([-4], [4])]}
    assert check("ibp-node", wide, DOUBLING).exit_code == 0
    result = check("ibp-node", {"ibp": [None, box([0, 0], [0, 0]), box([0], [0])]}, DOUBLING)
    assert result.exit_code == 1
    assert "node 0 (input) rejected: ibp[0] is null" in result.stdout
    assert (
        "[0, 0] does not contain [-4.0, 4.0] at coordinate 0\n[certificate] Checked 3 nodes: ok=0, bad=3"
        in result.stdout
    )


@pytest.mark.parametrize(("kind", "dtype"), [("ibp-output", np.float64), ("ibp-node", np.float32)])
def test_endpoints_are_rounded_outward_once(check, kind, dtype):
    inward = format(Decimal(float(np.nextafter(dtype(4), dtype(0)))), "f")
    claim = {"result": box([-4], ["END"]), "ibp": [box([-1, -1], [1, 1]), box([-2, -2], [2, 2]), box([-4], ["END"])]}
    codes = [check(kind, json.dumps(claim).replace('"END"', end), DOUBLING).exit_code for end in (inward, inward + "1")]
    assert codes == [1, 0]


def test_crown_replays_the_default_and_the_given_slopes(check):
    alpha = [None, None, [0.5, 0.25, 1], None]
    for kind in ("crown-node", "alpha-beta-crown-node"):
        assert f"[{kind}] pass (level: recomputed)" in check(kind, crown(), RELU).stdout
        assert check(kind, crown(0.5, 0.25, alpha=alpha), RELU).exit_code == 0
        assert (
            "node 2 (relu) rejected: loA[0][0] is 1.0, but the replay gives 0.5"
            in check(kind, crown(alpha=alpha), RELU).stdout
        )


def test_phases_must_follow_from_the_intervals(check):
    def with_phases(phases):
        claim = crown(0.5, 1, alpha=[None, None, [0.5, 0.25, 1], None], beta=[None, None, phases, None])
        return check("alpha-beta-crown-node", claim, RELU)

    assert with_phases([0, 1, -1]).exit_code == 0
    assert with_phases([0, 0, -1]).exit_code == 1
    for phases in ([1, 1, -1], [-1, 1, -1], [0, 1, 1]):
        assert "does not follow from" in with_phases(phases).stdout
    for phase in (2, True, 0.5):
        assert "beta[2][1] must be -1, 0 or 1" in with_phases([0, phase, 0]).stderr


def test_an_affine_bound_must_match_even_if_it_is_looser(check):
    for node, name, direction in [(0, "loC", -9), (2, "hiC", 9), (3, "loC", -9), (3, "hiA", 9)]:
        claim = crown()
        claim["crown"][node][name] = np.nextafter(np.float32(claim["crown"][node][name]), direction).tolist()
        assert "ok=3, bad=1" in check("crown-node", claim, RELU).stdout
    assert check("crown-node", crown(crown=[None] * 4), RELU).exit_code == 1
    assert check("crown-node", crown(ibp=[*crown()["ibp"][:3], box([0], [1])]), RELU).exit_code == 1


def test_the_replay_sums_in_order_in_binary32(check):
    """1 + 2^-24 + 2^-24 is 1 from the left, and 1 + 2^-23 from the right or in binary64."""
    tiny, wide = 2.0**-24, [box([-9] * size, [9] * size) for size in (2, 3, 1, 1, 1)]
    nodes = [("MatMul", "x a", "h"), ("MatMul", "h b", "s"), ("Sub", "s c", "y")]
    model = graph(nodes, {"x": [1, 2]}, {"a": [[1.0, 1, 1], [0, 0, 0]], "b": [[1], [tiny], [tiny]], "c": 0.0})
    end = 1 + 4 * tiny  # Each sum of the intervals rounds outward.
    steps = [forms([[1, 0], [0, 1]], [0, 0]), forms([[1, 0]] * 3, [0] * 3), forms([[1, 0]], [0]), forms([[0, 0]], [0])]
    assert (
        check("crown-node", crown(ibp=wide, crown=[*steps, forms([[0, 0]], [-end], None, [end])]), model).exit_code == 0
    )


@pytest.mark.parametrize(
    ("claim", "message"),
    [
        (crown(alpha=[None, None, [1.5, 0, 0], None]), "alpha[2][0] must lie in [0, 1]"),
        (crown(alpha=[None]), "alpha has length 1, not 4"),
        (crown(ibp=[]), "ibp has length 0, not 4"),
        (crown(ibp=[box([1, 1], [0, 0])] * 4), "reversed at coordinate 0"),
        (crown(ctx={"inputId": 1, "inputDim": 2}), "ctx.inputId must be 0"),
        (crown(ctx={"inputId": 0, "inputDim": 3}), "ctx.inputDim must be 2"),
        (crown(crown=[forms([[1], [0]], [0, 0])] * 4), "crown[0].loA[0] has length 1, not 2"),
        *(
            (json.dumps(crown()).replace("-3.5", x), "ibp[3].lo[0] is not finite")
            for x in ("NaN", "-1e999", "1e" + "9" * 30)
        ),
    ],
    ids=lambda value: "claim" if len(str(value)) > 60 else value,
)
def test_a_malformed_certificate_names_its_field(check, claim, message):
    result = check("crown-node", claim, RELU)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("nodes", "weights", "message"),
    [
        ([("Softmax", "x", "y")], {}, "the operator `Softmax` has no replay rule"),
        ([("Relu", "x", "y", {"domain": "custom"})], {}, "`custom.Relu`"),
        ([("Add", "x x", "y", {"broadcast": 1})], {}, "the attribute `broadcast`"),
        ([("Gemm", "x w", "y", {"alpha": 2.0})], {"w": np.eye(2)}, "alpha = beta = 1"),
        ([("MatMul", "w x", "y")], {"w": [[1.0]]}, "`x` must be a constant"),
        ([("MatMul", "x w", "y")], {"w": np.eye(3)}, "not a valid model"),
        ([("Relu", "later", "y")], {}, "not a valid model"),
        ([("Add", "x w", "y")], {"w": [np.nan]}, "finite"),
        ([("Add", "x w", "y")], {"w": [[1.0], [2.0]]}, "only a constant may be broadcast"),
        ([("Max", "x x x", "y")], {}, "two operands"),
        ([("Add", "x w", "y")], {"w": [0.1]}, "are not float32 numbers"),
        ([("Mul", "x w", "h"), ("Mul", "h w", "y")], {"w": [2.0**100]}, "node 4 (`y`) overflow float32"),
    ],
)
def test_a_model_without_a_replay_is_refused(check, nodes, weights, message):
    result = check("ibp-node", {"ibp": []}, graph(nodes, {"x": [1, 2]}, weights, dtype=np.float64))
    assert result.exit_code == 2
    assert message in result.stderr


def test_the_spec_must_give_one_bounded_box(check):
    claim = {"result": box([-4], [4])}
    two = SQUARE + "property q { assume x[0] >= 0\n require y <= 9 }\n"
    for spec, message in [
        (two, "more than one box"),
        (SQUARE.replace(" in [-1, 1]", ""), "unbounded"),
        (SQUARE.replace("x[2]", "x[3]"), "the spec has 3 inputs"),
        (SQUARE.replace("require", "assume x[0] + x[1] <= 0\n require"), "not a single box"),
    ]:
        assert message in check("ibp-output", claim, DOUBLING, spec=spec).stderr
    assert check("ibp-output", {"result": box([-2], [4])}, DOUBLING, "--property", "q", spec=two).exit_code == 0


def test_every_operator_is_numbered_and_encloses_onnx_runtime(tmp_path):
    steps = [
        ("Constant", "", "k", {"value": onnx.numpy_helper.from_array(np.float32([0.5, -2]))}),
        *[("Sub", "k x", "a"), ("Flatten", "a", "f"), ("MatMul", "f w", "m"), ("Add", "k m", "l"), ("Relu", "l", "r")],
        *[("MatMul", "r w", "n"), ("Add", "n k", "o"), ("Mul", "n o", "p"), ("Abs", "l", "q"), ("Max", "p q", "s")],
        *[("Min", "s l", "t"), ("Sigmoid", "t", "u"), ("Tanh", "t", "v"), ("Sin", "t", "si"), ("Cos", "t", "co")],
        *[("Unsqueeze", "s two", "s3"), ("Reshape", "t column", "t3"), ("Concat", "s3 t3", "c", {"axis": -1})],
        *[("Squeeze", "c zero", "d"), ("Identity", "d", "y")],
    ]
    weights = {"w": [[1.0, -2], [0.5, 3]], "two": [2], "zero": [0], "column": [1, 2, 1]}
    onnx.save(graph(steps, {"x": ["batch", 2]}, weights), path := tmp_path / "m.onnx")
    assert [line.split(", size")[0] for line in cli("leaves", "list", "--model", path).stdout.splitlines()][:9] == [
        *["0: input()", "1: const()", "2: sub(1, 0)", "3: flatten(2)", "4: linear(3)", "5: relu(4)"],
        *["6: matmul(5)", "7: const()", "8: add(6, 7)"],
    ]
    net, random = read_graph(path).in_format(np.float32), np.random.default_rng(0)
    boxes = [
        Interval(x - np.float32(r), x + np.float32(r)) for r in (0, 1) for x in random.normal(size=(3, 2)).astype("f")
    ]
    for number, node in enumerate(net.nodes):
        if node.kind not in ("input", "const"):
            model = graph(steps, {"x": ["batch", 2]}, weights, [node.name])
            for inputs in boxes:
                value = run(model, x=[random.uniform(*inputs)]).ravel()
                lo, hi = interval_bounds(net, inputs)[number]
                assert ((lo - 1e-4 <= value) & (value <= hi + 1e-4)).all(), node.name


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@settings(max_examples=200)
@given(data=st.data())
def test_directed_rounding_gives_the_nearest_float_below(dtype, data):
    floats = st.floats(width=np.finfo(dtype).bits, allow_nan=False, allow_infinity=False)
    a, b = (np.array([data.draw(floats | st.integers(-(2**60), 2**60).map(lambda n: n / 2**55))], dtype) for _ in "ab")
    (x,), (y,) = exact(a), exact(b)
    cases = [(add_down(a, b), x + y), (multiply_down(a, b), x * y)]
    lo, hi = round_outward([x / 3], [x / 3], dtype)
    for rounded, true in [*cases, (lo, x / 3), (-hi, -x / 3)]:
        assert rounded.dtype == dtype
        with np.errstate(over="ignore"):
            assert rounded.item() <= true < np.nextafter(rounded, dtype(np.inf)).item()


@settings(max_examples=15)
@given(seed=st.integers(0, 1000), dtype=st.sampled_from([np.float32, np.float64]))
def test_intervals_closely_enclose_the_exact_ones(tmp_path_factory, seed, dtype):
    layers = random_layers(seed, [3, 5, 4, 2])
    onnx.save(mlp(layers), path := tmp_path_factory.getbasetemp() / "random.onnx")
    lo, hi = np.array([Fraction(-1, 3)] * 3), np.array([Fraction(1, 10)] * 3)
    ours = interval_bounds(read_graph(path).in_format(dtype), Interval(*round_outward(lo, hi, dtype)))[-1]
    for k, (weight, bias) in enumerate(layers):
        lo, hi = (np.maximum(end, 0) if k else end for end in (lo, hi))
        centre, radius = exact(weight) @ (lo + hi) / 2 + exact(bias), abs(exact(weight)) @ (hi - lo) / 2
        lo, hi = centre - radius, centre + radius
    slack = np.concatenate([lo - exact(ours.lo), exact(ours.hi) - hi])
    assert 0 <= min(slack) <= max(slack) < 200 * float(np.finfo(dtype).eps)
