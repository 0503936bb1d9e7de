"""Exit code 1 means violated or rejected, whatever goes wrong."""

import json
import os
import subprocess
import sys
from pathlib import Path

import click
import pytest
from helpers import DATA, EXAMPLES, cli

SPEC, MODEL = EXAMPLES / "controller.prop", EXAMPLES / "controller.onnx"
QUERY = DATA / "edge_cases" / "touch_nonstrict"
needs_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="this system has no /dev/full")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("false.prop").write_text('input x[2] in [-1, 1]\noutput y[2]\nproperty p "≤ 0" { require y <= 0 }', "utf-8")


def shell(line, *words, **options):
    """`line` is a shell command, in which "$@" runs propc with `words`."""
    command = ["sh", "-c", line, "sh", sys.executable, "-m", "propc", *map(str, words)]
    return subprocess.run(command, text=True, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options)


@needs_full_device
@pytest.mark.parametrize(
    ("spec", "outcome", "redirection"),
    [
        (SPEC, "certified", ">/dev/full"),
        ("false.prop", "violated", ">/dev/full 2>&1"),
        (SPEC, "certified", ">&- 2>&-"),
    ],
)
def test_the_reports_are_written_when_stdout_is_not(spec, outcome, redirection):
    result = shell(f'"$@" {redirection}', "certify", spec, "--model", MODEL, "--json", "r.json")
    assert result.returncode == 2 and json.loads(Path("r.json").read_text())["outcome"] == outcome
    assert result.stderr in ("", "error: cannot write to stdout: No space left on device\n")


@pytest.mark.parametrize(
    "words",
    [
        ["--help"],
        ["--version"],
        ["lint", SPEC],
        ["vnnlib2prop", QUERY / "spec.vnnlib"],
        ["verify", QUERY / "spec.vnnlib", "--network", QUERY / "model.onnx"],
        ["leaves", "check"],
    ],
    ids=lambda words: words[0],
)
def test_a_closed_pipe_is_an_error(words):
    reader, writer = os.pipe()
    os.close(reader)
    result = shell('"$@"', *words, stdout=writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (2, "error: cannot write to stdout: Broken pipe\n")


@needs_full_device
@pytest.mark.parametrize(
    ("words", "code"),
    [
        (["certify", "missing.prop", "--model", MODEL], 2),
        (["no-such-command"], 2),
        (["verify", SPEC, "--network", MODEL], 0),
    ],
)
def test_a_lost_diagnostic_leaves_the_exit_code(words, code):
    assert shell('"$@" 2>/dev/full', *words).returncode == code


def test_a_report_that_cannot_be_written_is_an_error_and_leaves_the_old_one():
    Path("r.json").write_text("old")
    result = shell('ulimit -f 0; "$@"', "certify", "false.prop", "--model", MODEL, "--json", "r.json")
    assert result.returncode == 2 and "cannot write r.json" in result.stderr and "Traceback" not in result.stderr
    assert Path("r.json").read_text() == "old" and not list(Path().glob("*.partial"))


def test_a_report_is_not_the_file_that_stdout_goes_to():
    result = shell('"$@" >r.json', "certify", SPEC, "--model", MODEL, "--json", "r.json")
    assert result.returncode == 2 and "the same file as the output" in result.stderr


def test_text_that_does_not_fit_the_encoding_is_escaped():
    result = shell('PYTHONIOENCODING=latin-1 "$@"', "certify", "false.prop", "--model", MODEL)
    assert result.returncode == 1 and 'p: violated  "\\u2264 0"' in result.stdout


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (KeyError("planted"), 2, "a fault in propc"),
        (EOFError(), 2, "a fault in propc"),
        (click.FileError("planted"), 2, "a fault in propc"),
        (BrokenPipeError(32, "Broken pipe"), 2, "Broken pipe"),
        (MemoryError(), 2, "out of memory"),
        (KeyboardInterrupt(), 3, "interrupted"),
    ],
)
def test_an_unexpected_exception_is_no_verdict(monkeypatch, error, code, message):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("propc.api.load", fail)
    result = cli("certify", SPEC, "--model", MODEL)
    assert result.exit_code == code and message in result.stderr
