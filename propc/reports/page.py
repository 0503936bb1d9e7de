"""A report as one page of HTML, with no script and nothing to fetch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from typing import TYPE_CHECKING

from propc import __version__
from propc.counterexample import plain
from propc.report import PropertyReport, Report
from propc.reports.document import Json, describe, evidence_text
from propc.reports.pictures import image_figures, map_figure
from propc.reports.slices import slice_of
from propc.runtime.verdicts.outcomes import WORST_FIRST

if TYPE_CHECKING:
    from propc.repair_report import RepairReport

_MOST_PROPERTIES, _MOST_PICTURED, _MOST_REQUIREMENTS, _MOST_COUNTEREXAMPLES = 200, 12, 100, 3
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def page(report: Report, plot: Sequence[str] = (), repair: RepairReport | None = None) -> str:
    head = f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
    head += (
        f'<meta name="viewport" content="width=device-width, initial-scale=1"><title>propc: {report.outcome}</title>'
    )
    return (
        f'<!DOCTYPE html>\n<html lang="en"><head>{head}</head>\n<body>{fragment(report, plot, repair)}</body></html>\n'
    )


def fragment(report: Report, plot: Sequence[str] = (), repair: RepairReport | None = None) -> str:
    """Its styles reach nothing outside it, so a notebook can show it."""
    counts = Counter(requirement.outcome for requirement in report.requirements)
    summary = ", ".join(f"{counts[outcome]} {outcome}" for outcome in WORST_FIRST if counts[outcome]) or "none decided"
    parts = [
        f"<style>{files(__package__).joinpath('page.css').read_text(encoding='utf-8')}</style>",
        f"<h1>Verification report {_badge(report.outcome)}</h1>",
        _tag("p", f"Requirements: {summary}, in {report.seconds:.2f} s with propc {__version__}."),
    ]
    if repair is not None:
        lines = [f"Repaired in {repair.seconds:.1f} s, and written to {repair.output}." if repair else str(repair)]
        parts.append(
            "<section><h2>Repair</h2>"
            + "".join(_tag("p", line) for line in (*lines, *repair.change_lines()))
            + "</section>"
        )
    listed = sorted(report.properties, key=lambda prop: WORST_FIRST.index(prop.outcome))[:_MOST_PROPERTIES]
    parts += [_property(prop, plot, place < _MOST_PICTURED) for place, prop in enumerate(listed)]
    if len(listed) < len(report.properties):
        parts.append(_tag("p", f"These are the worst {len(listed)} of {len(report.properties)} properties."))
    return '<div class="propc">\n' + "\n".join(parts) + "\n</div>"


def _tag(name: str, text: object) -> str:
    """All that a user wrote passes through here."""
    return f"<{name}>" + "\n".join(escape(plain(line)) for line in str(text).expandtabs(4).split("\n")) + f"</{name}>"


def _badge(outcome: str) -> str:
    return f'<span class="badge {outcome}">{outcome}</span>'


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return "<table><tr>" + "".join(_tag("th", head) for head in heads) + f"</tr>{body}</table>"


def _property(prop: PropertyReport, plot: Sequence[str], is_pictured: bool) -> str:
    data = describe(prop)
    pairs = sorted(
        zip(prop.requirements, data["requirements"], strict=True), key=lambda p: WORST_FIRST.index(p[0].outcome)
    )
    rows = (
        [
            _tag("code", own["text"]),
            _badge(own["outcome"]),
            _tag("span", r.summary),
            _tag("span", own["reason"] or evidence_text(own)),
        ]
        for r, own in pairs[:_MOST_REQUIREMENTS]
    )
    parts = [f"<h2>{_tag('span', prop.name)} {_badge(prop.outcome)}</h2>"]
    parts += [_tag(tag, data[key]) for tag, key in (("p", "description"), ("pre", "source")) if data[key]]
    parts.append(_table(["Requirement", "Outcome", "Margin", "Evidence"], rows))
    if len(pairs) > _MOST_REQUIREMENTS:
        parts.append(_tag("p", f"These are the worst {_MOST_REQUIREMENTS} of {len(pairs)} requirements."))
    found = [(r.counterexample, own) for r, own in pairs if r.counterexample][:_MOST_COUNTEREXAMPLES]
    images = [image_figures(prop, witness.model_input) for witness, _ in found]
    for (witness, own), image in zip(found, images, strict=True):
        parts.append(f"<h3>Counterexample to {_tag('code', own['text'])}</h3>")
        parts.append(f'<div class="row">{image}{_tag("pre", witness)}{_failing(own["counterexample"])}</div>')
    if is_pictured and (plot or prop.entry.property.signature.input_size <= 32) and (picture := slice_of(prop, plot)):
        parts.append(map_figure(picture, prop.entry.property.signature, bool(found)))
    hashes = {"claim": data["claim_sha256"]} | {
        f"model {name}".strip(): own for name, own in data["model_sha256"].items()
    }
    parts += [_tag("small", f"SHA-256 of the {name}: {value}") for name, value in hashes.items() if value]
    return "<section>" + "\n".join(parts) + "</section>"


def _failing(found: Json) -> str:
    rows = ([_tag("code", own["text"]), _tag("span", f"{own['margin'] or 0:.4g}")] for own in found["failing"][:24])
    return _table(["Fails here", "Margin"], rows)
