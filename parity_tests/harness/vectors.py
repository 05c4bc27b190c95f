"""The scaler's named cases with torch's answers, for ports that want no Python in their CI."""

from contextlib import closing

from msgspec.structs import replace

from parity_tests.cases import CASES, Case
from parity_tests.cases.situation import CHANGED_AFTER_TORCH_2_10, MISUSE
from parity_tests.harness import launches
from parity_tests.harness.errors import CouldNotRun
from parity_tests.harness.explain import is_other_torch, torch_version
from parity_tests.harness.lockstep import Lockstep, Trial
from parity_tests.harness.subject import Subject
from parity_tests.protocol import wire
from parity_tests.protocol.features import SCALER_FEATURES, needs_of

FILE_NAME, FORMAT, VERSION = "scaler.json", "amp-parity-vectors", 1
_LONGEST_PROGRAM = 2**16  # bytes: the one case with a large tensor would triple the file


def vectors_json() -> bytes:
    """One step on each line, so that a change reads well as a diff."""
    with closing(Subject(launches.oracle())) as oracle, closing(Lockstep(oracle)) as lockstep:
        oracle.greet()
        left_out = CHANGED_AFTER_TORCH_2_10 if is_other_torch(oracle) else frozenset()
        cases = [
            case
            for case in CASES
            if needs_of(case.program) <= SCALER_FEATURES
            and left_out.isdisjoint(case.about)
            and len(wire.encode(case.program)) < _LONGEST_PROGRAM
        ]
        trials = lockstep.expect([case.program for case in cases])
    head = {"format": FORMAT, "version": VERSION, "torch": torch_version(oracle)}
    return _with_list(head, "cases", list(map(_vector, cases, trials))) + b"\n"


def _vector(case: Case, trial: Trial) -> bytes:
    if surprise := case.surprise_in(trial.expected):
        raise CouldNotRun(f"torch itself does not do what {case.name} says: {surprise}.")
    head = {
        "name": case.name,
        "rule": case.rule,
        "level": "core" if MISUSE.isdisjoint(case.about) else "misuse",
        "needs": sorted(needs_of(case.program)),
    }
    steps = [
        wire.encode({"request": op, "answer": replace(answer, autocast=None, message="")})
        for op, answer in zip(case.program, trial.expected, strict=True)
    ]
    return _with_list(head, "steps", steps)


def _with_list(head: object, key: str, items: list[bytes]) -> bytes:
    return b'%s,"%s":[\n%s\n]}' % (wire.encode(head)[:-1], key.encode(), b",\n".join(items))
