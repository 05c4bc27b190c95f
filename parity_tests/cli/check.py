"""`amp-parity check`: pytest on the cases and searches, cut off from the user's pytest set-up."""

import os
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import pytest
import typer
from typer import Option

import parity_tests
from parity_tests import pages
from parity_tests.cli import flags
from parity_tests.harness.errors import CouldNotRun
from parity_tests.harness.known_failures import read_known_failures
from parity_tests.harness.plugin import ParityPlugin, options_as_text
from parity_tests.harness.report import COULD_NOT_RUN, Report, printable
from parity_tests.harness.search import DEFAULT_EXAMPLES
from parity_tests.harness.session import Options
from parity_tests.harness.subject import ANSWER_SECONDS

_TESTS = Path(parity_tests.__file__).parent


class Level(StrEnum):
    CORE = "core"
    MISUSE = "misuse"


def check(
    python: flags.Python = None,
    java: flags.Java = None,
    classpath: flags.Classpath = None,
    command: flags.Command = None,
    seed: Annotated[int, Option(help="The same seed gives the same result.")] = 0,
    examples: Annotated[
        int, Option(min=0, help="Random programs in each of the three searches.")
    ] = DEFAULT_EXAMPLES,
    level: Annotated[
        Level, Option(case_sensitive=False, help="core leaves out the misuse rules.")
    ] = Level.MISUSE,
    known_failures: Annotated[
        Path | None, Option(metavar="FILE", help="Lines of `case-name: reason`.")
    ] = None,
    keyword: Annotated[
        str, Option("-k", metavar="EXPRESSION", help="Only these cases, as in pytest.")
    ] = "",
    jobs: Annotated[int, Option(min=1, help="Spread the run over so many workers.")] = 1,
    device: flags.Device = "cpu",
    timeout: flags.Timeout = ANSWER_SECONDS,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write JUnit XML.")] = None,
    json: flags.Json = None,
    html: flags.Html = None,
) -> None:
    """Compare a port with torch. With no port named: the bundled reference and Java port."""
    options = replace(
        flags.subject(python, java, classpath, command, timeout),
        seed=seed,
        examples=examples,
        level="core" if level is Level.CORE else "misuse",
        known_failures=read_known_failures(known_failures) if known_failures else {},
        keyword=keyword,
        device=flags.device(device),
    )
    flags.require_writable(junit, json, html)
    more = [f"-k={keyword}"] if keyword else []
    if jobs > 1:
        more += ["-p", "xdist.plugin", f"--numprocesses={jobs}"]
    if junit:
        more += [f"--junit-xml={junit.absolute()}", "-o", "junit_suite_name=amp-parity"]
    report = run_pytest(options, more)
    print(report.text())
    if json:
        json.write_bytes(report.as_json())
    if html:
        html.write_text(pages.check(report), encoding="utf-8")
    raise typer.Exit(report.exit_status)


class _Observer:
    parity: ParityPlugin | None = None

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        self.parity = config.pluginmanager.get_plugin(ParityPlugin.NAME)

    def pytest_collection(self) -> None:
        for line in self.parity.pytest_report_header() if self.parity else []:
            print(printable(line))


def run_pytest(options: Options, more: list[str]) -> Report:
    for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(name, None)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    arguments = [
        str(_TESTS / "test_cases.py"), str(_TESTS / "test_searches.py"),
        "-c", os.devnull, f"--rootdir={_TESTS}", f"--confcutdir={_TESTS}",
        "-p", "no:cacheprovider", "--assert=plain", "--capture=no", "--no-summary", "-q",
        "-o", "console_output_style=progress-even-when-capture-no",
        f"--parity-options={options_as_text(options)}", *more,
    ]  # fmt: skip
    observer = _Observer()
    with redirect_stdout(sys.stderr):
        status = pytest.main(arguments, [observer])
    parity = observer.parity
    if parity and parity.stopped_by:  # pytest has said why
        raise typer.Exit(COULD_NOT_RUN)
    if parity is None or parity.report is None:
        raise CouldNotRun(f"No verdict: {_ENDINGS.get(status, 'pytest stopped early')}.")
    return parity.report


_ENDINGS: dict[int, str] = {
    pytest.ExitCode.INTERRUPTED: "the run was interrupted",
    pytest.ExitCode.NO_TESTS_COLLECTED: "-k matches no case",
}
