import gzip
from fractions import Fraction

import numpy as np
import pytest
from helpers import cli, identity, is_violated, meaning, mlp

import propc

HEAD = "(declare-const X_0 Real)(declare-const X_1 Real)\n" + "".join(f"(declare-fun Y_{j} () Real)" for j in range(3))
BOX = "(assert (>= X_0 -0.50))(assert (<= X_0 1e-1))\n(assert (<= (* -1.0 X_1) 0.5))(assert (>= 0.1 X_1))\n"


def network(name="f", sort="real", extra="", inputs="[1,2]", outputs="[2]"):
    declared = f"(declare-input X_{name} {sort} {inputs}) (declare-output Y_{name} {sort} {outputs})"
    return f"(declare-network {name} {extra} {declared})\n"


def version_2(*parts):
    return "(vnnlib-version <2.0>)\n" + "".join(parts)


def test_output_assertions_are_the_unsafe_set_unless_told_otherwise(load):
    text = HEAD + BOX + "(assert (<= Y_0 Y_1))"
    assert load(text).requirements()[0][1] == "y[0] > y[1]"
    assert load(text, output_semantics="safe").requirements()[0][1] == "y[1] >= y[0]"


@pytest.mark.parametrize(
    ("assertions", "expected"),
    [
        ("(assert (<= Y_1 Y_0))(assert (<= Y_2 Y_0))", "argmax(y) != 0"),
        ("(assert (or (<= Y_0 Y_2) (<= Y_1 Y_2)))", "argmin(y) == 2"),
        ("(assert (or (>= Y_0 Y_1) (> Y_2 Y_1)))", "argmax(y) == 1"),
        # Ties fall the other way here, so these are not `argmax`.
        ("(assert (or (<= Y_1 Y_0) (<= Y_2 Y_0)))", "y[0] < y[1:3]"),
        ("(assert (<= Y_0 Y_2))(assert (<= Y_1 Y_2))", "y[2] < max(y[0:2])"),
        ("(assert (or (< Y_0 -1.50) (> Y_0 2)))", "y[0] in [-1.50, 2]"),
        ("(assert (>= (- Y_0 (* 2 Y_1) 1) X_0))", "x[0] + 2 * y[1] > y[0] - 1"),
        ("", "false"),
    ],
)
def test_translation_reads_well(tmp_path, assertions, expected):
    (tmp_path / "q.vnnlib").write_text(HEAD + BOX + assertions)
    lines = cli("vnnlib2prop", tmp_path / "q.vnnlib").stdout.splitlines()
    assert lines[-2] == f"    require {expected}"
    assert "    assume x[0] in [-0.50, 1e-1]" in lines
    assert lines[:4] == ["arithmetic real", "", "input  x[2]", "output y[3]"]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace("(", " ( ").replace(")", " ; é\n)"),
        lambda text: text.replace("0.25", "+.25").replace(" 0.5", " 5.E-1"),
        lambda text: text.replace("0.25", "25e-2") + "(check-sat)",
    ],
)
@pytest.mark.parametrize("count", [3, 20])
def test_bulk_tokens_and_the_general_grammar_agree(tmp_path, load, change, count):
    boxes = (f"(and (>= X_0 {k}) (<= X_0 {k}.5) ({'<>'[k % 2]}= Y_{k % 3} {k}.125))" for k in range(count))
    text = HEAD + "(assert (>= X_1 0.25))\n(assert (<= X_1 0.5))\n" + f"(assert (or {' '.join(boxes)}))"
    (tmp_path / "b.vnnlib.gz").write_bytes(gzip.compress(change(text).encode()))
    spec = load(text)
    assert meaning(propc.load(tmp_path / "b.vnnlib.gz")) == meaning(spec)
    assert [is_violated(spec, [x, 0.25], [1, 1, 1]) for x in (0, 1, 2, 2.75)] == [False, False, True, False]
    assert len(spec.properties) == (1 if count > 16 else count)
    cli("vnnlib2prop", tmp_path / "b.vnnlib.gz", "-o", tmp_path / "b.prop")
    assert meaning(propc.load(tmp_path / "b.prop")) == meaning(spec)


def test_the_tightest_of_bounds_that_share_a_float_counts(load):
    bounds = "(assert (<= X_0 0.10000000000000000001))(assert (<= X_0 0.1))(assert (<= X_0 0.10000000000000000002))"
    spec = load(HEAD + bounds)
    assert is_violated(spec, [Fraction(1, 10), 0], [0] * 3)
    assert not is_violated(spec, [Fraction("0.10000000000000000001"), 0], [0] * 3)


def test_version_2_means_the_same_as_version_1(load):
    body = "(assert (<= X_f[0,1] 1))(assert (>= X_f[0, 0] 0.0))(assert (or (and (<= Y_f[1] Y_f[0])) (<= Y_f[2] 1e-3)))"
    old = HEAD + "(assert (<= X_1 1))(assert (>= X_0 0))(assert (or (<= Y_1 Y_0) (<= Y_2 0.001)))"
    assert meaning(load(version_2(network(outputs="[3]"), body))) == meaning(load(old))


