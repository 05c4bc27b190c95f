from typing import Annotated

from typer import Argument, Option

from parity_tests.cli import flags
from parity_tests.cli.outputs import Reports, require_safe
from parity_tests.loop.command import check_in_a_child


def loop(
    function: Annotated[
        str,
        Argument(
            metavar="MODULE:FUNCTION", help="It trains for some steps, and may return its model."
        ),
    ],
    timeout: Annotated[
        float, Option(min=0.1, metavar="SECONDS", help="How long one step may take.")
    ] = 60,
    json: flags.Json = None,
) -> int:
    """Check a training loop: the scale changes nothing, and an overflow leaves no trace."""
    reports = Reports("loop", json=json)
    require_safe(reports.outputs)
    return reports.deliver(check_in_a_child(function, timeout))
