import gzip
import re
import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest
from helpers import DATA, EXAMPLES, cli, identity, run

from propc.runtime.clock import Deadline

SPEC, MODEL = EXAMPLES / "controller.prop", EXAMPLES / "controller.onnx"


def test_the_controller_compiles_and_certifies_from_source_and_artifact(tmp_path):
    assert cli("compile", SPEC, "-o", tmp_path / "spec.onnx", "--check-torch").exit_code == 0
    y = np.array([[0, 0.05], [0.3, -0.1]])
    np.testing.assert_allclose(run(tmp_path / "spec.onnx", y=y), np.hstack([y + 0.1, 0.1 - y]), atol=1e-7)
    results = [cli("certify", spec, "--model", MODEL) for spec in (SPEC, tmp_path / "spec.onnx")]
    assert [result.exit_code for result in results] == [0, 0]
    assert all(result.stdout.count("  certified  y[") == 4 and "float32" in result.stdout for result in results)


def test_a_counterexample_is_shown_in_the_specs_names_and_units(tmp_path):
    (tmp_path / "m.onnx").write_bytes(identity(1).SerializeToString())
    (tmp_path / "s.prop").write_text(
        'param top = 1\ninput gap "m" in [0, 30] normalized(10, 10)\noutput force "N" normalized(0, 50)\n'
        'property gentle "No \x1b[31m jolts" {\n require force <= top }\nproperty other { require true }'
    )
    result = cli("certify", tmp_path / "s.prop", "--model", tmp_path / "m.onnx", "-D", "top=99", "--property", "gentle")
    assert result.exit_code == 1 and "other" not in result.stdout and "\x1b" not in result.stdout
    assert "Counterexample to force <= 99" in result.stdout and "s.prop:5:2" in result.stdout
    assert "    gap = 30 m\n    force = 100 N\n" in result.stdout


def test_a_witness_is_printed_in_the_competitions_format():
    folder = DATA / "edge_cases" / "touch_nonstrict"
    result = cli("verify", folder / "spec.vnnlib", "--network", f"N={folder / 'model.onnx'}")
    assert re.fullmatch(r"sat\n\(\(X_0 0.3828125\)\n \(Y_0 -?0.0\)\)\n", result.stdout) and result.exit_code == 0


def test_no_time_is_exit_3_for_certify_and_an_answer_for_verify():
    assert cli("certify", SPEC, "--model", MODEL, "--timeout", 0).exit_code == 3
    result = cli("verify", SPEC, "--network", MODEL, "--timeout", 0)
    assert (result.exit_code, result.stdout) == (0, "timed-out\n")


def test_a_deadline_returns_while_its_job_is_stuck():
    release, finished = threading.Event(), []
    Deadline(0.01).run(lambda: finished.append(release.wait(60)))
    assert not finished
    release.set()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["certify", "missing.prop", "--model", MODEL], "cannot read missing.prop"),
        (["certify", SPEC, "--model", SPEC], "is not an ONNX file"),
        (["certify", MODEL, "--model", MODEL], "not a compiled spec"),
        (["certify", SPEC, "--model", MODEL, "--timeout", "nan"], "time-out must be"),
        (["certify", SPEC, "--model", MODEL, "--property", "bounded_action"], "did you mean `bounded_actions`"),
        (["certify", SPEC, "--model", MODEL, "-D", "eps"], "expected NAME=VALUE"),
        (["certify", SPEC, "--model", MODEL, "-D", "eps=1"], "no `param eps`"),
        (["compile", SPEC, "-o", "out.txt"], "cannot tell the format"),
        (["compile", SPEC, "-o", "no/such/folder.onnx"], "cannot write"),
        (["compile", SPEC, "-o", "model.onnx", "--model", "model.onnx"], "it is an input"),
        (["compile", "latin.prop", "-o", "out.onnx"], "latin.prop:2: this is not UTF-8"),
        (["compile", "cut.vnnlib.gz", "-o", "out.onnx"], "cannot read cut.vnnlib.gz"),
        (["suite", "latin.prop", "-o", "out.csv"], "not UTF-8"),
        (["suite", "bars.csv", "-o", "out.csv"], "bars.csv:1: expected 2 or 3"),
    ],
)
def test_bad_input_is_exit_2_and_writes_nothing(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    files = {"latin.prop": b"\n# \xe9", "cut.vnnlib.gz": gzip.compress(b"(")[:-4], "bars.csv": b"a|b|1"}
    files["model.onnx"] = MODEL.read_bytes()
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    result = cli(*words)
    assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == files


@pytest.mark.parametrize(
    ("words", "absent"),
    [
        (["--help"], {"torch", "numpy", "onnx"}),
        (["vnnlib2prop", DATA / "edge_cases" / "cnf_blowup" / "spec.vnnlib"], {"torch", "numba", "onnx"}),
        (["compile", SPEC, "-o", "spec.onnx"], {"torch", "numba"}),
        (["certify", SPEC, "--model", MODEL], {"torch"}),
    ],
)
def test_commands_import_only_what_they_need(tmp_path, words, absent):
    (tmp_path / "runtime.py").write_text("raise SystemExit('a user module shadowed ours')")
    command = [sys.executable, "-X", "importtime", "-m", "propc", *map(str, words)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported and not imported & absent


@pytest.mark.parametrize("option", ["--json", "--certificate"])
def test_weights_in_another_file_are_not_written_over(tmp_path, option):
    model, weights = tmp_path / "model.onnx", tmp_path / "weights.bin"
    onnx.save(onnx.load(MODEL), model, save_as_external_data=True, location=weights.name, size_threshold=0)
    before = weights.read_bytes()
    assert "it is an input" in cli("certify", SPEC, "--model", model, option, weights).stderr
    assert weights.read_bytes() == before
