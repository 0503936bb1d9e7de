"""The side-by-side benchmark, on mock peers."""

import csv
import gzip
import json
import shlex
import subprocess
import sys

import pytest
from helpers import ROOT

PEERS = {
    "honest": "print(open(sys.argv[2]).read())",
    "liar": "print('unsat')",
    "broken": "sys.exit('no licence')",
}


@pytest.mark.skipif(sys.platform != "linux", reason="it pins runs to cores")
def test_peers_are_scored_and_a_run_resumes(tmp_path):
    (family := tmp_path / "corpus" / "toys").mkdir(parents=True)
    (family / "m.onnx").touch()
    for verdict in ("sat", "unsat"):
        (family / f"{verdict}.vnnlib.gz").write_bytes(gzip.compress(verdict.encode()))
    (family / "instances.csv").write_text("m.onnx,sat.vnnlib,9\nm.onnx,unsat.vnnlib,9\n")
    (family / "expected.csv").write_text("m.onnx,sat.vnnlib,sat\nm.onnx,unsat.vnnlib,unsat\n")
    commands = {name: shlex.join([sys.executable, "-S", "-c", f"import sys; {code}"]) for name, code in PEERS.items()}
    (tmp_path / "peers.toml").write_text("".join(f"[{n}]\nsolver = {json.dumps(c)}\n" for n, c in commands.items()))

    def benchmark(tools):
        words = [ROOT / "benchmarks" / "families.py", "corpus", "-o", "out.csv", "--peers", "peers.toml"]
        return subprocess.run([sys.executable, *words, "--tools", tools], cwd=tmp_path, capture_output=True, text=True)

    assert benchmark("honest").stderr.count("honest:") == 2
    second = benchmark(",".join(PEERS))
    assert "honest:" not in second.stderr
    assert "| toys | 2 | 0 of 0 | 2 | 1 (1 wrong) | 0 |" in second.stdout
    assert "contradiction: toys m.onnx sat.vnnlib: expected sat" in second.stdout
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert len(rows) == 6 and {row["note"] for row in rows if row["answer"] == "error"} == {"no licence"}
