"""Self-contained HTML pages. Whatever a subject said is escaped, and so stays text."""

from typing import Any

import jinja2

from parity_tests.bench.results import Results
from parity_tests.harness.report import Report, printable
from parity_tests.training.record import Record


def check(report: Report) -> str:
    return _render("check.html", report=report, verdict=report.verdict)


def training(record: Record) -> str:
    from parity_tests.pages import charts  # here, since matplotlib takes a second to import

    return _render(
        "training.html", record=record, verdict=record.verdict, charts=charts.of_training(record)
    )


def bench(results: Results) -> str:
    return _render("bench.html", results=results, verdict=results.verdict)


def _render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return printable(environment.get_template(template).render(values))
