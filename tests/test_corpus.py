"""Public benchmarks, with their published verdicts."""

import csv
import re

import numpy as np
import onnxruntime
import pytest
from helpers import ACASXU, CORPUS, EXAMPLES, acasxu, cli, is_violated, meaning, needs_corpus

import propc
from propc.compiler.feasibility import can_hold
from propc.compiler.matrices import matrix_margins
from propc.compiler.passes import Simplifier
from propc.speclang.formula import And, Not

pytestmark = needs_corpus


def rows(path):
    return list(csv.reader(path.open()))


def test_all_of_acas_xu_is_decided_as_published(tmp_path):
    cli("suite", ACASXU / "instances.csv", "-o", tmp_path / "out.csv")
    assert sorted(row[:3] for row in rows(tmp_path / "out.csv")[1:]) == sorted(rows(ACASXU / "expected.csv"))


def test_every_acas_xu_witness_replays_and_no_bound_hides_it():
    onnxruntime.set_default_logger_severity(3)
    for model, query, _ in (row for row in rows(ACASXU / "expected.csv") if row[2] == "sat"):
        spec = propc.load(ACASXU / query)
        output = cli("verify", ACASXU / query, "--network", ACASXU / model).stdout
        x = [float(value) for value in re.findall(r"\(X_\d (\S+?)\)", output)]
        session = onnxruntime.InferenceSession(ACASXU / model)
        y = session.run(None, {"input": np.float32(x).reshape(1, 1, 1, 5)})[0].ravel()
        assert is_violated(spec, x, y)
        assert not propc.certify(spec, ACASXU / model, attack=False, timeout=0.4).certified


@pytest.mark.parametrize("number", range(1, 11))
def test_acas_xu_properties_survive_translation(tmp_path, number):
    query = ACASXU / "vnnlib" / f"prop_{number}.vnnlib"
    cli("vnnlib2prop", query, "-o", tmp_path / "p.prop")
    original, translated = propc.load(query), propc.load(tmp_path / "p.prop")
    for key, array in original.matrices().items():
        assert np.array_equal(translated.matrices()[key], array), key
    listed = [row for row in rows(ACASXU / "expected.csv") if row[1] == f"vnnlib/{query.name}"]
    for model, _, verdict in listed[:2] + listed[2:][-1:]:
        assert cli("verify", tmp_path / "p.prop", "--network", ACASXU / model).stdout.split()[0] == verdict


@pytest.mark.parametrize(
    ("number", "net"), [*((k, "1_1") for k in range(1, 7)), (7, "1_9"), (8, "2_9"), (9, "3_3"), (10, "4_5")]
)
def test_the_readable_acas_xu_properties_are_the_published_ones(number, net):
    spec = propc.load(EXAMPLES / "acasxu.prop", properties=f"phi{number}")
    own, published = spec.matrices(), propc.load(ACASXU / "vnnlib" / f"prop_{number}.vnnlib").matrices()
    for end in ("lower", "upper"):
        np.testing.assert_allclose(sorted(own[end].tolist()), sorted(published[end].tolist()), atol=1e-6)
    y, members = np.random.default_rng(0).normal(size=(200, 5)) * 4, np.zeros(200, int)
    signs = [matrix_margins(arrays, y, y, members).min(axis=1) > 0 for arrays in (own, published)]
    assert np.array_equal(*signs)
    result = cli("verify", spec.path, "--property", f"phi{number}", "--network", acasxu(net))
    assert result.stdout.split()[0] == ("sat" if number in (7, 8) else "unsat")


def test_acas_xu_in_physical_units():
    result = cli("certify", EXAMPLES / "acasxu.prop", "--model", acasxu("2_1"), "--property", "phi2")
    shown = {name: float(value) for name, value in re.findall(r"(\w+) = (\S+) (?:ft|rad)", result.stdout)}
    assert result.exit_code == 1 and "Counterexample to argmax(score) != coc" in result.stdout
    assert 55947.691 <= shown["rho"] <= 60760 and shown["v_own"] >= 1145 and shown["v_int"] <= 60
    x = (np.array(list(shown.values())) - [19791.091, 0, 0, 650, 600]) / [60261, 2 * np.pi, 2 * np.pi, 1100, 1200]
    scores = onnxruntime.InferenceSession(acasxu("2_1")).run(None, {"input": np.float32(x).reshape(1, 1, 1, 5)})[0]
    assert scores.argmax() == 0


@pytest.mark.parametrize("family", ["tiny", "rl_benchmarks", "reach_prob_density", "linearizenn", "safenlp"])
@pytest.mark.parametrize("attack", ["--attack", "--no-attack"])
def test_other_dense_families_never_contradict_their_verdicts(tmp_path, family, attack):
    folder = CORPUS / "instances" / family
    cli("suite", folder / "instances.csv", "-o", tmp_path / "out.csv", "--timeout", 0.5, attack)
    found = {(model, query): verdict for model, query, verdict, _ in rows(tmp_path / "out.csv")}
    assert "unsat" in found.values()
    for model, query, verdict in rows(folder / "expected.csv"):
        assert found[model, query] in (verdict, "unknown", "timeout")


def is_malformed(path):
    return "malformed" in path.parts or "v2_acc_nonlinear" in path.parts


def is_within(spec, other):
    """Whether `other` is violated wherever `spec` is, decided exactly."""

    def violations(candidate):
        for (case,) in (prop.cases for prop in candidate.compiled.members()):
            for box in case.region.boxes:
                yield box, And((case.region.condition, Not(And(tuple(r.formula for r in case.requirements)))))

    def ends(box):
        return box.lower.nearest.tolist(), box.upper.nearest.tolist()

    return all(
        can_hold(
            Simplifier()(And((bad, *(Not(f) for b, f in violations(other) if ends(b) == ends(box))))), [box], 10**8
        )
        is False
        for box, bad in violations(spec)
    )


def specs():
    """Every odd spec, and the smallest file of each benchmark family."""
    families = (
        sorted(folder.rglob("*.vnnlib*"), key=lambda p: p.stat().st_size) for folder in CORPUS.glob("instances/*")
    )
    chosen = [*CORPUS.glob("specs/**/*.vnnlib*"), *(files[0] for files in families)]
    return [pytest.param(path, id=path.name) for path in sorted(chosen)]


@pytest.mark.parametrize("path", specs())
def test_specs_compile_and_survive_translation_and_export(tmp_path, path):
    if is_malformed(path):
        with pytest.raises(propc.PropcError, match=re.escape(path.name) + r":\d+:\d+"):
            propc.load(path)
        return
    spec = propc.load(path)
    expected = meaning(spec)
    cli("vnnlib2prop", path, "-o", tmp_path / "out.prop")
    spec.save(tmp_path / "out.onnx", check_torch=False)
    assert meaning(propc.load(tmp_path / "out.prop")) == expected == meaning(propc.load(tmp_path / "out.onnx"))
    written = propc.load(spec.save(tmp_path / "out.vnnlib")[0])
    if meaning(written) != expected:  # It was multiplied out, or its equal boxes were merged.
        assert is_within(spec, written) and is_within(written, spec)


def test_twins_compile_to_the_same_matrices():
    folder = CORPUS / "specs" / "v2" / "converted"
    for new, old in rows(folder / "twins.csv"):
        first, second = propc.load(folder / new).matrices(), propc.load(folder / old).matrices()
        assert first.keys() == second.keys()
        assert all(np.array_equal(first[key], second[key]) for key in first.keys() - {"property_names"}), new
