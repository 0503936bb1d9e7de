"""A report as JSON. `docs/reports.md` has the schema."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from propc import __version__
from propc.checking import coverage
from propc.reports.templates import BLANK, template
from propc.speclang.evaluation import holds, margins
from propc.speclang.formula import Atom, nodes
from propc.speclang.numbers import Floats
from propc.speclang.printer import format_formula

if TYPE_CHECKING:
    from propc.counterexample import Counterexample
    from propc.repair_report import RepairReport
    from propc.report import PropertyReport, Report, RequirementReport

SCHEMA_VERSION = 1
_MOST_SOURCE, _MOST_COMPARISONS = 4000, 64
_JSON_BLANK = json.dumps(BLANK)

Json = dict[str, Any]
Listed = Callable[[Floats], object]  # Gives what stands for an array of a counterexample.


def document(report: Report, repair: RepairReport | None = None) -> Json:
    return _document(report, repair, list(map(describe, report.properties)))


def json_text(report: Report, repair: RepairReport | None = None) -> str:
    """`document` as text, with a line for each property. It is many times quicker than `json.dumps` of that."""
    outline = json.dumps(_document(report, repair, [BLANK]), indent=1, allow_nan=False)
    before, after = outline.split(_JSON_BLANK)
    templates: dict[Hashable, str] = {}
    pieces, separator = [before], ""
    for prop in report.properties:
        kind = prop.kind
        if kind not in templates:
            templates[kind] = _property_template(prop)
        blanks = [json.dumps(prop.name)]
        for text, (margin, lowest_seen) in zip(prop.texts, prop.margins, strict=True):
            blanks += _json_string(text), _json_number(margin), _json_number(lowest_seen)
        pieces += separator, templates[kind] % tuple(blanks)
        separator = ",\n  "
    return "".join([*pieces, after, "\n"])


def _property_template(prop: PropertyReport) -> str:
    """With blanks for its name, and for the text, the margin and the lowest margin seen of each requirement."""
    # Requirements that fail at one point share its arrays, and writing out an image's numbers takes long.
    places: dict[tuple[bytes, tuple[int, ...]], int] = {}
    array_texts: list[str] = []

    def stand_in(array: Floats) -> str:
        place = places.setdefault((array.tobytes(), array.shape), len(places))
        if place == len(array_texts):
            array_texts.append(json.dumps(array.tolist(), allow_nan=False))
        return f"{BLANK}:{place}"

    description = describe(prop, stand_in)
    description["name"] = BLANK
    for requirement in description["requirements"]:
        requirement.update(text=BLANK, margin=BLANK, lowest_seen=BLANK)
    text = template(json.dumps(description, allow_nan=False), _JSON_BLANK)
    return re.sub(rf'"{BLANK}:(\d+)"', lambda found: array_texts[int(found[1])], text)


@lru_cache(maxsize=1024)
def _json_string(text: str) -> str:
    return json.dumps(text)


def _json_number(value: float | None) -> str:
    return "null" if value is None or not math.isfinite(value) else str(value)


def _document(report: Report, repair: RepairReport | None, properties: Sequence[object]) -> Json:
    return {
        "format": "propc report",
        "version": SCHEMA_VERSION,
        "propc": __version__,
        "outcome": report.outcome,
        "seconds": report.seconds,
        "coverage": report.coverage,
        "scope": report.scope,
        "properties": properties,
        "repair": None if repair is None else _repair(repair),
    }


def _number(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def hashes_of(prop: PropertyReport) -> tuple[str | None, dict[str, str]]:
    """That of the claim, and those of the models by name."""
    subject = prop.entry.subject
    if subject is None:
        return None, {}
    models = [run.model for run in prop.entry.property.signature.runs]
    return subject.claim.digest, dict(zip(models, subject.model_digests, strict=True))


def describe(prop: PropertyReport, listed: Listed = np.ndarray.tolist) -> Json:
    claim_hash, model_hashes = hashes_of(prop)
    return {
        "name": prop.name,
        "description": prop.entry.property.description,
        "source": _source(prop),
        "outcome": prop.outcome,
        "claim_sha256": claim_hash,
        "model_sha256": model_hashes,
        "requirements": [_requirement(requirement, listed) for requirement in prop.requirements],
    }


def _source(prop: PropertyReport) -> str | None:
    """From the line that names the property to that of its last requirement."""
    own, case = prop.entry.property, prop.entry.property.case_of(prop.entry.member)
    spans = [span for span in (own.span, *(requirement.span for requirement in case.requirements)) if span]
    if not spans:
        return None
    text, first = spans[0].source.text, spans[0].start if own.span else min(span.start for span in spans)
    start = text.rfind("\n", max(0, first - _MOST_SOURCE), first) + 1 or max(0, first - _MOST_SOURCE)
    last = max(span.end for span in spans)
    end = text.find("}", last) + 1 if own.span else text.find("\n", last)
    end = end if end >= last else len(text)
    return text[start : min(end, start + _MOST_SOURCE)] + "\n..." * (end > start + _MOST_SOURCE)


def _evidence(requirement: RequirementReport) -> str:
    if requirement.outcome == "certified":
        return "checked proof"
    if requirement.outcome == "violated":
        return "replayed counterexample"
    said = requirement.solver_result
    return "unchecked claim of another solver" if said and said.answer == "unsat" else "none"


def evidence_text(requirement: Json) -> str:
    covered = requirement["arithmetic"] and coverage(requirement["arithmetic"], requirement["allowances"])
    return ", ".join(filter(None, [requirement["evidence"], covered]))


def _requirement(requirement: RequirementReport, listed: Listed) -> Json:
    found = requirement.counterexample
    return {
        "text": requirement.text,
        "outcome": requirement.outcome,
        "margin": _number(requirement.margin),
        "lowest_seen": _number(requirement.lowest_seen),
        "evidence": _evidence(requirement),
        "arithmetic": requirement.arithmetic,
        "allowances": list(requirement.allowances),
        "reason": requirement.reason,
        "counterexample": _counterexample(found, listed) if found else None,
    }


def _counterexample(found: Counterexample, listed: Listed) -> Json:
    signature, (x, y) = found.signature, found.exact
    sides = {"inputs": (signature.inputs, found.inputs), "outputs": (signature.outputs, found.outputs)}
    result: Json = {
        side: [
            {"name": name, "unit": tensor.unit, "labels": list(tensor.labels), "value": listed(np.asarray(value))}
            for tensor, (name, value) in zip(tensors, values.items(), strict=True)
        ]
        for side, (tensors, values) in sides.items()
    }
    atoms = [node for node in nodes([found.formula]) if isinstance(node, Atom) and not holds(node, x, y)]
    x_row, y_row = (np.fromiter(values, object)[None] for values in (x, y))
    amounts = margins(atoms[:_MOST_COMPARISONS], x_row, y_row)[0].tolist()
    failing = [
        {"text": format_formula(a, signature), "margin": _number(m)} for a, m in zip(atoms, amounts, strict=False)
    ]
    return result | {
        "model_input": listed(found.model_input),
        "model_output": listed(found.model_output),
        "failing": failing,
    }


def _repair(repair: RepairReport) -> Json:
    result: Json = {"repaired": repair.repaired, "output": str(repair.output), "rounds": repair.rounds}
    result |= {"seconds": repair.seconds, "changes": None}
    if changes := repair.changes:
        result["changes"] = {
            "samples": changes.samples,
            "source": changes.source,
            "changed": changes.changed,
            "changed_in_regions": changes.changed_in_regions,
            "changed_inputs": changes.changed_inputs[: max(1, 100_000 // len(changes.largest_change_input))].tolist(),
            "switches": [dict(zip(("from", "to", "count"), switch, strict=True)) for switch in changes.switches],
            "largest_change": _number(changes.largest_change),
            "largest_change_output": changes.largest_change_output,
            "largest_change_input": changes.largest_change_input.tolist(),
        }
    return result
