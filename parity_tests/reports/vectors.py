"""The scaler's named cases with torch's answers, for ports that want no Python in their CI."""

from collections.abc import Sequence

from msgspec.structs import replace

from parity_tests.cases import CASES, Case
from parity_tests.cases.situation import CHANGED_AFTER_TORCH_2_10, MISUSE
from parity_tests.errors import CouldNotRun
from parity_tests.protocol import wire
from parity_tests.protocol.answers import Observation
from parity_tests.protocol.features import Feature
from parity_tests.subjects.oracle import Oracle

FILE_NAME, FORMAT, VERSION = "scaler.json", "amp-parity-vectors", 1
_LONGEST_PROGRAM = 2**16  # bytes: the one case with a large tensor would triple the file


def vectors_json(oracle: Oracle) -> bytes:
    """One step on each line, so that a change reads well as a diff."""
    version = oracle.greeting.torch_version
    left_out = frozenset() if version.startswith("2.10.") else CHANGED_AFTER_TORCH_2_10
    cases = [
        case
        for case in CASES.values()
        if Feature.AUTOCAST not in case.needs
        and left_out.isdisjoint(case.about)
        and len(wire.encode(case.program)) < _LONGEST_PROGRAM
    ]
    answers = oracle.recall([case.program for case in cases])
    head = {"format": FORMAT, "version": VERSION, "torch": version}
    return _with_list(head, "cases", list(map(_vector, cases, answers))) + b"\n"


def _vector(case: Case, answers: Sequence[Observation]) -> bytes:
    if case.first_surprise(answers):
        raise CouldNotRun(f"torch itself does not do what {case.name} says.")
    head = {
        "name": case.name,
        "rule": case.rule,
        "level": "core" if MISUSE.isdisjoint(case.about) else "misuse",
        "needs": sorted(case.needs),
    }
    steps = [
        wire.encode({"request": op, "answer": replace(answer, autocast=None, message="")})
        for op, answer in zip(case.program, answers, strict=True)
    ]
    return _with_list(head, "steps", steps)


def _with_list(head: object, key: str, items: list[bytes]) -> bytes:
    return b'%s,"%s":[\n%s\n]}' % (wire.encode(head)[:-1], key.encode(), b",\n".join(items))
