"""JUnit XML, with the names that `pytest parity_tests` gives."""

from xml.etree.ElementTree import Element, SubElement, tostring

from parity_tests.output.text import printable
from parity_tests.ports.findings import Outcome
from parity_tests.ports.report import Report
from parity_tests.ports.text import finding_text


def failure_text(outcome: Outcome) -> str:
    found = {finding.replay_file: finding for finding in outcome.findings}
    texts = [finding_text(finding, replayable=True) for finding in found.values()]
    return "\n\n".join(texts) or printable(outcome.reason)


def junit_xml(report: Report) -> bytes:
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name="amp-parity", time=f"{report.seconds:.3f}")
    for outcome in report.outcomes:
        file, test = _SEARCH if outcome.area == "search" else _CASE
        name, seconds = f"{test}[{outcome.name}]", report.seconds_of.get(outcome.name, 0)
        entry = SubElement(suite, "testcase", classname=file, name=name, time=f"{seconds:.3f}")
        if outcome.status in _SKIPS:
            reason = printable(outcome.reason)
            SubElement(entry, "skipped", type=_SKIPS[outcome.status], message=reason)
        elif outcome.status != "passed":
            text = failure_text(outcome)
            SubElement(entry, "failure", message=text.partition("\n")[0]).text = text
    if not report and suite.find("*/failure") is None:  # or a CI page would be all green
        entry = SubElement(suite, "testcase", classname="amp-parity", name="verdict", time="0")
        SubElement(entry, "error", message=report.verdict)
    counted = {"tests": "*", "errors": "*/error", "failures": "*/failure", "skipped": "*/skipped"}
    suite.attrib |= {name: str(len(suite.findall(path))) for name, path in counted.items()}
    return bytes(tostring(root, encoding="utf-8", xml_declaration=True))


_CASE, _SEARCH = ("test_cases", "test_case"), ("test_searches", "test_search")
_SKIPS = {"left out": "pytest.skip", "known": "pytest.xfail"}
