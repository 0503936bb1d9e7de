"""What `verify` says on stderr about its answer."""

from collections.abc import Iterator

from propc.report import Report


def solver_notes(report: Report) -> Iterator[str]:
    if empty := [prop.name for prop in report.properties if prop.is_empty]:
        yield f"warning: the input region of `{empty[0]}` is empty, so nothing in it is unsafe"
    if report.certified:
        yield from (f"note: the proof is checked, and {text}" for text in report.coverage)
    if report.outcome == "unknown":
        yield f"note: unknown, because {next(r.reason for r in report.requirements if r.reason)}"
