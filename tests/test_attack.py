import csv
from fractions import Fraction

import numpy as np
import pytest
from helpers import CORPUS, graph, is_violated, mlp, needs_corpus, random_layers
from hypothesis import given, settings
from hypothesis import strategies as st

import propc
from propc.compiler.system import Models
from propc.runtime.replay.problem import Problem
from propc.runtime.replay.witness import Witnesses
from propc.runtime.search.attack import Attack
from propc.speclang.evaluation import margins

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
RANDOM = np.random.default_rng(0)
SIGNS = RANDOM.choice([-1.0, 1.0], (200, 1))


def problem_of(spec, model):
    compiled = spec.compiled_for(model)
    return Problem(compiled, compiled.properties[0].member(0), Models(compiled, model))


def attacked(spec, model, runs):
    problem = problem_of(spec, model)
    witnesses = Witnesses(problem)
    attack, goals = Attack(problem, witnesses), np.ones(len(problem.case.goals), np.bool_)
    for _ in range(runs):
        if not witnesses.found:
            attack.run(goals)
    return witnesses.found


def text(inputs, outputs, requirement, box="[-1, 1]"):
    return f"input x[{inputs}] in {box}\noutput y[{outputs}]\nproperty p {{ require {requirement} }}"


# No sample comes near these counterexamples: most of 200 inputs must be right at once.
HIDDEN = {
    "sign": ([("Sign", "x", "s"), ("MatMul", "s signs", "y")], 1, "y[0] <= 190"),
    "floor": ([("Floor", "x", "s"), ("MatMul", "s signs", "y")], 1, "y[0] <= 150"),
    "saturated sigmoid": ([("MatMul", "x signs", "h"), ("Sub", "h far", "z"), ("Sigmoid", "z", "y")], 1, "y[0] <= 0.5"),
    "order after softmax": ([("Gemm", "x pair lead", "z"), ("Softmax", "z", "y")], 2, "y[0] > y[1]"),
    "level after softmax": ([("Gemm", "x pair lead", "z"), ("Softmax", "z", "y")], 2, "y[1] <= 0.5"),
}
WEIGHTS = {"signs": SIGNS, "far": 190.0, "pair": np.hstack([SIGNS, -SIGNS]), "lead": [380.0, 0.0]}


@pytest.mark.parametrize("name", HIDDEN)
def test_descent_gets_through_flat_functions(load, name):
    nodes, outputs, requirement = HIDDEN[name]
    spec = load(text(200, outputs, requirement))
    (witness,) = attacked(spec, graph(nodes, {"x": [1, 200]}, WEIGHTS), runs=4).values()
    assert is_violated(spec, witness.model_input, witness.model_output)


def test_all_rows_of_a_disjunction_are_lowered_together(load):
    layer = [(np.kron(np.eye(4), np.ones(25)), np.zeros(4))]
    spec = load(text(100, 4, " or ".join(f"y[{k}] <= 24" for k in range(4))))
    assert (attacked(spec, mlp(layer), runs=2)[0].model_output > 24).all()


def test_a_model_without_a_rule_is_attacked_by_running_it(load):
    nodes = [("Sub", "x centre", "d"), ("Abs", "d", "a"), ("Erf", "a", "e"), ("ReduceSum", "e", "y")]
    model, spec = graph(nodes, {"x": [3]}, {"centre": [0.3, -0.6, 0.1]}), load(text(3, 1, "y[0] >= 0.03"))
    assert "Erf node `e`" in problem_of(spec, model).no_rule.reason
    assert attacked(spec, model, runs=10)[0].model_output[0] < 0.03
    assert np.isfinite(Witnesses(problem_of(spec, model)).replay_likeliest()).all()
    witnesses = Witnesses(problem := problem_of(spec, model))
    Attack(problem, witnesses).descend_from(np.array([[0.3, -0.6, 0.1]]), np.zeros(1, np.int64), np.ones(1, np.bool_))
    assert witnesses.found


def test_descent_from_a_given_point_finds_a_narrow_peak(load):
    nodes = [("Sub", "x centre", "d"), ("Abs", "d", "a"), ("ReduceSum", "a", "s"), ("Sub", "height s", "h")]
    model = graph([*nodes, ("Relu", "h", "y")], {"x": [6]}, {"centre": np.full(6, 0.3), "height": 0.2})
    spec = load(text(6, 1, "y[0] <= 0.15"))
    assert not attacked(spec, model, runs=2)
    witnesses = Witnesses(problem := problem_of(spec, model))
    Attack(problem, witnesses).descend_from(np.full((8, 6), 0.32), np.zeros(8, np.int64), np.ones(1, np.bool_))
    assert witnesses.found[0].model_output[0] > 0.15


def test_a_requirement_that_holds_gets_no_witness(load):
    assert not attacked(load(text(200, 1, "y[0] <= 200")), mlp([(SIGNS.T, [0])]), runs=3)


def test_an_input_pinned_between_floats_keeps_its_exact_value(load):
    model = mlp([(np.ones((1, 2)), [0])])
    (witness,) = attacked(load(text(2, 1, "y[0] <= 0", "[0.1, 0.1]")), model, runs=1).values()
    assert witness.x == (Fraction(1, 10),) * 2
    assert witness.model_input.tolist() == [float(np.float32(0.1))] * 2
    # Only the rounding of the input breaks this one.
    assert not attacked(load(text(2, 1, "y[0] <= 0 or x[0] <= 0.1", "[0.1, 0.1]")), model, runs=1)


@settings(max_examples=15)
@given(st.integers(0, 1000), st.sampled_from([3, 200]))
def test_margins_are_those_of_the_formula(tmp_path_factory, seed, outputs):
    random = np.random.default_rng(seed)

    def atom():
        picked = random.choice(outputs, random.integers(1, 4), replace=False)
        return " + ".join(f"{random.integers(1, 9)} * y[{k}]" for k in picked) + f" <= x[{random.integers(2)}]"

    branches = (" and ".join(atom() for _ in range(random.integers(1, 4))) for _ in range(outputs // 3 + 1))
    path = tmp_path_factory.getbasetemp() / "margins.prop"
    path.write_text(text(2, outputs, " or ".join(f"({branch})" for branch in branches)))
    problem = problem_of(propc.load(path), mlp(random_layers(seed, [2, 4, outputs])))
    points = random.uniform(-1, 1, (5, 2))
    expected = margins(problem.case.goals, points, problem.run(points.T).T)
    np.testing.assert_allclose(problem.margins(points).T, expected, atol=1e-4)


@needs_corpus
@pytest.mark.parametrize(
    "family", ["cctsdb_yolo", "cgan", "marabou_cifar10", "ml4acopf", "sri_resnet_a", "traffic_signs"]
)
def test_the_first_published_counterexample_of_a_family(family):
    folder = CORPUS / "instances" / family
    model, query, _ = next(row for row in csv.reader((folder / "expected.csv").read_text().split()) if row[2] == "sat")
    assert attacked(propc.load(folder / query), folder / model, runs=4)
