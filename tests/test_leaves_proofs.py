"""Leaf artifacts against a network and a spec."""

import json
from pathlib import Path

import onnx
import pytest
from helpers import DATA, cli, mlp, random_layers

from propc.runtime.leaves.convert import write_artifact

SUBJECT = "--model", "m.onnx", "--spec", "s.prop"
HALVES = {"root": ([0, 0], [2, 2]), "lo": [[0, 0], [1, 0]], "hi": [[1, 2], [2, 2]], "threshold": 0}
SUM_AND_DIFFERENCE = mlp([([[1, 1], [1, -1]], [1, 0])])
DEEP = mlp(random_layers(3, [2, 16, 16, 2], 2))


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def given(requirement, model=SUM_AND_DIFFERENCE, inputs="x[2] in [0, 2]"):
    onnx.save(model, "m.onnx")
    Path("s.prop").write_text(f"input {inputs}\noutput y[2]\nproperty p {{ {requirement} }}")


def check(*options, **leaves):
    write_artifact("a.json", **HALVES | leaves)
    return cli("leaves", "check", "a.json", *SUBJECT, *options)


def test_the_level_says_what_was_shown():
    given("require y[0] >= 0.5 and y[1] <= 3")
    alone, covered = check(lb=[[0.4, 1.9], [1.4, 0.9]]), check("--coverage", lb=[[0.4, 1.9], [1.4, 0.9]])
    assert alone.exit_code == covered.exit_code == 0 and "(level: recomputed)" in alone.stdout
    assert "(level: proved with coverage)" in covered.stdout and "valid for float32" in covered.stdout


@pytest.mark.parametrize("lb", [2.001, 1e308])
def test_a_bound_that_is_too_high_is_rejected_even_if_it_is_not_the_witness(lb):
    given("require y[0] >= -9 and y[1] <= 3")
    result = check(lb=[[9.9, lb], [9.9, 0.9]])
    assert result.exit_code == 1 and "leaf 0 rejected: lb[1] is not borne out for `y[1] <= 3`" in result.stdout
    assert "ok=1, bad=1" in result.stdout


def test_exact_bounds_hold_over_the_reals_alone():
    given("require y[0] >= 0.5 and y[1] <= 3")
    tight = {"lb": [[1, -1], [2, -2]], "threshold": [0.5, -3]}
    real = check("--coverage", "--arithmetic", "real", **tight)
    assert real.exit_code == 0 and "real-only" in real.stdout
    assert check(**tight).exit_code == 1


def test_one_cleared_entry_proves_a_choice_but_not_a_conjunction():
    given("require y[0] >= 0.5 or y[1] >= 3")
    assert check("--coverage", lb=[[0.4, -9]] * 2).exit_code == 0
    given("require y[0] >= 0.5 and y[1] >= 3")
    result = check("--coverage", lb=[[0.4, -9]] * 2)
    assert result.exit_code == 1 and "does not follow from the bounds of leaf 0" in result.stderr
    assert "rejected (level: recomputed)" in result.stdout


@pytest.mark.parametrize(("end", "code"), [("2.0000001", 0), ("2.001", 1), ("1.5", 0)])
def test_the_root_must_contain_the_region(end, code):
    given("require y[0] >= 0.5", inputs=f"x[2] in [0, {end}]")
    result = check("--coverage", lb=[[0.4]] * 2)
    assert result.exit_code == code and ("does not contain" in result.stderr) == bool(code)


def test_what_a_root_misses_by_a_rounding_is_bounded_too():
    given("require x[0] <= 2.00000005", inputs="x[2] in [0, 2.0000001]")
    assert check("--coverage", lb=[[1e-9]] * 2).exit_code == 1


