import csv
import itertools
from fractions import Fraction

import numpy as np
import pytest
from helpers import DATA, cli, exact, graph, identity, mlp, random_layers, run
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import INPUTS, OUTPUTS, formulas, prop_text, truth

import propc
from propc.compiler.clauses import to_clauses
from propc.compiler.gates import Gates
from propc.runtime.search import splitting

seeds = st.integers(0, 10**6)
GRID = np.array(list(itertools.product(np.linspace(-2, 2, 33), repeat=INPUTS)))
EDGE_CASES = list(csv.DictReader((DATA / "edge_cases" / "expected.csv").open()))


@pytest.mark.parametrize("case", EDGE_CASES, ids=lambda case: case["name"])
@pytest.mark.parametrize("attack", ["--attack", "--no-attack"])
def test_edge_cases(case, attack):
    folder, expected = DATA / "edge_cases" / case["name"], case["verdict"]
    result = cli("verify", folder / "spec.vnnlib", "--network", folder / "model.onnx", attack)
    answer = result.stdout.partition("\n")[0]
    if expected == "error":
        assert (result.exit_code, answer) == (2, "") and "spec.vnnlib:7:" in result.stderr
    elif case["name"] == "float32_absorption":
        assert answer == "sat"
    elif expected.startswith("not-"):
        assert answer == {"not-sat": "unsat", "not-unsat": "unknown"}[expected]
    else:
        assert answer == ("unknown" if (expected, attack) == ("sat", "--no-attack") else expected)
    assert ("empty" in result.stderr) == (case["name"] == "empty_box")


@settings(max_examples=20)
@given(seeds, st.sampled_from([1e-3, 1e-6]))
def test_the_verdict_flips_at_the_true_minimum(load, seed, gap):
    """With one input, the minimum lies at an end or a kink, and those can be listed."""
    layers = random_layers(seed, [1, 8, 8, 1], 2)
    model, kinks = mlp(layers, np.float64), np.array([-2.0, 2.0])
    for depth in (1, 2):
        inner = run(mlp(layers[:depth], np.float64), x=kinks[:, None])
        with np.errstate(all="ignore"):
            shares = inner[:-1] / (inner[:-1] - inner[1:])
        crossings = (kinks[:-1, None] + shares * np.diff(kinks)[:, None])[(shares > 0) & (shares < 1)]
        kinks = np.unique(np.concatenate([kinks, crossings]))
    lowest = float(run(model, x=kinks[:, None]).min())

    def report(limit, attack):
        spec = load(f"input x in [-2, 2]\noutput y\nproperty p {{ require y >= {limit!r} }}")
        return propc.certify(spec, model, attack=attack)

    proof = report(lowest - gap, attack=False)
    assert proof.certified and 0 < proof.requirements[0].margin <= gap * (1 + 1e-6)
    assert report(lowest + gap, attack=False).outcome == "unknown"
    assert report(lowest + gap, attack=True).outcome == "violated"


@given(seeds, formulas(max_leaves=6), st.none() | formulas(range(INPUTS), max_leaves=3))
def test_verdicts_agree_with_brute_force(load, seed, requirement, assumption):
    model, spec = mlp(random_layers(seed, [INPUTS, 7, 7, OUTPUTS])), load(prop_text(requirement, assumption))
    if any(finding.diagnostic.message.endswith("is empty") for finding in spec.lint()):
        assert not any(truth(assumption, point) for point in GRID)
        return

    def fails(point):
        return (not assumption or truth(assumption, point)) and not truth(requirement, point)

    is_refuted = any(map(fails, np.hstack([GRID, run(model, x=GRID)]).tolist()))
    assert not (is_refuted and propc.certify(spec, model, attack=False, timeout=0.3).certified)
    report = propc.certify(spec, model, timeout=0.3)
    assert not (is_refuted and report.certified)
    if witness := report.counterexample:
        x = witness.model_input
        assert np.abs(x).max() <= 2 and fails(exact([*x, *run(model, x=[x])[0]]))


@given(st.data(), st.integers(1, 6))
def test_clauses_are_the_same_function(data, count):
    children = [tuple(data.draw(st.lists(st.integers(0, 5 + k), min_size=2, max_size=9))) for k in range(count)]
    is_or = tuple(data.draw(st.booleans()) for _ in children)
    gates = Gates(6, is_or, tuple(children), (5 + count, data.draw(st.integers(0, 5 + count))))
    rows, clauses = np.random.default_rng(0).normal(size=(6, 50)), to_clauses(gates)
    by_clause = np.array([rows[list(clause)].max(axis=0) for clause in clauses.rows])
    assert np.array_equal(clauses.gates.evaluate(by_clause), gates.evaluate(rows))
    needed = clauses.under(np.array([[True, False]]))[0]
    assert np.array_equal(clauses.gates.evaluate(np.where(needed[:, None], by_clause, -9))[0], gates.evaluate(rows)[0])


