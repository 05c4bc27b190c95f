"""Where a subject's observations first differ from torch's. There is no tolerance."""

import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from operator import attrgetter

import msgspec

from parity_tests.cases.situation import Situation
from parity_tests.protocol import ops
from parity_tests.protocol.answers import Observation, SavedState
from parity_tests.protocol.features import Feature

# A port can be wrong in these two and right in all that follows. Since they show in most programs,
# each is left out once its own case has failed on it, or it would bury every other fault.
VIEWS = {Situation.SAVED_STATE: "state", Situation.SKIPPED_GRADIENTS: "gradients"}

_READS_GRADIENTS = (ops.Step, ops.Unscale)
_bits = msgspec.msgpack.Encoder(order="deterministic").encode


@dataclass(frozen=True)
class Difference:
    index: int  # of the op
    field: str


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
        spared = False
        for index, (want, got) in enumerate(zip(expected, actual, strict=False)):
            reads_gradients = isinstance(program[index], _READS_GRADIENTS)
            if spared and reads_gradients:
                return None, index  # from here on it would differ for that reason alone
            if _bits(self._compared(want)) == _bits(self._compared(got)):
                spared = False
                continue
            differing = self.differing(want, got)
            spared = "gradients" in differing and (
                spared or (self._spares_skipped_gradients and reads_gradients and _overflowed(want))
            )
            if differing := [field for field in differing if not spared or field != "gradients"]:
                return Difference(index, differing[0]), index + 1
        return None, len(actual)

    def differing(self, want: Observation, got: Observation) -> list[str]:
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


def _overflowed(observation: Observation) -> bool:
    return not all(math.isfinite(v) for values in observation.gradients.values() for v in values)