def test_entries_follow_the_order_of_unsafe_assertions():
    given("")
    names = " ".join(f"(declare-const {name} Real)" for name in ("X_0", "X_1", "Y_0", "Y_1"))
    box = " ".join(f"(assert (>= X_{k} 0)) (assert (<= X_{k} 2))" for k in (0, 1))
    Path("s.vnnlib").write_text(f"{names} {box} (assert (>= Y_1 9)) (assert (<= Y_0 0.5))")
    for lb, code in ([6.9, 0.4], 0), ([0.4, 6.9], 1):
        assert check("--coverage", "--spec", "s.vnnlib", lb=[lb] * 2).exit_code == code


@pytest.mark.parametrize(
    ("requirement", "leaves", "message"),
    [
        ("require y >= -9", {}, "leaf 0 has 1 bound(s), but the spec has 2"),
        ("require y[0] >= 0", {"root": ([0], [1]), "lo": [[0]] * 2, "hi": [[1]] * 2}, "has 1 inputs"),
        ("require y[0] >= 0 }\nproperty q { require y[0] >= 0", {}, "one property"),
        ("runs a, b\nrequire a.y[0] >= 0", {}, "several runs"),
        ("assume x[0] >= 3\nrequire y[0] >= 0", {}, "is empty"),
        ("require true", {}, "no comparison"),
    ],
)
def test_an_artifact_must_fit_the_spec(requirement, leaves, message):
    given(requirement)
    result = check(lb=[[0.4]] * 2, **leaves)
    assert result.exit_code == 2 and message in result.stderr


def export(out="a.json"):
    assert cli("certify", "s.prop", "--model", "m.onnx", "--no-attack", "--certificate", "proof").exit_code == 0
    return cli("leaves", "export", "proof", "s.prop", "--model", "m.onnx", "-o", out)


@pytest.mark.parametrize("requirement", ["-13.8 <= y[0] <= -0.9", "y[0] >= -13.8 and (y[1] >= 0.5 or y[1] <= 0.8)"])
def test_an_exported_proof_checks_until_a_leaf_is_dropped(requirement):
    given(f"require {requirement}", DEEP, "x[2] in [-0.9, 0.7] normalized(0.1, 0.7)")
    assert export().exit_code == 0
    result = cli("leaves", "check", "a.json", "--coverage", *SUBJECT)
    assert result.exit_code == 0 and "proved with coverage" in result.stdout
    document = json.loads(Path("a.json").read_text())
    assert len(document["leaves"]) > 2
    del document["leaves"][1]
    Path("a.json").write_text(json.dumps(document))
    assert "do not cover" in cli("leaves", "check", "a.json", "--coverage", *SUBJECT).stderr


@pytest.mark.parametrize(
    ("requirement", "cause"),
    [
        ("require x[0] + x[1] >= 0", "a tie"),
        ("require y[1] >= 0 or y[1] <= 0.0001", "a mix"),
        ("assume x[0] <= 0.5 or x[0] >= 1\nrequire y[0] >= 0", "not one box"),
        ("assume x[0] <= x[1]\nrequire y[1] <= 0.1", "not one box"),
    ],
)
def test_export_names_what_the_format_cannot_express(requirement, cause):
    given(requirement)
    result = export()
    assert result.exit_code == 2 and cause in result.stderr and not Path("a.json").exists()


def test_export_refuses_neuron_splits():
    stored = DATA / "stored" / "v1" / "certificates"
    certificate, spec, model = (stored / f"neuron_splits.{suffix}" for suffix in ("cert", "prop", "onnx"))
    result = cli("leaves", "export", certificate, spec, "--model", model, "-o", "a.json")
    assert result.exit_code == 2 and "it splits neurons" in result.stderr


def test_export_needs_a_certificate_that_checks_and_keeps_its_inputs():
    given("require y[0] >= 0.5")
    assert all("is an input" in export(name).stderr for name in ("proof", "s.prop", "m.onnx"))
    given("require y[0] >= 1.5")
    assert "does not prove" in cli("leaves", "export", "proof", "s.prop", "--model", "m.onnx", "-o", "a.json").stderr
