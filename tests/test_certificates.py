"""Certificate files: stored ones, damaged ones, and `propc check`."""

import json
import shutil
import subprocess
import sys
import zlib

import numpy as np
import onnx
import pytest
from checking import accepts, subjects
from helpers import DATA, cli
from onnx import numpy_helper

import propc
from propc.checking import check_proofs
from propc.compiler.system import Models
from propc.runtime.checker.certificate import dump_certificate, parse_certificate
from propc.runtime.checker.steps import Close, Delegate, Prove, ProveExactly, Split, Tighten
from propc.speclang.errors import PropcError

STORED = DATA / "stored" / "v1" / "certificates"
# For each sample, a value of its `limit` that makes it just false.
FALSE_LIMITS = {
    "input_splits": 4.45,
    "neuron_splits": -6.5,
    "tie": "-1e-30",
    "family": 3.17,
    "two_runs": 0.055,
    "curves": 0.4,
}
MUTATIONS = 200  # For each sample.
MAGIC = b"propc certificate\n"


def files(name, folder=STORED):
    return [folder / f"{name}.{suffix}" for suffix in ("cert", "prop", "onnx")]


def stored_proofs(name):
    return parse_certificate(files(name)[0].read_bytes(), name)


@pytest.mark.parametrize("name", FALSE_LIMITS)
def test_stored_and_fresh_certificates_check(name, tmp_path):
    certificate, spec, model = files(name)
    propc.certify(spec, model, attack=False).save_certificate(tmp_path / "fresh")
    assert propc.check(certificate, spec, model).accepted and propc.check(tmp_path / "fresh", spec, model).accepted


def test_the_stored_certificates_use_every_step_and_rule():
    proofs = [proof for name in FALSE_LIMITS for proof in stored_proofs(name)]
    steps = [step for proof in proofs for step in proof.steps]
    assert set(map(type, steps)) == {Tighten, Split, Delegate, Prove, ProveExactly, Close}
    assert any(proof.by_slopes for proof in proofs) and any(len(proof.roots) > 2 for proof in proofs)
    assert any(step.multipliers.any() for step in steps if isinstance(step, Prove))


def mutated_array(array, random):
    array, choice = array.copy(), random.integers(10)
    if choice < 7 and array.size:
        place = random.integers(array.size)
        if array.dtype.kind == "f":
            moved = array.flat[place] + random.normal() * np.array([1e-3, 0.1, 10])
            array.flat[place] = random.choice([*moved, *moved, np.nan, np.inf, -1, 0, 3e38, -3e38, 1e-45])
        else:
            array.flat[place] = random.choice([0, -1, -7, 255, 2**31 - 1, *random.integers(40, size=4), array.flat[0]])
        return array
    shapes = array[..., 1:], array.ravel()[:, None], array.ravel(), array.T, np.concatenate([array, array], axis=-1)
    return shapes[random.integers(len(shapes))]


def mutated_steps(steps, random):
    steps, place = list(steps), random.integers(len(steps))
    step, choice = steps[place], random.integers(10)
    if choice == 0:
        del steps[place]
    elif choice == 1:
        steps.insert(random.integers(len(steps)), step)
    elif choice == 2:
        steps[place:] = [Close(step.domains)][: random.integers(2)]
    elif choice == 3 and isinstance(step, Prove):
        steps[place] = (Prove if isinstance(step, ProveExactly) else ProveExactly)(*step)
    elif choice == 4 and isinstance(step, Prove):  # One leaf loses its proof.
        kept = np.arange(len(step.domains)) != random.integers(len(step.domains))
        names = "domains", "clauses", "mixes", "slopes", "multipliers"
        steps[place] = step._replace(**{name: getattr(step, name)[..., kept] for name in names})
    else:
        field = random.choice(step._fields)
        steps[place] = step._replace(**{field: mutated_array(getattr(step, field), random)})
    return steps


def mutated_file(proofs, random):
    proofs, place, choice = list(proofs), random.integers(len(proofs)), random.integers(12)
    proof = proofs[place]
    if choice == 3:
        proofs[place] = proof._replace(roots=mutated_array(proof.roots, random), by_slopes=random.random() < 0.3)
    elif choice > 3:
        proofs[place] = proof._replace(steps=mutated_steps(proof.steps, random))
    content = dump_certificate(proofs)
    if choice > 2:
        return content
    body = bytearray(content if choice == 0 else zlib.decompress(content[len(MAGIC) :]))
    if random.random() < 0.3:
        del body[random.integers(len(body)) :]
    else:
        body[random.integers(len(body))] ^= 1 << int(random.integers(8))
    return bytes(body) if choice == 0 else MAGIC + zlib.compress(body)


def pushed(model, name):
    """With a last layer that breaks the sample's spec."""
    model = onnx.load(model)
    weight, bias = model.graph.initializer[-2:]
    tensor, factor, shift = (bias, 1, 0.05) if name in ("tie", "curves") else (weight, 1.2, 0)
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * factor + shift, tensor.name))
    return model


