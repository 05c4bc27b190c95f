"""`amp-parity compare`"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from parity_tests.cli import flags
from parity_tests.cli.outputs import require_apart, require_writable
from parity_tests.reports.pages import page
from parity_tests.runs.traces import Traces


def compare(
    first: Annotated[Path, Argument(metavar="TRACE", help="Usually Python's.")],
    second: Annotated[Path, Argument(metavar="TRACE", help="The one that is held to it.")],
    json: flags.Json = None,
    html: flags.Html = None,
) -> int:
    """Compare the traces of two training runs, and say where they part, and why."""
    require_apart([first, second], [json, html])
    require_writable(json, html)
    record = Traces(first, second)
    print(record.text())
    if json:
        json.write_bytes(record.as_json())
    if html:
        from parity_tests.runs.charts import of_training  # matplotlib takes a second to import

        charts = of_training(record)
        html.write_bytes(
            page("training.html", record.verdict, record=record, charts=charts, remark="")
        )
    return record.exit_status
