"""The commands that answer as a VNN-LIB solver does."""

from __future__ import annotations

import gc
from collections import Counter
from pathlib import Path

import click

from propc.cli.options import (
    ATTACK,
    FILE,
    Opener,
    deadline,
    model_option,
    takes_spec,
)
from propc.runtime.clock import Deadline


@click.command()
@takes_spec
@model_option("--network", True, "The ONNX network. Repeat it, with names, for a query of several.")
@click.option("--timeout", type=float, help="In seconds. By default there is none.")
@ATTACK
def verify(open_spec: Opener, models: dict[str, str], timeout: float | None, attack: bool) -> None:
    """Answer the VNN-LIB query SPEC with sat, unsat, unknown or timed-out."""
    from propc.api import run_search
    from propc.notes import solver_notes
    from propc.queries import solver_output
    from propc.runtime.search.decide import Options

    report = run_search(open_spec, models, deadline(timeout), Options(attack, is_query=True), True)
    click.echo(solver_output(report))
    for note in solver_notes(report):
        click.echo(note, err=True)


@click.command()
@click.argument("instances", type=FILE)
@click.option("-o", "--output", type=FILE, required=True, help="The CSV file of results.")
@click.option("--timeout", type=float, help="Seconds for each instance, in place of the list's own.")
@ATTACK
def suite(instances: Path, output: Path, timeout: float | None, attack: bool) -> None:
    """Answer every query in INSTANCES, a CSV file of onnx,vnnlib,timeout."""
    from propc.queries import run_suite

    clock = Deadline(timeout)
    gc.enable()
    verdicts = run_suite(instances, output, timeout, attack)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(verdicts).most_common())
    click.echo(f"{len(verdicts)} instance(s) in {clock.elapsed:.1f} s: {counts}")


COMMANDS = [verify, suite]
