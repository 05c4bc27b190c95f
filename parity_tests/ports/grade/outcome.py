"""An outcome says how one case or one part of a search went."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from parity_tests.ports.grade.known import Entry
from parity_tests.ports.run.trial import Trial

# The worst comes first.
Status = Literal["failed", "could not run", "known", "left out", "passed"]


@dataclass(frozen=True)
class Failure:
    """This is one program that keeps the check from passing."""

    kind: Literal["difference", "changed pin", "expectation", "leak", "breakdown"]
    trial: Trial
    # For a pin or an expectation, these are the call and the values that were due after it.
    index: int = 0
    due: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    name: str
    area: str
    status: Status
    reason: str = ""
    failures: list[Failure] = field(default_factory=list)
    entry: Entry | None = None  # what a list would have to say for it to pass
    caveat: str = ""  # for the verdict
    compared: int = 0
    seconds: float = field(default=0, compare=False)
