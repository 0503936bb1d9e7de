"""How far `certify` and `repair` run past their time-out when they report on a large family.

python benchmarks/timeouts.py
"""

import tempfile
from pathlib import Path

from measuring import EXAMPLES, PROPC, measure, record

SECONDS = 6
FAMILY = """input x[2] in [-1, 1]
output y[2]
property p for i in range(100000) {{ assume abs(x - i / 100000) <= 0.001  require abs(y) <= {limit} }}
"""
ALL_REPORTS = ["--json", "r.json", "--junit", "r.xml", "--html", "r.html", "--certificate", "r.cert"]
CASES = {
    "JSON": ("0.1", ["certify", "--json", "r.json"]),
    "packed JSON": ("0.1", ["certify", "--json", "r.json.gz"]),
    "every report": ("0.1", ["certify", *ALL_REPORTS]),
    "a limit for each member": ("0.1 + i / 1000000", ["certify", "--json", "r.json"]),
    "counterexamples": ("0.001", ["certify", *ALL_REPORTS]),
    "repair": ("0.001", ["repair", "-o", "fixed.onnx", *ALL_REPORTS]),
}


def main() -> None:
    print(f"| With a time-out of {SECONDS} s | Seconds |\n| --- | --- |")
    longest = 0.0
    with tempfile.TemporaryDirectory() as scratch:
        for name, (limit, words) in CASES.items():
            Path(scratch, "family.prop").write_text(FAMILY.format(limit=limit))
            model = EXAMPLES / "controller.onnx"
            run = measure(PROPC, *words, "family.prop", "--model", model, "--timeout", SECONDS, cwd=scratch)
            assert run.code != 2, run.stderr
            print(f"| {name} | {run.seconds:.1f} |")
            longest = max(longest, run.seconds)
    record("report overrun", longest - SECONDS)


if __name__ == "__main__":
    main()
