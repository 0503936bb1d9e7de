"""The commands that make and check proofs."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from propc.cli.options import (
    UNDECIDED,
    VIOLATED,
    Opener,
    deadline,
    model_option,
    takes_search_options,
    takes_spec,
)
from propc.cli.outputs import Outputs, takes_outputs
from propc.cli.paths import INPUT
from propc.runtime.clock import DEFAULT_TIMEOUT

if TYPE_CHECKING:
    from propc.runtime.search.options import Options


@click.command()
@takes_spec
@model_option("--model", True, "The ONNX network. Repeat it, with names, for a spec of several.")
@click.option("--timeout", type=float, default=DEFAULT_TIMEOUT, show_default=True, help="In seconds; `inf` for none.")
@takes_outputs
@takes_search_options
def certify(open_spec: Opener, models: dict[str, str], timeout: float, outputs: Outputs, options: Options) -> None:
    """Prove that a network meets SPEC, or show a counterexample."""
    from propc.api import run_search

    clock = deadline(timeout)
    search = clock.within()
    report = run_search(open_spec, models, search, options, True, watch=outputs.timer(search).watch)
    click.echo(report)
    outputs.write(report, clock)
    sys.exit({"certified": 0, "violated": VIOLATED}.get(report.outcome, UNDECIDED))


@click.command()
@click.argument("certificate", type=INPUT)
@takes_spec
@model_option("--model", True, "The ONNX network. Repeat it, with names, for a spec of several.")
def check(open_spec: Opener, certificate: Path, models: dict[str, str]) -> None:
    """Redo the proofs in CERTIFICATE, from SPEC and the network alone."""
    from propc import api

    report = api.check(certificate, open_spec(), models)
    click.echo(report)
    sys.exit(0 if report.accepted else VIOLATED)


COMMANDS = [certify, check]
