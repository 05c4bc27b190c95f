"""Fits `check` into pytest: it runs once, and each test reads its own outcome from the report."""

from collections.abc import Callable, Iterator

import pytest

from parity_tests.cases import Case, cases_for
from parity_tests.errors import COULD_NOT_RUN, CouldNotRun
from parity_tests.output.text import printable
from parity_tests.ports.check import check
from parity_tests.ports.junit import failure_text
from parity_tests.ports.replay import write_replays
from parity_tests.ports.report import Report
from parity_tests.ports.search.parts import Part, parts
from parity_tests.processes import launches
from parity_tests.processes.child import interrupted_by_termination

_REPORT = pytest.StashKey[Report]()


def pytest_configure(config: pytest.Config) -> None:
    """An installed copy has no pyproject.toml to declare it."""
    config.addinivalue_line("markers", "long: too slow for `make test`; `make test-all` runs it")


@pytest.fixture(scope="session", autouse=True)
def _java_is_built() -> Iterator[None]:
    """First, so that a missing JDK is one error, and not one for each test."""
    with interrupted_by_termination():
        try:
            launches.jvm_options()
        except CouldNotRun as error:
            pytest.exit(printable(str(error)), COULD_NOT_RUN)
        yield


@pytest.fixture(scope="session")
def require_parity(request: pytest.FixtureRequest) -> Callable[[Case | Part], None]:
    given = [getattr(item, "callspec", None) for item in request.session.items]
    chosen = [value for call in given if call for value in call.params.values()]
    try:
        report = request.config.stash[_REPORT] = _check(chosen)
    except CouldNotRun as error:
        pytest.exit(printable(str(error)), COULD_NOT_RUN)
    write_replays(fault.shortest for fault in report.faults)
    outcomes = {outcome.name: outcome for outcome in report.outcomes}

    def require(item: Case | Part) -> None:
        outcome = outcomes[item.name]
        if outcome.status == "left out":
            pytest.skip(outcome.reason)
        # Our own Java may not even need the caller's scope, which is only a remark for others.
        if outcome.status != "passed" or outcome.reason:
            pytest.fail(failure_text(outcome), pytrace=False)

    return require


def _check(chosen: list[object]) -> Report:
    names = [item.name for item in chosen if isinstance(item, Case | Part)]
    is_all = len(names) == len(cases_for()) + len(parts())
    return check(keyword="" if is_all else " or ".join(f"[{name}]" for name in names))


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
        terminalreporter.write_line(f"{report.setting.header()}\n\n{report.text(replayable=True)}")
