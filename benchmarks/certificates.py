"""Certificates for the `unsat` instances of a family: their size, and the cost of checking beside that of the search.

    python benchmarks/certificates.py FOLDER

Times are within one process, and include reading the files. The search's is that of `certify` without the part spent
in the checker. Then each instance is proved for float32, and each certificate is checked in a new process.
"""

import csv
import statistics
import sys
import tempfile
from pathlib import Path
from time import perf_counter

from checker_clock import spent
from measuring import PROPC, measure, record

import propc


def main(folder: Path, scratch: Path) -> None:
    rows = csv.reader((folder / "expected.csv").read_text().splitlines())
    unsat = [(folder / spec, folder / model) for model, spec, verdict in rows if verdict == "unsat"]
    instances = [(scratch / f"{number}.cert", *instance) for number, instance in enumerate(unsat)]
    propc.certify(*unsat[0])  # Loads the kernel.
    spent[0], whole = 0.0, 0.0
    for certificate, spec, model in instances:
        whole += (report := propc.certify(spec, model)).seconds
        report.save_certificate(certificate)
    search, started = whole - spent[0], perf_counter()
    assert all(propc.check(*instance) for instance in instances)
    check, sizes = perf_counter() - started, [certificate.stat().st_size for certificate, _, _ in instances]
    print(f"{len(instances)} instances: certify {whole:.1f} s, of which the search {search:.1f} s")
    print(f"check {check:.1f} s, {check / search:.2f} times the search")
    print(f"size: median {statistics.median(sizes)} bytes, largest {max(sizes)}", flush=True)
    reports = [propc.certify(propc.load(spec, arithmetic="float32"), model, timeout=60) for spec, model in unsat]
    print(f"float32: {sum(map(bool, reports))} proved in {sum(r.seconds for r in reports):.1f} s", flush=True)
    record("check over search", check / search), record("certificate bytes", statistics.median(sizes))
    record("float32 proofs", sum(map(bool, reports)))
    runs = (measure(PROPC, "check", certificate, spec, "--model", model) for certificate, spec, model in instances)
    accepted = [run.seconds for run in runs if "\naccepted: " in run.stdout]
    print(f"{len(accepted)} accepted in a new process")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(sys.argv[1]), Path(name))
