"""Several runs and several models."""

import numpy as np
import pytest
from helpers import EXAMPLES, identity, mlp, random_layers, run
from hypothesis import given
from hypothesis import strategies as st

import propc


def monotone_layers(seed):
    layers = random_layers(seed, [4, 16, 16, 1])
    layers[0][0][:, 0] = np.abs(layers[0][0][:, 0])
    return [layers[0], *((np.abs(weight), bias) for weight, bias in layers[1:])]


def test_monotonicity_is_certified_on_a_monotone_model_and_refuted_on_another():
    spec, layers = propc.load(EXAMPLES / "two_models.prop", properties="monotone"), monotone_layers(0)
    assert propc.certify(spec, mlp(layers), attack=False).certified
    layers[0][0][:8, 0] *= -3
    witness = propc.certify(spec, mlp(layers)).counterexample
    x = witness.inputs
    assert x["a.income"] <= x["b.income"] and np.array_equal(x["a.other"], x["b.other"])
    first, second = run(mlp(layers), x=witness.model_input.reshape(2, 4))[:, 0]
    assert first > second + 0.001


@given(st.integers(0, 10**6), st.sampled_from(["abs(a.x - b.x) <= 0.1", "a.x[0] <= b.x[0] and a.x[1] == b.x[1]"]))
def test_a_sampled_difference_is_never_certified_away(load, seed, assumption):
    model, random = mlp(random_layers(seed, [2, 6, 6, 1], 2), np.float64), np.random.default_rng(seed)
    a = random.uniform(0, 1, (4000, 2))
    steps = random.choice([-0.0999, 0.0999], a.shape) if "abs" in assumption else random.random((4000, 1)) * [1, 0]
    largest = (run(model, x=a) - run(model, x=np.clip(a + steps, 0, 1))).max()
    body = f"runs a, b assume {assumption} require a.y - b.y <= {float(largest) - 1e-6!r}"
    spec = load(f"input x[2] in [0, 1]\noutput y\nproperty p {{ {body} }}")
    assert not propc.certify(spec, model, attack=False, timeout=0.1).certified


def test_global_robustness_follows_from_the_slope(load):
    model = mlp([([[2, 0], [-2, 0], [0, 1]], [-1, 1, 0]), ([[1, 1, 1]], [0])])  # |2 x0 - 1| + x1
    body = "runs a, b assume abs(a.x - b.x) <= 0.01 require abs(a.y - b.y) <= {}"
    text = "input x[2] in [0, 1]\noutput y\nproperty p {{ " + body + " }}"
    assert propc.certify(load(text.format(0.0501)), model, attack=False, timeout=30).certified
    assert propc.certify(load(text.format(0.029)), model).outcome == "violated"


def test_two_models_share_equal_inputs():
    spec, layers = propc.load(EXAMPLES / "two_models.prop", properties="close_to_previous"), monotone_layers(1)
    assert spec.matrices()["box_shared"].tolist() == [[0, 1, 2, 3] * 2]
    for shift, outcome in ((0.01, "certified"), (0.06, "violated")):
        models = {"old": mlp(layers), "new": mlp([*layers[:-1], (layers[-1][0], layers[-1][1] + shift)])}
        assert propc.certify(spec, models, timeout=60).outcome == outcome


def test_models_may_declare_different_tensors(load):
    spec = load(
        "model small { input u in [0, 1] output v }\nmodel large { input u[2] in [0, 1] output w[2] }\n"
        "model twin isomorphic to large\nlet slack = 0.5\n"
        "property p { runs s of small, l of twin assume s.u == l.u[1] require l.w[1] <= s.v + slack }"
    )
    assert spec.matrices()["C_y"].tolist() == [[1, 0, -1]]
    assert propc.certify(spec, {"small": identity(1), "twin": identity(2)}, attack=False).certified


def test_a_let_is_read_for_each_run(load):
    spec = load(
        "input x in [0, 1]\noutput y\nlet high = y > 1\nlet above(t) = y > t\n"
        "property p { runs a, b require a.high implies b.above(a.x) }"
    )
    assert spec.requirements()[0][1] == "a.y <= 1 or b.y > a.x"


def test_inputs_normalised_differently_are_not_shared(load):
    spec = load(
        "model m { input x in [0, 1] output y }\nmodel n { input x in [0, 1] normalized(0, 2) output y }\n"
        "property p { runs a of m, b of n assume a.x == b.x require abs(a.y - 2 * b.y) <= 0.01 }"
    )
    assert "box_shared" not in spec.matrices()
    assert propc.certify(spec, {"m": identity(1), "n": identity(1)}, attack=False).certified


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([""], "several models"),
        (["new"], "no file is given for the model `old`"),
        (["new", "olde"], "did you mean `old`"),
    ],
)
def test_missing_and_surplus_models_are_errors(names, message):
    with pytest.raises(propc.PropcError, match=message):
        propc.certify(EXAMPLES / "two_models.prop", dict.fromkeys(names, mlp(monotone_layers(0))))
