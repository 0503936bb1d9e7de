"""A report as JUnit XML: a suite for each property, and a case for each requirement."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import lru_cache
from html import escape
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from propc.report import PropertyReport, Report
from propc.reports.templates import BLANK, template
from propc.runtime.verdicts.outcomes import Outcome
from propc.speclang.errors import plain


def junit_xml(report: Report) -> str:
    """Whatever is not certified fails the build: a violation as a failure, and the rest as an error."""
    if report.properties:
        suites, counts = _suites(report), report.counts
    else:
        suites, counts = [_suite_for_nothing()], Counter[Outcome](["timeout"])
    totals = "".join(f' {name}="{count}"' for name, count in _totals(counts).items())
    opening = f'<testsuites name="propc" time="{report.seconds:.3f}"{totals}>'
    return "\n".join(['<?xml version="1.0" encoding="UTF-8"?>', opening, *suites, "</testsuites>\n"])


def _totals(counts: Counter[Outcome]) -> dict[str, str]:
    errors = counts["unknown"] + counts["timeout"]
    return {"tests": str(counts.total()), "failures": str(counts["violated"]), "errors": str(errors)}


def _suites(report: Report) -> list[str]:
    templates: dict[Hashable, str] = {}
    suites = []
    for prop in report.properties:
        kind = prop.kind
        if kind not in templates:
            own = replace(report, properties=(prop,))
            templates[kind] = template(_suite(prop, [*own.coverage, *own.scope]))
        name = _attribute(prop.name)
        blanks = [name]
        for text in prop.texts:
            blanks += name, _attribute(text)
        suites.append(templates[kind] % tuple(blanks))
    return suites


@lru_cache(maxsize=1024)
def _attribute(text: str) -> str:
    return escape(plain(text))


def _suite(prop: PropertyReport, coverage: Sequence[str]) -> str:
    """With blanks for the property's name, and in each case for that name and the requirement's text."""
    requirements = prop.requirements
    suite = Element("testsuite", {"name": BLANK, **_totals(Counter(r.outcome for r in requirements))})
    for requirement in requirements:
        case = SubElement(suite, "testcase", classname=BLANK, name=BLANK)
        if found := requirement.counterexample:
            failure = SubElement(case, "failure", type="violated", message=f"margin {requirement.margin:.4g}")
            failure.text = str(found)
        elif requirement.outcome != "certified":
            SubElement(case, "error", type=requirement.outcome, message=plain(requirement.reason or "time ran out"))
        elif coverage:
            SubElement(case, "system-out").text = "\n".join(map(plain, coverage))
    if description := prop.entry.property.description:
        SubElement(suite, "system-out").text = plain(description)
    return _indented(suite)


def _suite_for_nothing() -> str:
    suite = Element("testsuite", {"name": "spec", **_totals(Counter(["timeout"]))})
    case = SubElement(suite, "testcase", classname="spec", name="spec")
    SubElement(case, "error", type="timeout", message="time ran out before anything was decided")
    return _indented(suite)


def _indented(suite: Element) -> str:
    indent(suite, level=1)
    return "  " + tostring(suite, "unicode")
