"""Where a port's answers differ from the oracle's. There is no tolerance, and nothing is masked."""

from collections.abc import Iterator, Set
from dataclasses import dataclass
from operator import attrgetter

import msgspec

from parity_tests.ports.run.lockstep import Trial
from parity_tests.protocol.answers import Observation
from parity_tests.protocol.features import Feature
from parity_tests.protocol.notation import text_of, values_in

# Each field of an observation, and the feature with which a port has it.
FIELDS = {
    "rejected": None,
    "parameters": Feature.SCALER,
    "gradients": Feature.SCALER,
    "scale": Feature.SCALER,
    "state": Feature.STATE,
    "autocast": Feature.AUTOCAST,
    "output": None,
    "unreadable": None,
    "steps": Feature.STEPS,
    "stepped_on": Feature.STEPS,
    "optimizer_state": Feature.STEPS,
    "buffer": Feature.ALIASES,
    "loss_changed": Feature.ALIASES,
    "dtypes": None,
}

_bits = msgspec.msgpack.Encoder(order="deterministic").encode


@dataclass(frozen=True)
class Difference:
    """One value after one call. None is absent."""

    index: int
    path: str
    wanted: object
    got: object


class Comparison:
    def __init__(self, offers: Set[Feature]) -> None:
        self._fields = [field for field, needed in FIELDS.items() if needed in {None, *offers}]
        self._compared = attrgetter(*self._fields)

    def differences(self, trial: Trial) -> list[Difference]:
        """All of them, to the program's end."""
        pairs = enumerate(zip(trial.expected, trial.run.observations, strict=False))
        return [
            difference
            for index, (want, got) in pairs
            if _bits(self._compared(want)) != _bits(self._compared(got))
            for difference in self._between(index, want, got)
        ]

    def _between(self, index: int, want: Observation, got: Observation) -> Iterator[Difference]:
        right, wrong = values_in(want), values_in(got)
        for path in right | wrong:
            wanted, found = right.get(path), wrong.get(path)
            is_same = _bits(wanted) == _bits(found) or text_of(wanted) == text_of(found)
            if not is_same and path.partition(".")[0] in self._fields:
                yield Difference(index, path, wanted, found)
