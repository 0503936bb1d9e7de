"""Writes a report's files."""

from __future__ import annotations

from collections.abc import Sequence
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING

from propc.speclang.files import StrPath, check_writable, protecting, write_atomically

if TYPE_CHECKING:
    from propc.repair_report import RepairReport
    from propc.report import Report


def save(
    report: Report,
    repair: RepairReport | None,
    json: StrPath | None,
    junit: StrPath | None,
    html: StrPath | None,
    plot: Sequence[str],
) -> None:
    texts = {}
    if json:
        from propc.reports.document import document

        texts[json] = dumps(document(report, repair), indent=1, allow_nan=False) + "\n"
    if junit:
        from propc.reports.junit import junit_xml

        texts[junit] = junit_xml(report)
    if html:
        from propc.reports.page import page

        texts[html] = page(report, plot, repair)
    with protecting(report.inputs):
        check_writable(Path(path) for path in (json, junit, html) if path)
        write_atomically({Path(path): text.encode() for path, text in texts.items()})
