"""What a port is held to: torch, a profile, a user's schedule, or another port."""

from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from parity_tests.cases import CASES, Case, cases_for, profiles
from parity_tests.cases.situation import OF_THE_SCHEDULE
from parity_tests.cases.situation import Situation as S
from parity_tests.errors import CouldNotRun
from parity_tests.ports.explain.sighting import Sighting
from parity_tests.ports.subjects import commands
from parity_tests.ports.subjects.port import Port, bundled, torch_itself
from parity_tests.protocol.profiles import name_of, read_profile, text_of_profile
from python_ref.state.floats import float32
from python_ref.state.schedules import Profile, Torch

_MOVES = OF_THE_SCHEDULE | {S.LEGAL_CALL, S.SAVED_STATE, S.LOAD, S.MANUAL_UPDATE, S.SETTERS}


class _Unknown(Profile):
    min_scale = 1.0  # most schedules have this floor, and some refuse to start below it


@dataclass(frozen=True)
class Standard:
    oracle: Port
    profile: Profile
    title: str = ""  # if it is not the oracle's name

    @classmethod
    def of(cls, oracle: Port | type | None, profile: str | None) -> Self:
        if oracle is not None and profile is not None:
            raise ValueError("A profile is an oracle. Give either oracle or profile.")
        if isinstance(oracle, Port):
            return cls(oracle, Torch())
        if oracle is not None:
            launch = commands.scheduled(oracle)
            return cls(Port(lambda device: launch), _Unknown())
        if (chosen := read_profile("torch" if profile is None else profile)) == Torch():
            return cls(torch_itself(), chosen)
        title = f"the profile {text_of_profile(chosen)}"
        return cls(Port(lambda device: commands.profiled(chosen)), chosen, title)

    @property
    def has_torchs_schedule(self) -> bool:
        return self.profile == Torch()

    def cases(self, device: str) -> list[Case]:
        return [*cases_for(device), *self.own_cases]

    @cached_property
    def own_cases(self) -> list[Case]:
        if self.has_torchs_schedule:
            return []
        return profiles.cases_of(self.profile)[: 1 if isinstance(self.profile, _Unknown) else None]

    def bundled_ports(self) -> Port:
        if not isinstance(self.profile, Torch):
            name = "that schedule" if not self.title else name_of(self.profile)
            raise CouldNotRun(f"Our own ports do not follow {name}. Name the port to check.")
        return bundled(self.profile)

    def case_about(self, sighting: Sighting, cause: S) -> Case:
        """The one whose rule a report quotes. Those of torch's schedule may not hold here."""
        own = {case.name: case for case in self.own_cases}
        if cause is S.INEXACT_SCALE and self.title and not isinstance(self.profile, Torch):
            about = copy(CASES[cause.value])
            kind = "double" if self.profile.held(0.1, is_started=False) == 0.1 else "float32"
            about.rule = f"In {self.title}, the scale is a {kind} at all times."
            return about
        if not own or sighting.symptom.call != "update" or cause not in _MOVES:
            return CASES[cause.value]
        scale, is_overflow = sighting.expected[-1].scale or 0.0, S.BACKOFF in sighting.act
        got = sighting.trial.run.observations[-1].scale
        is_stuck = scale == sighting.expected[-2].scale or got == sighting.expected[-2].scale
        is_first_row = S.CLEAN_STEP not in sighting.met
        fitting = {
            profiles.GIVING_UP: sighting.symptom.field == "rejected",
            profiles.FLOOR: is_overflow and scale < 2 * self.profile.min_scale,
            profiles.CEILING: not is_overflow and scale == float32(self.profile.max_scale),
            profiles.HYSTERESIS: is_overflow and is_stuck and is_first_row and scale >= 1,
            profiles.REFILL: is_overflow and is_stuck and scale >= 1,
            profiles.SCHEDULE: not isinstance(self.profile, Torch),
        }
        names = [name for name in fitting if fitting[name]]
        names += [profiles.FLOOR] * (cause in (S.UPDATE_BELOW_ONE, S.SUBNORMAL_SCALE))
        names += [profiles.CEILING] * (cause is S.LARGE_SCALE)
        return next((own[name] for name in names if name in own), CASES[cause.value])
