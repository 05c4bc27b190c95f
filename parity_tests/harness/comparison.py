"""Where a subject's observations first differ from torch's. There is no tolerance."""

import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from operator import attrgetter

import msgspec

from parity_tests.cases.situation import Situation
from parity_tests.harness.bench import Bench
from parity_tests.protocol import ops
from parity_tests.protocol.answers import Observation, SavedState
from parity_tests.protocol.features import Feature

# A port can be wrong in these two and right in all that follows. Since they show in most programs,
# each is left out once its own case has failed on it, or it would bury every other fault.
VIEWS = {Situation.SAVED_STATE: "state", Situation.SKIPPED_GRADIENTS: "gradients"}

_bits = msgspec.msgpack.Encoder(order="deterministic").encode


@dataclass(frozen=True)
class Difference:
    index: int  # of the op
    fields: tuple[str, ...]

    @property
    def field(self) -> str:
        """The one that says most."""
        return self.fields[0]


class Comparison:
    def __init__(self, offers: Set[Feature], left_out: Set[Situation] = frozenset()) -> None:
        shown = {
            "rejected": True,
            "scale": Feature.SCALER in offers,
            "parameters": Feature.SCALER in offers,
            "gradients": Feature.SCALER in offers,
            "autocast": Feature.AUTOCAST in offers,
            "output": True,
            "state": Feature.STATE in offers and Situation.SAVED_STATE not in left_out,
        }
        self.fields = [field for field, is_shown in shown.items() if is_shown]
        self._compared = attrgetter(*self.fields)
        self._spares_skipped_gradients = Situation.SKIPPED_GRADIENTS in left_out

    def first_difference(
        self, program: ops.Program, expected: Sequence[Observation], actual: Sequence[Observation]
    ) -> tuple[Difference | None, int]:
        """The difference, and how many ops were compared."""
        spared: set[str] = set()  # parameters whose gradients differ since a skipped step
        for index, (want, got) in enumerate(zip(expected, actual, strict=False)):
            if spared and not spared.isdisjoint(_read_by(program, index)):
                return None, index  # from here on it would differ for that reason alone
            if _bits(self._compared(want)) == _bits(self._compared(got)):
                spared = set()
                continue
            fields = self._differing(want, got)
            if self._spares_skipped_gradients:
                read = _read_by(program, index)
                excused = spared | (read if _any_overflowed(want, read) else set())
                spared = _with_other_gradients(want, got)
                fields = [f for f in fields if f != "gradients" or not spared <= excused]
            if fields:
                return Difference(index, tuple(fields)), index + 1
        return None, len(actual)

    def _differing(self, want: Observation, got: Observation) -> list[str]:
        # A port whose types have no empty state may leave a disabled scaler's out.
        excused = "state" if got.state is None and want.state == SavedState() else None
        return [
            field
            for field in self.fields
            if field != excused and dict(leaves(want, field)) != dict(leaves(got, field))
        ]


def leaves(observation: Observation, field: str) -> Iterator[tuple[str, str]]:
    """Each single value in a field, by its path, as text that is equal only if the bits are."""
    return _leaves(field, msgspec.to_builtins(getattr(observation, field)))


def _leaves(path: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(f"{path}.{key}", item)
    elif isinstance(value, list) and len(value) == 1:
        yield from _leaves(path, value[0])
    elif isinstance(value, list) and value:
        for index, item in enumerate(value):
            yield from _leaves(f"{path}[{index}]", item)
    elif value is not None:
        yield path, str(value)  # a float's text is exact, and the same for every NaN


def _read_by(program: ops.Program, index: int) -> set[str]:
    """The parameters whose gradients that op reads."""
    op = program[index]
    if not isinstance(op, ops.Step | ops.Unscale):
        return set()
    bench = Bench()
    for earlier in program[:index]:
        bench.take(earlier)
    return set(bench.held_by(op.optimizer))


def _any_overflowed(observation: Observation, names: set[str]) -> bool:
    return not all(math.isfinite(v) for name in names for v in observation.gradients.get(name, []))


def _with_other_gradients(want: Observation, got: Observation) -> set[str]:
    names = want.gradients.keys() | got.gradients.keys()
    return {n for n in names if repr(want.gradients.get(n)) != repr(got.gradients.get(n))}