def test_several_networks_are_decided_translated_and_written(tmp_path, load):
    body = "".join(
        f"(assert (>= X_f[0,{i}] 0.0))(assert (<= X_f[0,{i}] 1.0))(assert (== X_g[0,{i}] X_f[0,{i}]))" for i in range(2)
    )
    spec = load(
        version_2(network(), network("g", extra="(isomorphic-to f)"), body, "(assert (> Y_g[1] (+ Y_f[1] 0.5)))")
    )
    spec.save(tmp_path / "again.vnnlib")
    cli("vnnlib2prop", tmp_path / "again.vnnlib", "-o", tmp_path / "again.prop")
    assert "(isomorphic-to f)" in (tmp_path / "again.vnnlib").read_text()
    for candidate in (spec, propc.load(tmp_path / "again.vnnlib"), propc.load(tmp_path / "again.prop")):
        assert meaning(candidate) == meaning(spec)
        for factor, outcome in ((1.25, "certified"), (1.75, "violated")):
            models = {"f": identity(2), "g": mlp([(np.eye(2) * factor, [0, 0])])}
            assert propc.certify(candidate, models).outcome == outcome


def test_a_hidden_tensor_is_constrained_and_printed(tmp_path):
    model = mlp([([[1], [-1]], [0, 0]), ([[1, 1]], [0])])
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    declared = (
        '(declare-network f (declare-input X real []) (declare-hidden H real [1,2] "h0") (declare-output Y real []))'
    )
    for limit, expected in ((2, "unsat\n"), (1, "sat\nX real []\n-1.0\nH real [1,2]\n0.0\n1.0\nY real []\n1.0\n")):
        body = f"(assert (>= X -1.0))(assert (<= X 3.0))(assert (>= H[0,1] {limit}))"
        (tmp_path / "q.vnnlib").write_text(version_2(declared, body))
        assert cli("verify", tmp_path / "q.vnnlib", "--network", f"f={tmp_path / 'm.onnx'}").stdout == expected


def test_a_float32_query_rounds_its_literals_and_its_arithmetic(load):
    def outcome(sort, assertion, **options):
        box = "(assert (>= X_f[0] 0.0))(assert (<= X_f[0] 0.1))"
        spec = load(version_2(network(sort=sort, inputs="[1]", outputs="[1]"), box, assertion), **options)
        return propc.certify(spec, identity(1), timeout=20).outcome

    # float32(0.1) is above 0.100000001, and is in the box only if the literal rounds.
    assert outcome("real", "(assert (>= Y_f[0] 0.100000001))") == "certified"
    assert outcome("float32", "(assert (>= Y_f[0] 0.100000001))") == "violated"
    absorbed = "(assert (> (+ Y_f[0] 16777216.0) 16777216.0))"
    assert outcome("real", absorbed) == "violated"
    assert outcome("float32", absorbed) == "unknown"
    assert outcome("float32", "(assert (>= Y_f[0] 1.0))") == "certified"
    assert outcome("float32", "(assert (>= (+ Y_f[0] Y_f[0]) 1.0))") == "certified"
    assert outcome("float32", "(assert (>= Y_f[0] 1.0))", arithmetic="real") == "certified"
    with pytest.raises(propc.PropcError, match="about float64"):
        outcome("float64", absorbed)


def test_an_export_rounds_towards_sat_and_keeps_names_out_of_the_code(load, tmp_path):
    spec = load("input x in [0, 1] normalized(-1, 3)\noutput y normalized(0, 7)\nproperty é { require y < 1 }")
    spec.save(tmp_path / "q.vnnlib")
    assert (tmp_path / "q.vnnlib").read_text(encoding="ascii").splitlines()[-3:] == [
        "(assert (>= X_0 0.33333333333333333333))",
        "(assert (<= X_0 0.66666666666666666667))",
        "(assert (>= Y_0 0.14285714285714285714))",
    ]


def test_deep_nesting_is_refused(load):
    with pytest.raises(propc.PropcError, match="limit"):
        load(HEAD + "(assert " + "(and " * 100_000 + "(<= Y_0 0)" + ")" * 100_001)
    assert load(HEAD + "(assert " + "(and " * 100 + "(<= Y_0 0)" + ")" * 101).requirements()[0][1] == "y[0] > 0"


def test_rounding_in_a_float_query_is_never_lost(load, tmp_path):
    box = "(assert (>= X_f[0] 1e-8))(assert (<= X_f[0] 0.7))"
    head = version_2(network(sort="float32", inputs="[1]", outputs="[1]"), box)
    (tmp_path / "m.onnx").write_bytes(identity(1).SerializeToString())
    computing = load(head + "(assert (<= (+ X_f[0] 1.0) 1.0))")  # Empty over the reals, but not in float32.
    assert cli("verify", tmp_path / "spec.vnnlib", "--network", tmp_path / "m.onnx").stdout == "unknown\n"
    assert cli("vnnlib2prop", tmp_path / "spec.vnnlib").exit_code == 2
    assert cli("vnnlib2prop", tmp_path / "spec.vnnlib", "--arithmetic", "real").stdout.startswith("arithmetic real")
    for spec in (computing, load("arithmetic float32\ninput x\noutput y\nproperty p { require y <= 0.1 }")):
        with pytest.raises(propc.PropcError, match="--arithmetic real"):
            spec.save(tmp_path / "out.vnnlib")
    plain = load(head + "(assert (>= Y_f[0] 0.1))")
    again = propc.load(plain.save(tmp_path / "out.vnnlib")[0])
    assert meaning(again) == meaning(plain) and again.compiled.arithmetic == "float32"