@pytest.mark.parametrize("name", FALSE_LIMITS)
@pytest.mark.parametrize("changed", ["spec", "model"])
def test_no_mutation_makes_a_false_claim_pass_or_crashes(name, changed):
    (_, spec, model), random = files(name), np.random.default_rng([len(changed), *name.encode()])
    spec = propc.load(spec, defines={"limit": FALSE_LIMITS[name]} if changed == "spec" else {})
    model = pushed(model, name) if changed == "model" else model
    assert propc.certify(spec, model, timeout=20).outcome == "violated"
    assert not accepts(stored_proofs(name), spec, model)

    (subject,), models = subjects(spec, model), Models(spec.compiled, model)
    forged = [proof._replace(claim=subject.claim.digest, models=subject.model_digests) for proof in stored_proofs(name)]
    assert "is not shown" in str(check_proofs(forged, spec.compiled, models))
    replayed = 0
    for _ in range(MUTATIONS // 2):
        try:
            proofs = parse_certificate(mutated_file(forged, random), name)
        except PropcError:
            continue
        report = check_proofs(proofs, spec.compiled, models)
        assert not report.accepted
        replayed += "is not shown" in str(report)
    assert replayed > MUTATIONS // 20


def test_a_proof_needs_every_leaf():
    (_, spec, model), (proof,) = files("input_splits"), stored_proofs("input_splits")
    place = max(k for k, step in enumerate(proof.steps) if isinstance(step, Prove))
    shorter = proof._replace(steps=[*proof.steps[:place], *proof.steps[place + 1 :]])
    assert not accepts([shorter], propc.load(spec), model)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (Tighten(np.zeros(1), np.array([10**9, 0])), "effort is out of range"),
        (Tighten(np.zeros(1 << 20), np.array([1, 0])), "too many domains"),
        (Split(np.zeros(1), np.array([-1]), np.zeros(1)), "out of range"),
        (Split(np.zeros(1), np.zeros((1, 0)), np.zeros((1, 0))), "misshapen"),
        (Split(np.zeros(2), np.zeros(2), np.zeros(2)), "invalid"),
        (Close(np.array([-1])), "domain -1 is not open"),
        (Close(np.zeros((1, 1))), "not a list"),
    ],
)
def test_an_invalid_step_is_named(tmp_path, step, message):
    (proof,), (_, spec, model) = stored_proofs("input_splits"), files("input_splits")
    (tmp_path / "c").write_bytes(dump_certificate([proof._replace(steps=[step])]))
    result = cli("check", tmp_path / "c", spec, "--model", model)
    assert result.exit_code == 1 and message in result.stdout


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"version": 2}, "format version 2"),
        ([], "damaged"),
        ({"version": 1, "proofs": [{"arithmetic": "real", "roots": [10**30]}]}, "no proper shape"),
        ({"version": 1, "proofs": [{"arithmetic": "real", "roots": [-1]}]}, "no proper shape"),
        ({"version": 1, "proofs": [{"arithmetic": "float16"}]}, "damaged"),
    ],
)
def test_a_bad_header_is_bad_input(header, message):
    with pytest.raises(PropcError, match=message):
        parse_certificate(MAGIC + zlib.compress(json.dumps(header).encode() + b"\n"), "c")


def test_check_needs_neither_torch_nor_the_search():
    script = """if True:
        import atexit, sys
        atexit.register(lambda: print([m for m in sys.modules if m.startswith(("torch", "propc.runtime.search"))]))
        from propc.cli import commands
        commands(sys.argv[1:])"""
    certificate, spec, model = files("two_runs")
    words = [sys.executable, "-c", script, "check", certificate, spec, "--model", model]
    result = subprocess.run(words, capture_output=True, text=True)
    assert result.returncode == 0 and "p: proved with coverage, valid for float32" in result.stdout
    assert result.stdout.endswith("\n[]\n")


def test_exit_codes():
    certificate, spec, model = files("input_splits")
    for words, code, message in [
        ([certificate, spec, "--model", model], 0, "accepted: 1 of 1"),
        ([certificate, spec, "--model", model, "-D", "limit=5"], 1, "for another spec"),
        ([certificate, spec, "--model", files("tie")[2]], 1, "for another model"),
        ([spec, spec, "--model", model], 2, "is not a propc certificate"),
        ([STORED / "missing", spec, "--model", model], 2, "cannot read"),
    ]:
        result = cli("check", *words)
        assert result.exit_code == code and message in result.output


@pytest.mark.parametrize("name", FALSE_LIMITS)
def test_a_certificate_outlives_the_layout_of_its_spec(tmp_path, name):
    certificate, spec, model = files(name)
    text = "\ufeff# A comment.\n" + spec.read_text().replace("    ", "\t").replace("property p", "property renamed")
    (tmp_path / "s.prop").write_bytes(text.replace("\n", "  \r\n").encode())
    assert propc.check(certificate, tmp_path / "s.prop", model).accepted
    propc.load(spec).save(tmp_path / "spec.onnx", check_torch=False)
    assert propc.check(certificate, tmp_path / "spec.onnx", model).accepted


@pytest.mark.parametrize("target", ["s.prop", "m.onnx", "limits.npy", "link"])
def test_a_certificate_never_overwrites_an_input(tmp_path, monkeypatch, target):
    monkeypatch.chdir(tmp_path)
    shutil.copy(files("tie")[2], "m.onnx")
    np.save("limits.npy", [9.0, 9.0])
    (tmp_path / "s.prop").write_text("data top\ninput x[2] in [0, 1]\noutput y[2]\nproperty p { require y <= top }")
    (tmp_path / "link").symlink_to("m.onnx")
    before = (tmp_path / target).read_bytes()
    result = cli("certify", "s.prop", "--data", "top=limits.npy", "--model", "m.onnx", "--certificate", target)
    assert result.exit_code == 2 and "it is an input" in result.stderr and (tmp_path / target).read_bytes() == before


def test_a_stored_certificate_that_bounds_the_rows_with_the_roots_checks():
    (_, spec, model), certificate = files("family"), STORED / "family.rows.cert"
    steps = [step for proof in parse_certificate(certificate.read_bytes(), "") for step in proof.steps]
    assert any(step.effort.tolist() == [1, 0, 1] for step in steps if isinstance(step, Tighten))
    assert propc.check(certificate, spec, model).accepted
