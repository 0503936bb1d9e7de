"""A report as one page of HTML, with no script and nothing to fetch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from typing import TYPE_CHECKING

import numpy as np

from propc import __version__
from propc.report import PropertyReport, Report, tally
from propc.reports.document import Json, describe, evidence_text, hashes_of
from propc.reports.pictures import image_figures, map_figure
from propc.reports.slices import PROOF_SECONDS, slice_of
from propc.runtime.clock import Deadline
from propc.runtime.verdicts.outcomes import WORST_FIRST
from propc.speclang.errors import plain

if TYPE_CHECKING:
    from propc.repair_report import RepairReport

MOST_PROPERTIES = 200
_MOST_PICTURED, _MOST_REQUIREMENTS, _MOST_COUNTEREXAMPLES = 12, 100, 3
_MOST_UNNAMED_INPUTS = 32  # With more, a picture needs `plot`.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def page(
    report: Report, plot: Sequence[str] = (), repair: RepairReport | None = None, deadline: Deadline | None = None
) -> str:
    head = f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
    head += (
        f'<meta name="viewport" content="width=device-width, initial-scale=1"><title>propc: {report.outcome}</title>'
    )
    body = fragment(report, plot, repair, deadline)
    return f'<!DOCTYPE html>\n<html lang="en"><head>{head}</head>\n<body>{body}</body></html>\n'


def fragment(
    report: Report, plot: Sequence[str] = (), repair: RepairReport | None = None, deadline: Deadline | None = None
) -> str:
    """Its styles reach nothing outside it, so a notebook can show it."""
    summary = tally(report.counts) or "none decided"
    parts = [
        f"<style>{files(__package__).joinpath('page.css').read_text(encoding='utf-8')}</style>",
        f"<h1>Verification report {_badge(report.outcome)}</h1>",
        _tag("p", f"Requirements: {summary}, in {report.seconds:.2f} s with propc {__version__}."),
        *(_tag("p", f"What the proofs cover: {text}.") for text in report.coverage),
        *(_tag("p", sentence) for sentence in report.scope),
    ]
    if repair is not None:
        lines = [f"Repaired in {repair.seconds:.1f} s, and written to {repair.output}." if repair else str(repair)]
        parts.append(
            "<section><h2>Repair</h2>"
            + "".join(_tag("p", line) for line in (*lines, *repair.change_lines()))
            + "</section>"
        )
    listed = sorted(report.properties, key=lambda prop: WORST_FIRST.index(prop.outcome))[:MOST_PROPERTIES]
    findings = list(map(_findings, listed))
    pictures = _pictures(listed[:_MOST_PICTURED], plot, deadline or Deadline(None))
    for place, prop in enumerate(listed):
        section = "\n".join([*findings[place], pictures.get(place, ""), *_hashes(prop)])
        parts.append(f"<section>{section}</section>")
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


def _findings(prop: PropertyReport) -> list[str]:
    data = describe(prop, listed=np.shape)  # The page shows no array in full.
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
    return parts


def _hashes(prop: PropertyReport) -> list[str]:
    claim, models = hashes_of(prop)
    hashes = {"claim": claim} | {f"model {name}".strip(): value for name, value in models.items()}
    return [_tag("small", f"SHA-256 of the {name}: {value}") for name, value in hashes.items() if value]


def _pictures(props: Sequence[PropertyReport], plot: Sequence[str], deadline: Deadline) -> dict[int, str]:
    """By place in `props`. They share the time that is left."""
    places = [
        k for k, prop in enumerate(props) if plot or prop.entry.property.signature.input_size <= _MOST_UNNAMED_INPUTS
    ]
    pictures = dict.fromkeys(places, _tag("p", "Time ran out before a picture of the region was drawn."))
    clock = deadline.within()

    def draw() -> None:
        for done, place in enumerate(places):
            if clock.passed:
                return
            prop = props[place]
            picture = slice_of(prop, plot, min(PROOF_SECONDS, clock.left / (len(places) - done + 1)))
            is_marked = prop.outcome == "violated"
            pictures[place] = map_figure(picture, prop.entry.property.signature, is_marked) if picture else ""

    clock.run(draw)
    return pictures


def _failing(found: Json) -> str:
    rows = ([_tag("code", own["text"]), _tag("span", f"{own['margin'] or 0:.4g}")] for own in found["failing"][:24])
    return _table(["Fails here", "Margin"], rows)
