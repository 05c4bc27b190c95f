"""A profile has these cases in the place of those that teach torch's schedule."""

import math
from collections.abc import Iterator
from itertools import product

from parity_tests.cases.case import CLEAN, OVERFLOW, REJECTED, Case, Expect, case, iteration, scaler
from parity_tests.protocol import ops
from python_ref.state.floats import float32
from python_ref.state.schedules import DeepSpeed, Profile, Torch


def cases_of(profile: Profile) -> list[Case]:
    cases = [*_of_the_options(profile), case("scale-follows-the-profile", profile.rule, patterns())]
    for made in cases:
        made.area = "profile"
    return cases


def patterns() -> ops.Program:
    """Any four outcomes in a row, at several settings, and the ways to both ends of float32."""
    clean = iteration(0.0)  # no finite scale makes it overflow
    rows = [op for row in product([OVERFLOW, clean], repeat=4) for step in row for op in step]
    return [
        scaler(1024.0, interval=1), *rows,
        scaler(1024.0, interval=2), *rows, *clean * 7, *OVERFLOW * 6, *clean * 7,
        scaler(1000.1, 1.1, 0.3, interval=1), *(clean * 3 + OVERFLOW) * 8,
        scaler(2.0**-125), *OVERFLOW * 8,
        scaler(2.0**127, interval=1), *clean * 2,
    ]  # fmt: skip


def _of_the_options(profile: Profile) -> Iterator[Case]:
    floor, ceiling = profile.held(profile.min_scale, is_started=True), float32(profile.max_scale)
    forgiven = OVERFLOW * (profile.hysteresis - 1)
    start = min(max(1024.0, floor * 4), ceiling, 2.0**127)
    lower = max(start / 2, floor)
    if floor > 0:
        yield case(
            "scale-stops-at-the-floor",
            f"Overflows take the scale down to {profile.min_scale:g}, and no further.",
            scaler(min(floor * 3, start), interval=1),
            forgiven, OVERFLOW * 3, Expect(scale=floor), CLEAN * 3,
        )  # fmt: skip
    if ceiling < math.inf:
        yield case(
            "scale-stops-at-the-ceiling",
            f"Growth takes the scale up to {profile.max_scale:g}, and no further.",
            scaler(max(ceiling / 3, floor), interval=1),
            CLEAN * 3, Expect(scale=ceiling), forgiven, OVERFLOW, CLEAN * 2,
        )  # fmt: skip
    if forgiven:
        yield case(
            "hysteresis-delays-the-backoff",
            f"Every overflow is skipped, but only from number {profile.hysteresis} on does each "
            "back off.",
            scaler(start),
            forgiven, Expect(scale=start, p=[1]), OVERFLOW, Expect(scale=lower), OVERFLOW,
        )  # fmt: skip
        by_any = isinstance(profile, Torch) or (
            isinstance(profile, DeepSpeed) and profile.consecutive_hysteresis
        )
        yield case(
            "hysteresis-is-refilled",
            f"Overflows are counted anew after {'any clean update' if by_any else 'growth only'}.",
            scaler(start),
            forgiven, CLEAN, OVERFLOW, Expect(scale=start if by_any else lower),
            scaler(start, interval=2),
            forgiven, OVERFLOW, CLEAN * 3, forgiven, Expect(scale=min(lower * 2, ceiling)),
        )  # fmt: skip
    if isinstance(profile, Torch) and (most := profile.max_consecutive_skips) < math.inf:
        yield case(
            "too-many-skips-are-an-error",
            f"With {most} skipped steps in a row, update does its work, and then throws.",
            scaler(start),
            OVERFLOW * (int(most) - 1), CLEAN, OVERFLOW * int(most), REJECTED,
            CLEAN, Expect(rejected=False),
        )  # fmt: skip
