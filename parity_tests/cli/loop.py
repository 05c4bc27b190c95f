from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from parity_tests.cli import flags
from parity_tests.cli.outputs import Reports, require_safe
from parity_tests.cli.scripts import is_a_function
from parity_tests.errors import CouldNotRun
from parity_tests.loop import subject
from parity_tests.loop.command import check_in_a_child


def loop(
    program: Annotated[
        list[str],
        Argument(
            metavar="SCRIPT.py [ARGUMENTS] | -m MODULE [ARGUMENTS] | MODULE:FUNCTION",
            help="As with python, all that follows the script or the module is its own.",
        ),
    ],
    steps: Annotated[
        int | None, Option(min=3, metavar="N", help="End each run after so many steps.")
    ] = None,
    ranks: Annotated[
        int | None, Option(min=1, metavar="N", help="Start so many ranks, as torchrun would.")
    ] = None,
    allow: Annotated[
        list[str] | None, Option(metavar="CAUSE", help="Accept this finding. It can be repeated.")
    ] = None,
    timeout: Annotated[
        float, Option(min=0.1, metavar="SECONDS", help="How long the start or a step may take.")
    ] = 120,
    junit: flags.Junit = None,
    json: flags.Json = None,
    html: flags.Html = None,
) -> int:
    """Check the mixed precision of a training script as it is. It needs no GPU."""
    name, *arguments = program
    is_function = is_a_function(name)
    if name.startswith("-m"):
        name = name.removeprefix("-m") or (arguments.pop(0) if arguments else "")
        start = subject.module(name, arguments)
    elif is_function and arguments:
        raise CouldNotRun(f"MODULE:FUNCTION takes no arguments, so leave out {arguments[0]}.")
    else:
        start = subject.function(name) if is_function else subject.script(name, arguments)
    reports = Reports("loop", json=json, html=html, junit=junit)
    require_safe(reports.outputs, map(Path, program))
    report = check_in_a_child(
        subject.Loop(name, start, not is_function, steps, ranks, allow or (), timeout)
    )
    return reports.deliver(report, junit=report.as_junit)
