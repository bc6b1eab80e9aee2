"""A report as JUnit XML. A test's name is the id of its result, so it never changes."""

from collections import Counter
from xml.etree import ElementTree

from jaxcomm.core.catalog import family_of
from jaxcomm.core.report import Finding, Report, Result
from jaxcomm.core.text import printable
from jaxcomm.reports.render import lines

_ELEMENTS = {"fail": "failure", "error": "error", "skip": "skipped"}


def render(report: Report) -> str:
    root = ElementTree.Element("testsuites")
    suite = _add(root, "testsuite", name=f"jaxcomm {report.command}", hostname=report.hostname)
    properties = _add(suite, "properties")
    facts = {**report.versions, "platform": report.platform or "none"}
    facts |= {"decision": report.decision} if report.decision else {}
    for name, value in facts.items():
        _add(properties, "property", name=name, value=value)
    by_check: dict[str, list[Finding]] = {}
    for found in report.findings:
        for check in found.checks:
            by_check.setdefault(check, []).append(found)
    excused = report.changed("wrong in both")
    cases = [(result, by_check.get(result.id, [])) for result in report.results]
    # An extra test carries the verdict, which a deadline can decide without failing any check.
    verdict = Result("jaxcomm.verdict", report.verdict, report.summary, report.seconds)
    tally = Counter[str]()
    for result, findings in (*cases, (verdict, list(report.findings))):
        names = {"classname": f"jaxcomm.{family_of(result.id)}", "name": result.id}
        case = _add(suite, "testcase", **names, time=f"{result.seconds:.3f}")
        tag = "skipped" if result.id in excused else _ELEMENTS.get(result.status)
        text = "\n".join(lines.as_text(line) for found in findings for line in lines.finding(found))
        if tag:
            cause = findings[0].cause if findings else result.status
            _add(case, tag, message=result.detail, type=cause).text = text
            tally[tag] += 1
        elif text:
            _add(case, "system-out").text = text
    counts = {"failures": tally["failure"], "errors": tally["error"], "skipped": tally["skipped"]}
    for element in (root, suite):
        element.attrib.update({k: str(n) for k, n in {"tests": len(cases) + 1, **counts}.items()})
        element.set("time", f"{report.seconds:.3f}")
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=False) + "\n"


def _add(parent: ElementTree.Element, tag: str, **attributes: str) -> ElementTree.Element:
    return ElementTree.SubElement(parent, tag, {k: printable(v) for k, v in attributes.items()})
