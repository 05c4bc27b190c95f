from pathlib import Path
from typing import Annotated

from typer import Argument

from parity_tests.cli import flags
from parity_tests.cli.outputs import Reports, require_safe
from parity_tests.traces.files import TraceComparison


def compare(
    first: Annotated[Path, Argument(metavar="TRACE", help="Usually Python's.")],
    second: Annotated[Path, Argument(metavar="TRACE", help="The one that is held to it.")],
    json: flags.Json = None,
    html: flags.Html = None,
) -> int:
    """Compare the traces of two training runs, and say where they part, and why."""
    reports = Reports("compare", json=json, html=html)
    require_safe(reports.outputs, [first, second])
    return reports.deliver(TraceComparison(first, second))
