"""Reports on large families: quick to write, the same as member by member, and within the time-out."""

import json
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import EXAMPLES, cli, identity

import propc
from propc.compiler.compiled import CompiledProperty
from propc.report import Report
from propc.reports.document import json_text
from propc.reports.junit import junit_xml
from propc.reports.page import page
from propc.reports.texts import requirement_texts
from propc.reports.timing import Form, ReportTimer
from propc.runtime.clock import Deadline
from propc.runtime.verdicts.outcomes import Verdict
from propc.speclang.printer import format_formula

FAMILY = """input x[2] in [0, 1]
output y[2]
property p "100%s {sure}" for i in range(40) { assume abs(x - i / 40) <= 0.01  require y <= 1 - i / 90 }
"""


def undecided(spec):
    """Stand-ins for the progress of members that the search has not reached."""
    (prop,) = spec.compiled.properties
    return [
        SimpleNamespace(property=prop, member=member, verdicts=[Verdict("timeout")] * 2, subject=None, share_done=0)
        for member in range(prop.member_count)
    ]


@pytest.mark.parametrize(
    "requirement",
    [
        "y[0] <= 3",
        "abs(y[0]) <= d[i, 0]",
        "2 * y[0] - y[1] / 2 > d[i, 0] - d[i, 1] / 3",
        "y[0] <= d[i, 0] or y[1] <= d[i, 1] or y[2] <= 0.5",
        "(y[0] >= d[i, 0] and y[0] <= d[i, 1]) or y[1] < -d[i, 2]",
        "y[0] + d[i, 0] >= y[1] or y[0] >= y[2] + d[i, 1] or d[i, 2] > 0",
        "y[0] <= d[i, 0] or y[0] <= d[i, 1]",
        "exists k in range(60): (k + 2) * y[0] + y[1] <= d[i, 0]",
    ],
)
def test_a_members_texts_are_those_of_the_compiled_member(load, requirement):
    data = np.random.default_rng(0).choice([-2, -1, -0.5, 0, 0.5, 1, 2, 0.1, 7, 123.25, -7], (100, 3))
    text = f"data d\ninput x in [0, 1]\noutput y[3]\nproperty p for i in range(len(d)) {{ require {requirement} }}"
    (prop,) = load(text, data={"d": data}).compiled.properties
    for member in range(len(data)):
        expected = [format_formula(r.formula, prop.signature) for r in prop.member(member).cases[0].requirements]
        assert requirement_texts(prop, member) == expected


def test_the_files_agree_with_the_report_on_every_member(load):
    spec = load(FAMILY)
    entries = [prop.entry for prop in propc.certify(spec, identity(2)).properties]
    entries[3:6] = undecided(spec)[3:6]
    entries[4].verdicts[1] = Verdict("unknown", reason='of "50%"')
    report = Report.of(entries, 1.0, None, frozenset())
    assert set(report.counts) == {"certified", "violated", "timeout", "unknown"}
    assert json.loads(json_text(report)) == report.to_dict()

    root = ElementTree.fromstring(junit_xml(report))
    tags = {"certified": "system-out", "violated": "failure", "timeout": "error", "unknown": "error"}
    cases = [(case.get("classname"), case.get("name"), case[0].tag) for case in root.iter("testcase")]
    assert cases == [(p.name, r.text, tags[r.outcome]) for p in report.properties for r in p.requirements]
    for element in (root, *root):
        for count, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            assert int(element.get(count)) == len(list(element.iter(tag)))


def test_a_member_without_a_counterexample_is_not_compiled(load, monkeypatch):
    report = Report.of(undecided(load(FAMILY)), 1.0, None, frozenset())
    monkeypatch.delattr(CompiledProperty, "member")
    assert all("y[1] &lt;= 0.9" in text for text in (junit_xml(report), page(report)))
    assert "y[1] <= 0.9" in json_text(report) and "40 timeout" in str(report)


def test_the_search_leaves_the_time_that_the_reports_need(load, monkeypatch):
    """On made-up clocks, where a report takes a second for each property."""
    clocks = {"wall": 1.0, "cpu": 0.0}
    monkeypatch.setattr("propc.runtime.clock.monotonic", lambda: clocks["wall"])
    monkeypatch.setattr("propc.reports.timing.thread_time", lambda: clocks["cpu"])

    def render(report):
        clocks["cpu"] += len(report.properties)

    whole, entries = Deadline(10_000), undecided(load(FAMILY)) * 50
    search = whole.within()
    timer, one_round = ReportTimer(search, [Form(render)], fixed_seconds=100), search.within(10**6)
    timer.watch(entries)
    assert (clocks["cpu"], search.left) == (0, 9900)
    clocks["wall"] += 3000
    timer.watch(entries)
    assert whole.left == 7000 and 2100 <= whole.left - search.left < 3100 and one_round.left == search.left


def test_pictures_give_way_to_the_time_out(load):
    report = propc.certify(load(FAMILY), identity(2))
    assert page(report).count("<svg") == 12
    late = page(report, deadline=Deadline(0))
    assert "<svg" not in late and late.count("Time ran out before a picture") == 12


@pytest.mark.parametrize("command", [["certify"], ["repair", "-o", "fixed.onnx"]])
def test_the_reports_are_written_when_there_is_no_time(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    reports = ["--json", "r.json", "--junit", "r.xml", "--html", "r.html", "--timeout", 0]
    result = cli(*command, EXAMPLES / "controller.prop", "--model", EXAMPLES / "controller.onnx", *reports)
    assert result.exit_code == 3 and json.loads((tmp_path / "r.json").read_text())["outcome"] == "timeout"
    assert int(ElementTree.parse("r.xml").getroot().get("errors")) and "timeout" in (tmp_path / "r.html").read_text()


def test_a_point_that_breaks_many_requirements_is_written_out_once(load, monkeypatch):
    spec = load("input x[3] in [0, 1]\noutput y[3]\nproperty p { require forall i in range(5): y[0] > 2 + i }")
    report = propc.certify(spec, identity(3))
    expected, dumps, written = report.to_dict(), json.dumps, []
    monkeypatch.setattr(json, "dumps", lambda value, **options: written.append(value) or dumps(value, **options))
    assert json.loads(json_text(report)) == expected
    point = report.properties[0].requirements[0].counterexample.model_input.tolist()
    assert report.counts["violated"] == 5 and written.count(point) == 1


def test_the_inputs_do_not_change_with_the_models_input(load):
    found = propc.certify(load("input x[3] in [1, 1]\noutput y[3]\nproperty p { require y > 2 }"), identity(3))
    found.counterexample.model_input[:] = 255
    assert found.counterexample.inputs["x"].tolist() == [1, 1, 1]
