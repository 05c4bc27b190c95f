"""Tells a port that fails against torch which profile its schedule follows."""

import math
from collections.abc import Iterator, Sequence

from msgspec.structs import asdict

from parity_tests.cases import profiles
from parity_tests.cases.case import OVERFLOW, iteration, scaler
from parity_tests.ports.plan.scope import Scope
from parity_tests.ports.plan.settings import Fit
from parity_tests.ports.run.lockstep import Lockstep
from parity_tests.protocol import ops
from parity_tests.protocol.profiles import text_of_profile
from python_ref.state.floats import FLOAT32_MAX
from python_ref.state.scaler import Scaler
from python_ref.state.schedules import DeepSpeed, Flax, Jmp, Keras, Megatron, Profile, Torch

Course = list[tuple[float | None, bool]]  # at each update: the scale, and whether it threw
_START = 1024.0
_DOWN = [scaler(_START), *OVERFLOW * 200]
_UP = [scaler(_START, interval=1), *iteration(0.0) * 117]  # up to 2^127


def advice_on_profiles(lockstep: Lockstep, scope: Scope) -> str:
    port = lockstep.ports[0]
    lacks = lockstep.greetings[port].lacks

    def courses(programs: Sequence[ops.Program]) -> Iterator[Course]:
        for trial in lockstep.try_out(port, programs):
            answered = zip(trial.program, trial.run.observations, strict=False)
            yield [(seen.scale, seen.rejected) for op, seen in answered if op == ops.Update()]

    if port.launch.is_ours or not lockstep.oracle.subject.launch.is_ours:
        return ""
    for candidate in _candidates(*courses([_DOWN, _UP])):
        cases = (case.program for case in profiles.cases_of(candidate))
        programs = list(map(Fit.of(candidate, lacks), cases))
        if list(courses(programs)) == [list(_course_of(candidate, p)) for p in programs]:
            text = text_of_profile(candidate)
            advice = f"Its schedule is that of a profile. If that is meant, use --profile {text}"
            return "" if candidate in (scope.standard.profile, Torch()) else advice
    return ""


def _candidates(down: Course, up: Course) -> Iterator[Profile]:
    """Each profile, with the options that the way down and the way up suggest."""
    lowest, highest = (course[-1][0] if course else None for course in (down, up))
    moves = [number for number, (scale, _) in enumerate(down, 1) if scale != _START]
    errors = [number for number, (_, threw) in enumerate(down, 1) if threw]
    if lowest is None or highest is None or not moves or not 0 <= lowest < highest <= FLOAT32_MAX:
        return
    bounds = {
        "min_scale": lowest or -math.inf,
        "max_scale": highest if highest == up[-9][0] else math.inf,
    }
    yield Torch(**bounds, hysteresis=moves[0], max_consecutive_skips=min(errors, default=math.inf))
    yield from (Keras(), Jmp(lowest), Flax(lowest), Megatron(lowest, moves[0]))
    for is_consecutive in (False, True):
        yield DeepSpeed(lowest, moves[0], is_consecutive, raise_error_at_min_scale=bool(errors))


def _course_of(profile: Profile, program: ops.Program) -> Iterator[tuple[float, bool]]:
    state, is_overflow = Scaler(), False
    for op in program:
        if isinstance(op, ops.NewScaler):
            settings = asdict(op)
            state = Scaler(
                scale=settings.pop("init_scale"), **settings, profile=profile
            ).validated()
        elif isinstance(op, ops.Backward):
            is_overflow = math.inf in (state.scale, *op.gradients[ops.PARAMETER])
        elif isinstance(op, ops.Update):
            state = state.after(is_overflow)
            yield state.scale, state.has_given_up
