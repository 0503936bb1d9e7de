"""The commands that make and check proofs."""

from __future__ import annotations

import sys

import click

from propc.cli.options import (
    ATTACK,
    UNDECIDED,
    VIOLATED,
    Opener,
    deadline,
    model_option,
    takes_spec,
)
from propc.runtime.clock import DEFAULT_TIMEOUT


@click.command()
@takes_spec
@model_option("--model", True, "The ONNX network. Repeat it, with names, for a spec of several.")
@click.option("--timeout", type=float, default=DEFAULT_TIMEOUT, show_default=True, help="In seconds; `inf` for none.")
@ATTACK
def certify(open_spec: Opener, models: dict[str, str], timeout: float, attack: bool) -> None:
    """Prove that a network meets SPEC, or show a counterexample."""
    from propc.api import run_search
    from propc.runtime.search.decide import Options

    report = run_search(open_spec, models, deadline(timeout), Options(attack), True)
    click.echo(report)
    sys.exit({"certified": 0, "violated": VIOLATED}.get(report.outcome, UNDECIDED))


COMMANDS = [certify]
