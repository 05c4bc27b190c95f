"""Fits the judge into pytest: the header, the fixtures, the summary and the exit status."""

import json
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import cached_property
from typing import Any

import msgspec
import pytest

from parity_tests.cases import Case
from parity_tests.harness.errors import CouldNotRun
from parity_tests.harness.findings import Outcome
from parity_tests.harness.judge import Judge
from parity_tests.harness.replay import write_replays
from parity_tests.harness.report import (
    COULD_NOT_RUN,
    DIVERGENCE,
    Report,
    Setting,
    finding_text,
    printable,
)
from parity_tests.harness.search import Part, parts
from parity_tests.harness.search.ahead import DrawnAhead
from parity_tests.harness.session import Options, open_judge, setting_of

_OUTCOME = pytest.StashKey[Outcome]()
_NEXT_PART = pytest.StashKey[Part | None]()
_JUDGING = {"check_case", "search"}


def options_as_text(options: Options) -> str:
    """For pytest's command line, by which they also reach xdist's workers."""
    return json.dumps(asdict(options))


class ParityPlugin:
    NAME = "amp-parity"

    def __init__(self, options_text: str) -> None:
        self.options = Options(**json.loads(options_text))
        self.report: Report | None = None
        self.stopped_by: str | None = None
        self._children = ExitStack()
        self._judge: Judge | None = None
        self._setting: Setting | None = None
        self._case_outcomes: dict[str, Outcome] = {}
        self._outcomes: list[Outcome] = []

    @property
    def judge(self) -> Judge:
        if self._judge is None:
            self._judge = self._children.enter_context(open_judge(self.options))
            self._setting = setting_of(self._judge, self.options)
        return self._judge

    @cached_property
    def _programs(self) -> DrawnAhead:
        return self._children.enter_context(closing(DrawnAhead(self.judge.offers)))

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        """Starts the subjects first, so that a missing one is one error, not one a test."""
        session.config.add_cleanup(self._children.close)
        if session.config.option.collectonly:
            return
        try:
            _ = self.judge
        except CouldNotRun as error:
            self.stopped_by = str(error)
            raise pytest.UsageError(printable(self.stopped_by)) from None
        if getattr(session.config.option, "numprocesses", None):  # the workers start their own
            self._children.close()

    def pytest_report_header(self) -> list[str]:
        if self._setting is None:
            return []
        versions = ", ".join(f"{key} {value}" for key, value in self._setting.versions.items())
        return [
            f"amp-parity: {' and '.join(self._setting.subjects)} against torch, "
            f"seed {self.options.seed}, {self.options.examples} examples for each search",
            f"versions: {versions}",
        ]

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "part" in metafunc.fixturenames:
            found = parts(self.options.examples, self.options.seed)
            metafunc.parametrize("part", found, ids=[part.name for part in found])

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        item.stash[_NEXT_PART] = _parameter(nextitem, "part")

    @pytest.fixture
    def check_case(self, request: pytest.FixtureRequest) -> Callable[[Case], None]:
        def check(case: Case) -> None:
            __tracebackhide__ = True
            if case.name not in self._case_outcomes:
                batch = self._batch_with(case, request.session)
                self._case_outcomes |= {o.name: o for o in self.judge.check_cases(batch)}
            _settle(request.node, self._case_outcomes[case.name])

        return check

    @pytest.fixture
    def search(self, request: pytest.FixtureRequest) -> Callable[[Part], None]:
        def run(part: Part) -> None:
            __tracebackhide__ = True
            if part.needs in self.judge.offers:
                for wanted in filter(None, (part, request.node.stash[_NEXT_PART])):
                    self._programs.order(wanted)
                outcome = self.judge.search(part.name, self._programs.take(part))
            else:
                outcome = Outcome(
                    part.name, "search", "left out", reason=f"not offered: {part.needs}"
                )
            _settle(request.node, outcome)

        return run

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        outcome = item.stash.get(_OUTCOME, None)
        if call.excinfo and isinstance(call.excinfo.value, CouldNotRun):
            report.longrepr = reason = str(call.excinfo.value)
            outcome = Outcome(item.name, "set-up", "could not run", reason=reason)
        elif (
            report.failed and outcome is None and _JUDGING & set(getattr(item, "fixturenames", ()))
        ):
            outcome = Outcome(item.name, "set-up", "could not run", reason=report.longreprtext)
        elif report.failed and outcome is None:  # or the verdict could say parity beside it
            outcome = Outcome(item.name, "other tests", "failed", reason=f"{item.name} failed.")
        if outcome and call.when != "teardown":
            # xdist carries a report's plain attributes from its workers.
            vars(report)["parity"] = msgspec.json.encode(outcome).decode()
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if text := getattr(report, "parity", None):
            self._outcomes.append(msgspec.json.decode(text, type=Outcome))
        elif report.failed and report.when not in ("setup", "call", "teardown"):  # a dead worker
            self._outcomes.append(
                Outcome(report.nodeid, "set-up", "could not run", reason=report.longreprtext)
            )

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._children.close()
        is_worker = hasattr(session.config, "workerinput")
        if is_worker or not self._setting or not self._outcomes:
            return
        if session.exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            return  # cut short, so there is no verdict
        self.report = Report(self._setting, self._outcomes)
        write_replays(fault.shortest for fault in self.report.faults)
        if self.report.exit_status in (DIVERGENCE, COULD_NOT_RUN):
            session.exitstatus = self.report.exit_status

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.report and not terminalreporter.config.option.no_summary:
            terminalreporter.section("amp-parity")
            terminalreporter.write_line(self.report.text())

    def _batch_with(self, case: Case, session: pytest.Session) -> list[Case]:
        """The selected cases of its area."""
        selected = (_parameter(item, "case") for item in session.items)
        return [other for other in selected if isinstance(other, Case) and other.area == case.area]


def _parameter(item: pytest.Item | None, name: str) -> Any:
    call = getattr(item, "callspec", None)
    return call.params.get(name) if call else None


def _settle(item: pytest.Item, outcome: Outcome) -> None:
    __tracebackhide__ = True
    item.stash[_OUTCOME] = outcome
    if outcome.status == "left out":
        pytest.skip(outcome.reason)
    if outcome.status == "known":
        pytest.xfail(outcome.reason)
    if outcome.status != "passed":
        text = "\n\n".join(map(finding_text, outcome.findings))
        pytest.fail(text or outcome.reason, pytrace=False)
