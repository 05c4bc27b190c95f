"""Fits `check` into pytest: it runs once, and each test reads its own outcome from the report."""

from collections.abc import Callable, Iterator

import pytest

from parity_tests.cases import Case
from parity_tests.errors import COULD_NOT_RUN, CouldNotRun
from parity_tests.output.text import printable
from parity_tests.ports.check import check
from parity_tests.ports.replay import write_replays
from parity_tests.ports.report import Report
from parity_tests.ports.search.parts import DEFAULT_EXAMPLES, Part
from parity_tests.processes import launches
from parity_tests.processes.child import interrupted_by_termination

_REPORT = pytest.StashKey[Report]()


def pytest_configure(config: pytest.Config) -> None:
    """An installed copy has no pyproject.toml to declare the marker."""
    config.addinivalue_line("markers", "long: too slow for `make test`; `make test-all` runs it")


@pytest.fixture(scope="session", autouse=True)
def _java_is_built() -> Iterator[None]:
    """This comes first, so that a missing JDK is one error, and not one for each test."""
    with interrupted_by_termination():
        try:
            launches.jvm_options()
        except CouldNotRun as error:
            pytest.exit(printable(str(error)), COULD_NOT_RUN)
        yield


@pytest.fixture(scope="session")
def require_parity(request: pytest.FixtureRequest) -> Callable[[Case | Part], None]:
    """Checks the cases that pytest has selected, and the searches if it has selected any."""
    calls = [item.callspec for item in request.session.items if hasattr(item, "callspec")]
    selected = [value for call in calls for value in call.params.values()]
    cases = [case for case in selected if isinstance(case, Case)]
    examples = DEFAULT_EXAMPLES if any(isinstance(part, Part) for part in selected) else 0
    try:
        report = request.config.stash[_REPORT] = check(cases=cases, examples=examples)
    except CouldNotRun as error:
        pytest.exit(printable(str(error)), COULD_NOT_RUN)
    write_replays(report)
    outcomes = {outcome.name: outcome for outcome in report.outcomes}

    def require(item: Case | Part) -> None:
        outcome = outcomes[item.name]
        if outcome.status == "left out":
            pytest.skip(outcome.reason)
        # Our own Java may not even need the caller's scope, which is only a remark for others.
        if outcome.status != "passed" or outcome.reason:
            pytest.fail(report.failure_text(outcome), pytrace=False)

    return require


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    report = session.config.stash.get(_REPORT, None)
    if report is None:
        return
    # No verdict of parity may stand beside an interruption, or another test's failure.
    if report and session.exitstatus != pytest.ExitCode.OK:
        del session.config.stash[_REPORT]
    elif report.exit_status == COULD_NOT_RUN:
        session.exitstatus = COULD_NOT_RUN


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    if (report := terminalreporter.config.stash.get(_REPORT, None)) is not None:
        terminalreporter.section("amp-parity")
        terminalreporter.write_line(f"{report.plan.header(report.seed)}\n\n{report.text()}")
