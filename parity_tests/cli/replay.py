from pathlib import Path
from typing import Annotated

import typer

from parity_tests.cases import Case
from parity_tests.cli import flags
from parity_tests.ports.check import check
from parity_tests.ports.replay import read_replay
from parity_tests.ports.subjects.subject import ANSWER_SECONDS


def replay(
    file: Annotated[Path, typer.Argument(help="A replay file, as `check` writes them.")],
    python: flags.Python = None,
    java: flags.Java = None,
    classpath: flags.Classpath = None,
    command: flags.Command = None,
    profile: flags.Profile = None,
    timeout: flags.Timeout = ANSWER_SECONDS,
    device: flags.Device = "cpu",
) -> int:
    """Run one program again, on torch and on a port."""
    port, case = flags.port(python, java, classpath, command), Case(str(file), read_replay(file))
    report = check(port, profile=profile, cases=[case], device=device, timeout=timeout)
    print(report.text())
    return report.exit_status
