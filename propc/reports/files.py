"""Writes a report's files."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from propc.runtime.clock import Deadline
from propc.speclang.collector import collector_paused
from propc.speclang.files import StrPath, check_writable, protecting, write_atomically

if TYPE_CHECKING:
    from propc.repair_report import RepairReport
    from propc.report import Report


@collector_paused()
def save(
    report: Report,
    repair: RepairReport | None,
    json: StrPath | None,
    junit: StrPath | None,
    html: StrPath | None,
    plot: Sequence[str],
    deadline: Deadline | None = None,
) -> None:
    """The page comes last, since its pictures take the time that `deadline` then leaves."""
    with protecting(report.inputs):
        check_writable(Path(path) for path in (json, junit, html) if path)
        if json:
            from propc.reports.document import json_text

            _write(json, json_text(report, repair))
        if junit:
            from propc.reports.junit import junit_xml

            _write(junit, junit_xml(report))
        if html:
            from propc.reports.page import page

            _write(html, page(report, plot, repair, deadline))


def _write(path: StrPath, text: str) -> None:
    write_atomically({Path(path): text.encode()})
