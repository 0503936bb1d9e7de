"""Branch and bound on wide inputs, smooth functions and families, with the attack off unless it is the subject."""

import itertools

import numpy as np
import pytest
import torch
from helpers import graph, mlp, random_layers, run, true_minimum
from hypothesis import given, settings
from hypothesis import strategies as st

import propc
from propc.runtime.checker import network
from propc.runtime.checker.steps import Prove, Split
from propc.runtime.search import attempts, search

WIDE = 20  # More inputs than the search would split.
seeds = st.integers(0, 10**6)


def above(load, limit, inputs=WIDE):
    return load(f"input x[{inputs}] in [-1, 1]\noutput y\nproperty p {{ require y >= {limit!r} }}")


def split_variables(report):
    steps = (step for proof in report.properties[0].entry.ledger.proofs() for step in proof.steps)
    return {variable for step in steps if isinstance(step, Split) for variable in step.variables.tolist()}


@settings(max_examples=5)
@given(seeds)
def test_neuron_splitting_is_complete(load, seed):
    layers = random_layers(seed, [WIDE, 3, 3, 1], 2)
    model, lowest = mlp(layers, np.float64), true_minimum(layers)
    assert propc.certify(above(load, lowest - 1e-5), model, attack=False, timeout=60).certified
    assert propc.certify(above(load, lowest + 1e-5), model, attack=False, timeout=60).outcome == "unknown"
    assert propc.certify(above(load, lowest + 1e-5), model, timeout=60).outcome == "violated"


def test_linear_programs_alone_decide_fully_split_domains(load, monkeypatch, tmp_path):
    climb = attempts.Columns.climb
    monkeypatch.setattr(attempts.Columns, "climb", lambda self, hints, steps, device: climb(self, hints, 1, device))
    layers = random_layers(4, [WIDE, 4, 3, 1], 2)
    model, spec = mlp(layers, np.float64), above(load, true_minimum(layers) - 1e-5)
    report = propc.certify(spec, model, attack=False, timeout=60)
    steps = report.properties[0].entry.ledger.proofs()[0].steps
    assert any(len(step.multiplied) for step in steps if isinstance(step, Prove))  # Only a program sets these here.
    assert report.certified and min(split_variables(report)) >= WIDE
    report.save_certificate(tmp_path / "proof")
    assert propc.check(tmp_path / "proof", spec, model)


def convolutional():
    random = np.random.default_rng(0)
    weights = {"a": random.normal(size=(3, 1, 3, 3)) / 3, "b": random.normal(size=(2, 3, 3, 3)) / 5}
    nodes = [("Conv", "x a", "p", {"pads": [1] * 4}), ("Relu", "p", "q"), ("Conv", "q b", "r", {"strides": [2, 2]})]
    nodes += [("Relu", "r", "s"), ("Flatten", "s", "t"), ("MatMul", "t c", "y")]
    return graph(nodes, {"x": [1, 1, 5, 5]}, weights | {"c": random.normal(size=(8, 1))})


@pytest.mark.parametrize("device", ["cpu", "cuda" if torch.cuda.is_available() else "cpu:0"])  # The second is torch's.
@pytest.mark.parametrize("largest_sparse", [0, 1 << 20])
def test_a_convolution_is_proved_beyond_its_first_bound(load, monkeypatch, device, largest_sparse):
    monkeypatch.setattr(network, "_LARGEST_SPARSE", largest_sparse)
    model = convolutional()
    first = above(load, 0.0, 25).bounds(model, "ALPHA-CROWN")["p"].item()
    seen = propc.certify(above(load, 1e3, 25), model).counterexample.model_output.item()
    report = propc.certify(above(load, 0.9 * first + 0.1 * seen, 25), model, attack=False, device=device, timeout=60)
    assert report.certified and split_variables(report)
    assert not propc.certify(above(load, seen + 1e-3, 25), model, attack=False, device=device, timeout=0.5).certified


def test_a_missing_device_is_an_error(load):
    with pytest.raises(propc.PropcError, match="cannot use the device `abacus`"):
        propc.certify(above(load, 0.0, 25), convolutional(), device="abacus")


@pytest.mark.parametrize("operator", ["Sigmoid", "Tanh", "Sin", "Exp", "Softmax", "Mul"])
def test_the_verdict_flips_near_the_minimum_of_a_smooth_network(load, operator):
    (a, b), (c, _) = random_layers(1, [2, 4, 1], 2)
    operands = "z r" if operator == "Mul" else "z"
    nodes = [
        ("Gemm", "x a b", "z", {"transB": 1}),
        ("Relu", "z", "r"),
        (operator, operands, "h"),
        ("MatMul", "h c", "y"),
    ]
    model = graph(nodes, {"x": ["batch", 2]}, {"a": a, "b": b, "c": c.T})
    lowest = float(run(model, x=list(itertools.product(np.linspace(-1, 1, 301), repeat=2))).min())
    report = propc.certify(above(load, lowest - 0.005, 2), model, attack=False, timeout=60)
    assert report.certified and bool(report.requirements[0].allowances) == (operator != "Mul")
    assert propc.certify(above(load, lowest + 0.001, 2), model, attack=False, timeout=60).outcome == "unknown"


def test_an_operator_without_a_rule_is_attacked_and_named(load, monkeypatch):
    monkeypatch.setattr(search, "_ROUNDS_WITHOUT_BOUNDS", 2)
    model = graph([("Atan", "x", "y")], {"x": [1]})
    assert propc.certify(above(load, -0.5, 1), model).outcome == "violated"
    (requirement,) = propc.certify(above(load, -2.0, 1), model).requirements
    assert requirement.outcome == "unknown" and "Atan" in requirement.reason


@pytest.mark.parametrize("arithmetic", [None, "real"])
def test_a_family_is_proved_in_batches_and_its_failures_are_found(load, tmp_path, arithmetic):
    model, centres = mlp(random_layers(2, [1, 8, 8, 1], 2)), np.linspace(-2, 2, 60)
    floors = run(model, x=(centres[:, None] + np.linspace(-0.1, 0.1, 2001)).reshape(-1, 1)).reshape(60, -1).min(axis=1)
    body = "assume abs(x - c[i]) <= 0.1 require y >= f[i]"
    text = f"data c, f\ninput x\noutput y\nproperty p for i in range(len(c)) {{ {body} }}"
    spec = load(text, data={"c": centres, "f": floors - 0.002}, arithmetic=arithmetic)
    report = propc.certify(spec, model, attack=False)
    report.save_certificate(tmp_path / "proof")
    assert len(report.properties[0].entry.ledger.proofs()) < 5
    assert propc.check(tmp_path / "proof", spec, model)
    shifts = np.where(np.arange(60) % 25 == 3, 0.002, -0.002)
    report = propc.certify(load(text, data={"c": centres, "f": floors + shifts}, arithmetic=arithmetic), model)
    assert [prop.outcome for prop in report.properties] == ["violated" if s > 0 else "certified" for s in shifts]


def test_a_relu_output_is_proved_to_be_at_least_zero_in_float32(load):
    (a, b), (c, d) = random_layers(3, [WIDE, 30, 1], 2)
    nodes = [("Gemm", "x a b", "z", {"transB": 1}), ("Relu", "z", "h"), ("Gemm", "h c d", "u", {"transB": 1})]
    model = graph([*nodes, ("Relu", "u", "y")], {"x": [1, WIDE]}, {"a": a, "b": b, "c": c, "d": d})
    (requirement,) = propc.certify(above(load, 0), model, attack=False, timeout=60).requirements
    assert (requirement.outcome, requirement.margin, requirement.arithmetic) == ("certified", 0, "float32")
