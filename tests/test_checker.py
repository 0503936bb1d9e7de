"""Claims that are false only for a subtle reason, and faults planted in the search."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from checking import accepts, runtime, subjects
from helpers import DATA, cli, graph, identity, mlp, random_layers, run

import propc
from propc.compiler import compiled
from propc.runtime.bounds.box_bounds import BoxBounds
from propc.runtime.checker.certificate import Proof
from propc.runtime.search.hints import Columns
from propc.speclang.errors import PropcError
from propc.speclang.formula import And, conjuncts

EDGE_CASES = DATA / "edge_cases"
SCALED_PRODUCT = [("Mul", "x s", "a"), ("MatMul", "a w", "y")]
SCALED_CONV = [("Conv", "x w", "a"), ("Mul", "a s", "y")]
SCALED_SQUARE = [("Relu", "x", "r"), ("Mul", "x s", "a"), ("MatMul", "a r", "y")]


def is_certified(spec, model):
    return propc.certify(spec, model, attack=False, timeout=20).certified


def query(inputs, *assertions):
    declaration = f"(declare-network f (declare-input X float32 [1,{inputs}]) (declare-output Y float32 [1,{inputs}]))"
    return "\n".join(["(vnnlib-version <2.0>)", declaration, *(f"(assert {text})" for text in assertions)])


@pytest.mark.parametrize(
    ("nodes", "x", "s", "w"),
    [
        (SCALED_PRODUCT, 1e20, 1e-20, 1e20),
        (SCALED_PRODUCT, 1e-25, 1e30, 1e-25),
        (SCALED_CONV, 1e-25, 1e25, 1e25),
        (SCALED_SQUARE, 1e20, 1e-20, 1.0),
        (SCALED_SQUARE, 1e-25, 1e30, 1.0),
    ],
)
def test_a_factor_that_the_runtime_moves_may_overflow_or_underflow(load, nodes, x, s, w):
    shape = [1] * (4 if nodes is SCALED_CONV else 2)
    model, point = graph(nodes, {"x": shape}, {"s": s, "w": np.full(shape, w)}), np.full(shape, x)
    plain, fused = (runtime(model, optimised)(point).item() for optimised in (False, True))
    assert 0 < plain < np.inf and fused in (0, np.inf)
    spec = load(f"input x in [{x}, {x}]\noutput y\nproperty p {{ require {plain / 2} <= y <= {plain * 2} }}")
    assert not is_certified(spec, model)


def test_a_python_factor_may_be_too_large_for_float32(load):
    class Scaled(torch.nn.Module):
        def forward(self, x):
            return x * 1e40

    assert Scaled()(torch.tensor([1e-20])).isinf()
    assert not is_certified(load("input x in [1e-20, 2e-20]\noutput y\nproperty p { require y <= 1e21 }"), Scaled())


def test_a_module_that_clamps_to_infinity_is_refused(load):
    class Raised(torch.nn.Module):
        def forward(self, x):
            return x.clamp(min=torch.inf)

    with pytest.raises(PropcError, match="not finite"):
        is_certified(load("input x in [0, 1]\noutput y\nproperty p { require y <= 2 }"), Raised())


def test_a_module_that_writes_into_half_precision_is_refused(load):
    class Narrowed(torch.nn.Module):
        def forward(self, x):
            half = torch.zeros(1, 1, dtype=torch.float16)
            half[:] = (x - 100).relu()
            return half.float()

    assert Narrowed()(torch.tensor([[2151.5]])) == 2052
    with pytest.raises(PropcError, match="float16"):
        is_certified(load("input x in [2151, 2151.5]\noutput y\nproperty p { require y <= 2051.75 }"), Narrowed())


ABSORBED = "(and (<= (+ 16777216.0 1.0) 16777216.0) (>= Y[0,0] 0.0))"
BOX = ["(>= X[0,0] 4000.5)", "(<= X[0,0] 4000.5)", "(>= X[0,1] 4000.5)", "(<= X[0,1] 4000.5)"]


@pytest.mark.parametrize(
    "assertions",
    [
        [f"(or {ABSORBED} (or {ABSORBED} {ABSORBED}))"],
        ["(== X[0,0] X[0,1])", "(< (- (+ X[0,0] 16777216.0) 16777216.0) (- X[0,1] 0.25))", "(>= Y[0,0] 0.0)"],
        ["(>= (* (- (+ Y[0,0] 0.0002) Y[0,0]) Y[0,1]) 0.9)"],
    ],
    ids=["constant", "equal inputs", "cancelled factor"],
)
def test_a_query_that_only_its_own_rounding_satisfies_has_no_proof(load, assertions):
    spec, model, point = load(query(2, *BOX, *assertions)), identity(2), np.full(2, 4000.5)
    assert spec.compiled.replay(point, point)
    bare = [Proof(s.claim.digest, s.model_digests, "float32", False, np.arange(1), []) for s in subjects(spec, model)]
    try:
        assert not accepts(bare, spec, model)
    except propc.PropcError as refusal:
        assert "is empty" in str(refusal)
    assert cli_answer(spec.path, model) == "unknown"


def cli_answer(path, model):
    path.with_name("m.onnx").write_bytes(model.SerializeToString())
    return cli("verify", path, "--network", path.with_name("m.onnx"), "--no-attack", "--timeout", 20).stdout.strip()


def test_the_slope_rule_takes_two_goals_on_one_row(load):
    spec = load("""input x in [-1, 1]\noutput y
        property p { runs a, b
            assume -0.001 <= a.x - b.x <= 0.001
            require a.y - b.y <= 0.1 and a.y - b.y < 0.1 and b.y - a.y <= 0.2 }""")
    (subject,) = subjects(spec, model := mlp(random_layers(0, [1, 8, 8, 1])))
    assert subject.audit(np.arange(1), "float32", by_slopes=True).result().shape == (1, 3)
    assert is_certified(spec, model)


@pytest.mark.parametrize(
    "requirement", ["1e300 * 1e300 * y <= 1", "y >= 1e300 * 1e300", "1e-300 * 1e-300 * y >= 1e-700"]
)
def test_numbers_beyond_float64_are_no_crash_and_no_proof(tmp_path, requirement):
    (spec := tmp_path / "s.prop").write_text(f"input x in [0, 1]\noutput y\nproperty p {{ require {requirement} }}")
    (model := tmp_path / "m.onnx").write_bytes(identity(1).SerializeToString())
    assert cli("certify", spec, "--model", model, "--no-attack", "--timeout", 20).exit_code in (2, 3)


def test_absorption_is_never_certified():
    folder = EDGE_CASES / "float32_absorption"
    words = "certify", folder / "spec.vnnlib", "--model", folder / "model.onnx", "--no-attack", "--arithmetic"
    rounded, real = cli(*words, "float32"), cli(*words, "real")
    assert rounded.exit_code == 3 and "holds over the reals, but the worst-case rounding of float32" in rounded.stdout
    assert real.exit_code == 1  # The replay outranks the proof.
    assert cli(*words[:-2], "--arithmetic", "float32").exit_code == 1


def test_a_real_proof_covers_a_constant_that_is_not_rational(load):
    model = graph([("Exp", "one", "e"), ("Add", "x e", "y")], {"x": [1, 1]}, {"one": 1.0})
    spec = load("arithmetic real\ninput x in [0, 1]\noutput y\nproperty p { require y <= 4 }")
    assert 0 < propc.certify(spec, model, attack=False).requirements[0].margin <= 3 - np.e


def test_a_real_proof_does_not_pass_for_float32(tmp_path):
    (spec := tmp_path / "s.prop").write_text("arithmetic real input x in [0, 1] output y property p { require y > -1 }")
    subject, file = (spec, "--model", EDGE_CASES / "float32_absorption" / "model.onnx"), tmp_path / "proof"
    assert "real-only" in cli("certify", *subject, "--no-attack", "--certificate", file).stdout
    result = cli("check", file, *subject, "--arithmetic", "float32")
    assert result.exit_code == 1 and "for real arithmetic, not float32" in result.stdout


@pytest.mark.parametrize("name", ["touch_strict", "strict_contradiction"])
def test_ties_have_certificates(tmp_path, name):
    spec, model, file = EDGE_CASES / name / "spec.vnnlib", EDGE_CASES / name / "model.onnx", tmp_path / "proof"
    assert cli("verify", spec, "--network", model, "--no-attack").stdout == "unsat\n"
    assert cli("certify", spec, "--model", model, "--no-attack", "--certificate", file).exit_code == 0
    assert propc.check(file, spec, model).accepted


@pytest.fixture
def barely_false(load):
    """A function that loads a spec which a small part of the region breaks, and the model."""
    model = mlp(random_layers(3, [2, 16, 16, 1], 2))
    outputs = run(model, x=np.random.default_rng(0).uniform(-1, 1, (4000, 2)))
    text = (
        f"input x[2] in [-1, 1]\noutput y\nproperty p {{ require y <= 100\nrequire y >= {outputs.min() + 0.01:.4f} }}"
    )
    return lambda: load(text), model


def test_a_kernel_that_inflates_its_bounds_proves_nothing(barely_false, monkeypatch):
    honest, calls = BoxBounds.__call__, []

    def inflated(self, *arguments):
        calls.append(batch := honest(self, *arguments))
        batch.bounds[:] += 1
        return batch

    monkeypatch.setattr(BoxBounds, "__call__", inflated)
    spec, model = barely_false
    assert propc.certify(spec(), model, attack=False).outcome == "unknown" and calls


def test_hints_that_claim_too_much_prove_nothing(barely_false, monkeypatch):
    honest, calls = Columns.climb, []

    def lying(self, *arguments):
        calls.append(result := honest(self, *arguments))
        return result[0], np.ones_like(result[1])

    monkeypatch.setattr(Columns, "climb", lying)
    spec, model = barely_false
    assert propc.certify(spec(), model, attack=False).outcome == "unknown" and calls


@pytest.mark.parametrize("fault", ["dropped requirement", "smaller region"])
def test_a_faulty_pass_proves_nothing(barely_false, load, monkeypatch, fault):
    honest, (spec, model) = compiled._compile, barely_false
    small = load("input x[2] in [0, 0.001]\noutput y\nproperty p { require y <= 1 }").source.properties[0]

    def faulty(prop, simplify):
        (variant,) = prop.variants
        shortened = replace(prop, variants=(replace(variant, requirement=And(conjuncts(variant.requirement)[:1])),))
        changed = replace(prop, ranges=small.ranges) if fault == "smaller region" else shortened
        return replace(honest(changed, simplify), source=prop)

    monkeypatch.setattr(compiled, "_compile", faulty)
    miscompiled = spec()
    assert propc.certify(miscompiled, model, attack=False).outcome == "unknown"
    # Were the checker to start from the pass's result, the false claim would go through.
    properties = tuple(replace(prop, source=None) for prop in miscompiled.compiled.properties)
    miscompiled.compiled = replace(miscompiled.compiled, properties=properties)
    assert is_certified(miscompiled, model)
