"""This is the public API of docs/guide-scaler-and-autocast.md. Everything else is private.

The names are imported on first use, so that a child process loads only what it needs.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from parity_tests.cases.case import Case, Expect, iteration
    from parity_tests.errors import CouldNotRun
    from parity_tests.loop.function import check_loop
    from parity_tests.ports.check import check
    from parity_tests.ports.grade.known import KnownFailures
    from parity_tests.ports.report import Report
    from parity_tests.ports.subjects.port import Port
    from parity_tests.protocol import ops

__all__ = [
    "Case", "CouldNotRun", "Expect", "KnownFailures", "Port", "Report", "check", "check_loop",
    "iteration", "ops",
]  # fmt: skip

_HOMES = {
    "Case": "cases.case",
    "CouldNotRun": "errors",
    "Expect": "cases.case",
    "KnownFailures": "ports.grade.known",
    "Port": "ports.subjects.port",
    "Report": "ports.report",
    "check": "ports.check",
    "check_loop": "loop.function",
    "iteration": "cases.case",
    "ops": "protocol",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = f"{__name__}.{_HOMES[name]}"
    return getattr(__import__(home, fromlist=[name]), name)
