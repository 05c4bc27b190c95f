"""This writes JUnit's XML."""

from collections.abc import Iterable
from typing import Literal, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from parity_tests.output.report import BaseReport
from parity_tests.output.text import printable

_COUNTED = {"tests": "*", "errors": "*/error", "failures": "*/failure", "skipped": "*/skipped"}


class Case(NamedTuple):
    area: str
    name: str
    ending: Literal["passed", "failure", "skipped"] = "passed"
    text: str = ""
    skip: str = ""  # the kind of skip
    seconds: float = 0.0


def write(report: BaseReport, cases: Iterable[Case], seconds: float) -> bytes:
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name="amp-parity", time=f"{seconds:.3f}")
    for case in cases:
        name, text, time = printable(case.name), printable(case.text), f"{case.seconds:.3f}"
        entry = SubElement(suite, "testcase", classname=case.area, name=name, time=time)
        if case.ending == "skipped":
            SubElement(entry, "skipped", type=case.skip, message=text)
        elif case.ending == "failure":
            SubElement(entry, "failure", message=text.partition("\n")[0]).text = text
    if not report and suite.find("*/failure") is None:  # or a CI page would be all green
        entry = SubElement(suite, "testcase", classname="amp-parity", name="verdict", time="0")
        SubElement(entry, "error", message=report.verdict)
    suite.attrib |= {name: str(len(suite.findall(path))) for name, path in _COUNTED.items()}
    return bytes(tostring(root, encoding="utf-8", xml_declaration=True))
