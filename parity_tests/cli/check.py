"""`amp-parity check`: pytest on the cases and searches, cut off from the user's pytest set-up."""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import typer

import parity_tests
from parity_tests.harness.errors import CouldNotRun
from parity_tests.harness.plugin import ParityPlugin, options_as_text
from parity_tests.harness.report import Report
from parity_tests.harness.session import Options

_TESTS = Path(parity_tests.__file__).parent


def check() -> None:
    """Compare a port with torch, on named cases and random programs."""
    report = run_pytest(Options(), [])
    print(report.text())
    raise typer.Exit(report.exit_status)


class _Observer:
    parity: ParityPlugin | None = None

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        self.parity = config.pluginmanager.get_plugin(ParityPlugin.NAME)


def run_pytest(options: Options, more: list[str]) -> Report:
    for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(name, None)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    arguments = [
        str(_TESTS / "test_cases.py"), str(_TESTS / "test_searches.py"),
        "-c", os.devnull, f"--rootdir={_TESTS}", f"--confcutdir={_TESTS}",
        "-p", "no:cacheprovider", "--assert=plain", "--capture=no", "--no-summary",
        "-o", "console_output_style=progress-even-when-capture-no",
        f"--parity-options={options_as_text(options)}", *more,
    ]  # fmt: skip
    observer = _Observer()
    with redirect_stdout(sys.stderr):
        status = pytest.main(arguments, [observer])
    parity = observer.parity
    if parity and parity.stopped_by:  # pytest has said why
        raise typer.Exit(2)
    if parity is None or parity.report is None:
        raise CouldNotRun(f"No verdict: {_ENDINGS.get(status, 'pytest stopped early')}.")
    return parity.report


_ENDINGS: dict[int, str] = {
    pytest.ExitCode.INTERRUPTED: "the run was interrupted",
    pytest.ExitCode.NO_TESTS_COLLECTED: "-k matches no case",
}
