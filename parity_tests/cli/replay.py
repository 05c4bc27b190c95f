"""`amp-parity replay`"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from parity_tests.cli import flags
from parity_tests.harness.replay import read_replay
from parity_tests.harness.report import Report, finding_text, printable
from parity_tests.harness.session import open_judge, setting_of
from parity_tests.harness.subject import ANSWER_SECONDS


def replay(
    file: Annotated[Path, typer.Argument(help="A replay file, as `check` writes them.")],
    python: flags.Python = None,
    java: flags.Java = None,
    classpath: flags.Classpath = None,
    command: flags.Command = None,
    timeout: flags.Timeout = ANSWER_SECONDS,
    device: flags.Device = "cpu",
) -> None:
    """Run one program again, on torch and on a port."""
    options = flags.subject(python, java, classpath, command, timeout)
    options = replace(options, device=flags.device(device))
    program = read_replay(file)
    with open_judge(options) as judge:
        report = Report(setting_of(judge, options), [judge.replay(str(file), program)])
    for fault in report.faults:
        print(finding_text(msgspec.structs.replace(fault.shortest, again="")), end="\n\n")
    print(printable(report.verdict))
    raise typer.Exit(report.exit_status)
