"""Tells a port that fails against torch which profile its schedule follows."""

import math
from collections.abc import Iterator, Sequence

from msgspec.structs import asdict

from parity_tests.cases import profiles
from parity_tests.cases.case import OVERFLOW, iteration, scaler
from parity_tests.ports.plan.adapter import Adapter
from parity_tests.ports.plan.plan import Plan
from parity_tests.ports.run.workers import Worker
from parity_tests.protocol import ops
from parity_tests.protocol.profiles import text_of_profile
from python_ref.state.floats import FLOAT32_MAX
from python_ref.state.scaler import Scaler
from python_ref.state.schedules import DeepSpeed, Flax, Jmp, Keras, Megatron, Profile, Torch

Scales = list[tuple[float | None, bool]]  # at each update: the scale, and whether it threw
_START = 1024.0
_DOWN = [scaler(_START), *OVERFLOW * 200]
_UP = [scaler(_START, interval=1), *iteration(0.0) * 117]  # up to 2^127


def profile_hint(worker: Worker, plan: Plan) -> str:
    port = worker.ports[0]
    lacks = worker.greetings[port].lacks

    def scales_in(programs: Sequence[ops.Program]) -> Iterator[Scales]:
        for trial in worker.try_out(port, programs, plan.offers):
            answered = zip(trial.program, trial.reply.observations, strict=False)
            yield [(seen.scale, seen.rejected) for op, seen in answered if op == ops.Update()]

    if port.launch.is_ours or not worker.oracle.subject.launch.is_ours:
        return ""
    for candidate in _candidates(*scales_in([_DOWN, _UP])):
        cases = (case.program for case in profiles.cases_of(candidate))
        programs = list(map(Adapter.of(candidate, lacks), cases))
        if list(scales_in(programs)) == [list(_scales_of(candidate, p)) for p in programs]:
            text = text_of_profile(candidate)
            advice = f"Its schedule is that of a profile. If that is meant, use --profile {text}"
            return "" if candidate in (plan.choice.profile, Torch()) else advice
    return ""


def _candidates(down: Scales, up: Scales) -> Iterator[Profile]:
    """Yields each profile, with the options that the way down and the way up suggest."""
    lowest, highest = (scales[-1][0] if scales else None for scales in (down, up))
    moves = [number for number, (scale, _) in enumerate(down, 1) if scale != _START]
    errors = [number for number, (_, threw) in enumerate(down, 1) if threw]
    if lowest is None or highest is None or not moves or not 0 <= lowest < highest <= FLOAT32_MAX:
        return
    bounds = {
        "min_scale": lowest or -math.inf,
        "max_scale": highest if highest == up[-9:][0][0] else math.inf,
    }
    yield Torch(**bounds, hysteresis=moves[0], max_consecutive_skips=min(errors, default=math.inf))
    yield from (Keras(), Jmp(lowest), Flax(lowest), Megatron(lowest, moves[0]))
    for is_consecutive in (False, True):
        yield DeepSpeed(lowest, moves[0], is_consecutive, raise_error_at_min_scale=bool(errors))


def _scales_of(profile: Profile, program: ops.Program) -> Iterator[tuple[float, bool]]:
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