def test_a_disjunction_too_large_to_multiply_out_is_still_proved(load):
    bands = " or ".join(f"y in [{k} / 10 - 0.06, {k} / 10 + 0.06]" for k in range(11))
    text = "input x in [0, {}]\noutput y\nproperty p {{ require " + bands + " }}"
    assert propc.certify(load(text.format(1)), identity(1), attack=False).certified
    assert propc.certify(load(text.format(1.07)), identity(1), attack=False).outcome == "unknown"


HARD = mlp(random_layers(3, [3, 20, 20, 1], 2))


def tight_spec(load):
    points = np.random.default_rng(0).uniform(-1, 1, (100_000, 3))
    limit = run(HARD, x=np.clip(points * 1.2, -1, 1)).max() + 0.05
    return load(f"input x[3] in [-1, 1]\noutput y\nproperty p {{ require y <= {limit} }}")


def test_running_out_of_time_or_memory_is_no_verdict(load, monkeypatch):
    report = propc.certify(tight_spec(load), HARD, timeout=0)
    assert (report.outcome, report.certified, bool(report)) == ("timeout", False, False)
    monkeypatch.setattr(splitting, "_MOST_BYTES", 1)
    assert "memory" in propc.certify(tight_spec(load), HARD).requirements[0].reason


def test_each_requirement_gets_its_own_outcome(load):
    spec = load("input x[2] in [0, 1]\noutput y[2]\nproperty p { require y <= [2, 0.5] require y[0] >= 0 }")
    report = propc.certify(spec, identity(2))
    assert [r.outcome for r in report.requirements] == ["certified", "violated", "unknown"]
    assert report.requirements[0].margin == pytest.approx(1) and report.requirements[0].lowest_seen == 1
    assert report.requirements[1].margin == 0.5 - report.counterexample.outputs["y"][1] < 0


def test_a_witness_keeps_strict_ends_and_pinned_decimals(load):
    spec = load(
        "input a in [0, 1]\ninput b\noutput y[2]\nproperty p { assume a > 0 and b == 0.1 require y[0] > 1e-30 }"
    )
    witness = propc.certify(spec, identity(2)).counterexample
    assert 0 < Fraction(witness.inputs["a"]) <= Fraction(1, 10**30)
    assert (witness.inputs["b"], witness.model_input[1]) == (0.1, np.float32(0.1))


def test_a_model_that_overflows_is_not_certified(load):
    model = mlp([([[1e30]], [0]), ([[1e30]], [1])])
    report = propc.certify(load("input x in [1, 2]\noutput y\nproperty p { require y > 0 }"), model)
    assert report.outcome == "unknown" and "overflows" in report.requirements[0].reason


@pytest.mark.parametrize(
    ("assumption", "message"),
    [
        ("x >= 2", "is empty"),
        ("x[0] > 1", "is empty"),
        ("x[0] < x[1] and x[1] < x[0]", "is empty"),
        ("x[0] + x[1] >= 2.5 or x[0] - x[1] > 1", "is empty"),
    ],
)
def test_an_empty_region_is_an_error(load, assumption, message):
    spec = load(f"input x[2] in [0, 1]\noutput y[2]\nproperty p {{ assume {assumption} require y <= 5 }}")
    with pytest.raises(propc.PropcError, match=message):
        propc.certify(spec, identity(2))


def test_an_unbounded_input_is_an_error(load):
    with pytest.raises(propc.PropcError, match=r"`x\[1\]` has no upper bound"):
        propc.certify(
            load("input x[2]\noutput y[2]\nproperty p { assume x >= 0 and x[0] <= 1 require true }"), identity(2)
        )


def test_a_coupled_region_is_not_its_bounding_box(load):
    model, limit = mlp(random_layers(5, [3, 12, 12, 1], 2)), "x[0] + x[1] + x[2] <= -1"
    points = np.clip(np.random.default_rng(0).uniform(-1.3, 1.3, (300_000, 3)), -1, 1)
    values = run(model, x=points)[:, 0]
    inside, sign = points.sum(axis=1) <= -1, 1 if points[values.argmax()].sum() > -1 else -1
    bound = (sign * values)[inside].max() + 0.05
    assert bound < (sign * values).max()
    text = f"input x[3] in [-1, 1]\noutput y\nproperty p {{ assume {limit} require {sign} * y <= {bound} }}"
    assert propc.certify(load(text), model, attack=False, timeout=30).certified


def test_weights_that_underflow_when_folded_prove_nothing(load):
    nodes = [("Mul", "x small", "a"), ("Mul", "a small", "b"), ("Mul", "b large", "y")]
    model = graph(nodes, {"x": [1]}, {"small": [1e-170], "large": [1e300]}, dtype=np.float64)
    spec = load("input x in [0, 1e60]\noutput y\nproperty p { require y <= 1 }")
    assert run(model, x=[1e60]) > 1 and not propc.certify(spec, model, attack=False, timeout=1).certified


def test_the_rounding_of_a_pinned_input_alone_is_no_counterexample(load):
    spec = load("input x\noutput y\nproperty p { assume x == 0.1 require y <= x }")
    assert propc.certify(spec, identity(1)).outcome == "unknown"
