"""The files that `certify` and `repair` write on request."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from propc.cli.options import Command
from propc.cli.paths import OUTPUT

if TYPE_CHECKING:
    from propc.repair_report import RepairReport
    from propc.report import Report


@dataclass(frozen=True)
class Outputs:
    certificate: Path | None
    json: Path | None
    junit: Path | None
    html: Path | None
    plot: tuple[str, ...]

    def write(self, report: Report, repair: RepairReport | None = None) -> None:
        if self.certificate and report.certified:
            report.save_certificate(self.certificate)
        elif self.certificate:
            click.echo(f"{self.certificate} is not written, since the outcome is {report.outcome}", err=True)
        (report if repair is None else repair).save(json=self.json, junit=self.junit, html=self.html, plot=self.plot)


def _two_inputs(ctx: click.Context, option: click.Parameter, text: str | None) -> tuple[str, ...]:
    names = tuple(map(str.strip, re.split(r",(?![^\[]*\])", text))) if text else ()
    if text and len(names) != 2:
        raise click.BadParameter("expected two inputs, such as `x[0],x[2]`")
    return names


def takes_outputs(command: Command) -> Command:
    @click.option("--certificate", type=OUTPUT, help="Write the proof here, if everything is certified.")
    @click.option("--json", type=OUTPUT, help="Write the report as JSON.")
    @click.option("--junit", type=OUTPUT, help="Write the report as JUnit XML.")
    @click.option("--html", type=OUTPUT, help="Write the report as one self-contained page.")
    @click.option("--plot", callback=_two_inputs, metavar="A,B", help="The two inputs that the page's pictures show.")
    @wraps(command)
    def with_outputs(*arguments: Any, **others: Any) -> None:
        outputs = Outputs(*(others.pop(name) for name in ("certificate", "json", "junit", "html", "plot")))
        command(*arguments, outputs=outputs, **others)

    return with_outputs
