"""A report as JUnit XML: a suite for each property, and a case for each requirement."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from propc.counterexample import plain
from propc.report import Report


def junit_xml(report: Report) -> str:
    """Whatever is not certified fails the build: a violation as a failure, and the rest as an error."""
    root = Element("testsuites", name="propc", time=f"{report.seconds:.3f}")
    for prop in report.properties:
        suite = SubElement(root, "testsuite", name=plain(prop.name))
        for requirement in prop.requirements:
            case = SubElement(suite, "testcase", classname=plain(prop.name), name=plain(requirement.text))
            if found := requirement.counterexample:
                SubElement(case, "failure", type="violated", message=f"margin {requirement.margin:.4g}").text = str(
                    found
                )
            elif requirement.outcome != "certified":
                SubElement(case, "error", type=requirement.outcome, message=plain(requirement.reason or "time ran out"))
        if description := prop.entry.property.description:
            SubElement(suite, "system-out").text = plain(description)
    if not report.properties:
        case = SubElement(SubElement(root, "testsuite", name="spec"), "testcase", classname="spec", name="spec")
        SubElement(case, "error", type="timeout", message="time ran out before anything was decided")
    for element in (root, *root):
        for count, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            element.set(count, str(sum(1 for _ in element.iter(tag))))
    indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + tostring(root, "unicode") + "\n"
