"""The VNN-LIB solver command line, and VNN-COMP's scripts."""

import os
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest
from helpers import ROOT, cli, identity, mlp

import propc

QUERY = """(vnnlib-version <2.0>)
(declare-network f (declare-input A {0} [1,2]) (declare-hidden H {0} [1,1] "h0") (declare-output B {0} []))
(declare-network g (equal-to f) (declare-input C {0} [1,2]) (declare-output D {0} []))
(assert (== A[0,0] 0.5)) (assert (== A[0,1] 0.25)) (assert (== C[0,0] 0.00000095367431640625)) (assert (== C[0,1] 0.0))
(assert ({1} B D))
"""
VALUES = {"A": [[0.5, 0.25]], "H": [[0.75]], "B": 1.5, "C": [[2**-20, 0]], "D": 2**-19}
FLAT = "(declare-const X_0 Real) (declare-const Y_0 Real) (assert (>= X_0 0)) (assert (<= X_0 1)) (assert (>= Y_0 {}))"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp([([[1, 1]], [0]), ([[2]], [0])]), "m.onnx")
    onnx.save(mlp([([[1, 1]], [0]), ([[3]], [0])]), "other.onnx")
    onnx.save(identity(1), "one $HOME.onnx")
    queries = {"real": QUERY.format("real", ">"), "float32": QUERY.format("float32", ">")}
    queries |= {"unsat": QUERY.format("real", "<"), "float64": QUERY.format("float64", ">")}
    for name, text in (queries | {"reached": FLAT.format(1), "beyond": FLAT.format(2)}).items():
        (tmp_path / f"{name}.vnnlib").write_text(text)


def test_name_and_version():
    assert (cli("--name").stdout, cli("--version").stdout) == ("propc\n", f"{propc.__version__}\n")


def test_supports_answers_one_capability():
    def lines(flag):
        return cli("supports", flag).stdout.splitlines()

    assert lines("--vnnlib-versions") == ["1.0", "2.0"]
    assert lines("--multiple-inputs-output-theories") == lines("--multiple-input-output-theories") == ["SIO", "MIO"]
    assert "POLY" not in lines("--arithmetic-complexity-theories")
    assert lines("--onnx-element-types") == ["real", "float32", "float64"]
    assert {"Gemm", "Relu"} < set(lines("--onnx-operators"))
    assert all(map(onnx.defs.has, lines("--onnx-operators")))
    assert cli("supports").exit_code == cli("supports", "--vnnlib-versions", "--onnx-operators").exit_code == 2


def test_the_reported_opsets_run():
    for opset in cli("supports", "--onnx-opset-versions").stdout.split():
        model = identity(1)
        model.opset_import[0].version = int(opset)
        onnx.save(model, "m.onnx")
        assert cli("verify", "beyond.vnnlib", "--network", "N=m.onnx").stdout == "unsat\n"


def test_an_assignment_follows_the_declarations():
    lines = cli("verify", "real.vnnlib", "--network", "f=m.onnx", "--timeout", 20).stdout.splitlines()
    assert lines[:8] == ["sat", "A real [1,2]", "0.5", "0.25", "H real [1,1]", "0.75", "B real []", "1.5"]
    assert lines[8:] == ["C real [1,2]", "0.00000095367431640625", "0.0", "D real []", "0.0000019073486328125"]


@pytest.mark.parametrize(
    ("flag", "sort", "dtype"),
    [("--serialise-assignments", "float32", np.float32), ("--assignments", "real", np.float64)],
)
def test_a_serialised_assignment(tmp_path, flag, sort, dtype):
    assert cli("verify", "unsat.vnnlib", "--network", "f=m.onnx", flag, "a/b").stdout == "unsat\n"
    assert not (tmp_path / "a").exists()
    assert cli("verify", f"{sort}.vnnlib", "--network", "f=m.onnx", flag, "a/b").stdout == "sat\n"
    arrays = {path.stem: onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in tmp_path.glob("a/b/*")}
    assert {name: array.tolist() for name, array in arrays.items()} == VALUES
    assert all(array.dtype == dtype for array in arrays.values())


@pytest.mark.parametrize(
    "words",
    [
        "real.vnnlib",
        "real.vnnlib --network f=m.onnx --network g=m.onnx",
        "float64.vnnlib --network f=m.onnx",
        "real.vnnlib --network f=m.onnx --assignments m.onnx",
        "real.vnnlib --network f=m.onnx --assignments m.onnx/inside",
    ],
)
def test_errors_go_to_stderr(words):
    result = cli("verify", *words.split())
    assert (result.exit_code, result.stdout) == (2, "") and "error" in result.stderr.lower()


@pytest.mark.parametrize(
    ("models", "query", "timeout", "start"),
    [
        ("one $HOME.onnx", "reached", 20, "sat\n((X_0 1.0)\n (Y_0 1.0))\n"),
        ("one $HOME.onnx", "beyond", 20.0, "unsat\n"),
        ("one $HOME.onnx", "beyond", 0, "timeout\n"),
        ("[('f', 'm.onnx'), ('g', 'm.onnx')]", "real", 20, "sat\nA real [1,2]\n"),
        ("[('f', 'm.onnx'), ('g', 'other.onnx')]", "real", 20, "error\n"),
        ("[('f', ", "real", 20, "error\n"),
        ("missing.onnx", "beyond", 20, "error\n"),
    ],
)
def test_the_result_file(tmp_path, models, query, timeout, start):
    (tmp_path / "result").write_text("stale")
    code = cli("vnncomp", models, f"{query}.vnnlib", "result", timeout).exit_code
    assert (tmp_path / "result").read_text().startswith(start) and code == (2 if start == "error\n" else 0)


def test_the_scripts(tmp_path):
    launcher = tmp_path / "propc"
    launcher.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m propc "$@"\n')
    launcher.chmod(0o755)

    def script(name, *words):
        environment = os.environ | {"PROPC": str(launcher)}
        return subprocess.run([ROOT / "vnncomp" / f"{name}.sh", *words], env=environment, capture_output=True)

    instance = ["v1", "any", "one $HOME.onnx", "beyond.vnnlib"]
    assert b"certified" in script("prepare_instance", *instance).stdout
    assert script("run_instance", *instance, "the result", "20").returncode == 0
    assert (tmp_path / "the result").read_text() == "unsat\n"
    for wrong in (script("install_tool", "v2"), script("prepare_instance"), script("run_instance", *instance)):
        assert wrong.returncode == 2 and wrong.stderr.startswith(b"usage:")
