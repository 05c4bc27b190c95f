"""Tells which shortest programs show one and the same fault."""

from collections.abc import Hashable, Iterable
from itertools import chain

from parity_tests.cases.situation import Situation as S
from parity_tests.ports.explain.sighting import ACTS, Sighting

# Most programs are in these, so that one is in them says little.
_COMMON = ACTS | {
    S.CONSTRUCTION, S.BACKWARD, S.REGION, S.PROBE, S.SKIPPED_GRADIENTS, S.MISSING_GRADIENT,
}  # fmt: skip


class Causes:
    """A program may need two unusual things, of which one does the same harm by itself.

    The other is then only a way to reach that fault, as threads are to a stale cache. A random
    program is taken more loosely than a named one, since the cases try each fault by itself.
    """

    def __init__(self) -> None:
        self.seen_in: dict[S, str] = {}
        self.of: dict[Sighting, S] = {}
        self._harms: dict[S, set[Hashable]] = {}
        self._plainest: dict[S, Sighting] = {}

    def add(self, shortest: Iterable[tuple[str, Sighting]], *, loosely: bool = False) -> None:
        """Each with the name of where it was seen. The plainest go first."""
        for name, sighting in sorted(shortest, key=lambda item: plainness(item[1])):
            akin = self._akin(sighting) if loosely else None
            cause = self.of[sighting] = self.explaining(sighting, loosely) or akin or sighting.cause
            self.seen_in.setdefault(cause, name)
            self._plainest.setdefault(cause, sighting)
            if cause is sighting.cause:
                self._harms.setdefault(cause, set()).update(sighting.harms)

    def explaining(self, sighting: Sighting, loosely: bool) -> S | None:
        """The cause, among those so far, to which it is due."""
        met = [cause for cause in self._harms if cause in sighting.met] if loosely else []
        alike = (
            s for s in (*sighting.suspects, *met) if self._harms.get(s, set()) & sighting.harms
        )
        own = [sighting.cause] if sighting.cause in self._harms else []
        if sighting.cause is S.LONG_RUN:  # it shows no single call, so any that does says more
            own += (s for s, harms in self._harms.items() if _kinds(harms) & _kinds(sighting.harms))
        return next(chain(alike, own, (cause for cause in met if cause not in _COMMON)), None)

    def _akin(self, sighting: Sighting) -> S | None:
        """A cause with the same symptom and a suspect in common.

        That is enough to share an entry of the report, but not to count as a known difference.
        """
        suspects = set(sighting.suspects) - _COMMON
        for cause, plainest in self._plainest.items():
            is_alike = (plainest.symptom, plainest.act) == (sighting.symptom, sighting.act)
            if is_alike and suspects.intersection(plainest.suspects):
                return cause
        return None


def _kinds(harms: set[Hashable]) -> set[Hashable]:
    """Without what the oracle did at the call."""
    return {harm[0] if isinstance(harm, tuple) else harm for harm in harms}


def plainness(sighting: Sighting) -> tuple[bool, int, int]:
    return (
        sighting.cause is S.LONG_RUN,
        len(set(sighting.suspects) - _COMMON),
        len(sighting.program),
    )
