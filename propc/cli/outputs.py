"""The files that `certify` and `repair` write on request."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from propc.cli.options import Command
from propc.cli.paths import OUTPUT
from propc.runtime.clock import Deadline
from propc.speclang.files import packed_for

if TYPE_CHECKING:
    from propc.repair_report import RepairReport
    from propc.report import Report
    from propc.reports.timing import ReportTimer

# Shares of the time-out. Pictures take what they get, and packing a proof takes far less time than finding it.
_PICTURE_SHARE, _MOST_PICTURE_SECONDS = 0.1, 12.0
_CERTIFICATE_SHARE, _MOST_CERTIFICATE_SECONDS = 0.01, 60.0


@dataclass(frozen=True)
class Outputs:
    certificate: Path | None
    json: Path | None
    junit: Path | None
    html: Path | None
    plot: tuple[str, ...]

    def timer(self, search: Deadline) -> ReportTimer:
        """It ends `search` in time for these files."""
        from propc.reports.timing import Form, ReportTimer

        forms, seconds = [], 0.0
        if self.json:
            from propc.reports.document import json_text

            forms.append(Form(partial(_content, self.json, json_text)))
        if self.junit:
            from propc.reports.junit import junit_xml

            forms.append(Form(partial(_content, self.junit, junit_xml)))
        if self.html:
            from propc.reports.page import MOST_PROPERTIES, page

            forms.append(Form(partial(page, deadline=Deadline(0)), MOST_PROPERTIES))
            seconds += min(_PICTURE_SHARE * search.left, _MOST_PICTURE_SECONDS)
        if self.certificate:
            seconds += min(_CERTIFICATE_SHARE * search.left, _MOST_CERTIFICATE_SECONDS)
        return ReportTimer(search, forms, seconds)

    def write(self, report: Report, deadline: Deadline, repair: RepairReport | None = None) -> None:
        from propc.reports.files import save

        if self.certificate and report.certified:
            report.save_certificate(self.certificate)
        elif self.certificate:
            click.echo(f"{self.certificate} is not written, since the outcome is {report.outcome}", err=True)
        save(report, repair, self.json, self.junit, self.html, self.plot, deadline)


def _content(path: Path, render: Callable[[Report], str], report: Report) -> bytes:
    return packed_for(path, render(report).encode())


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
