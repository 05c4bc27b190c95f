"""A profile is written as `NAME[,KEY=VALUE...]`."""

from dataclasses import fields
from typing import Annotated, Any

import msgspec

from parity_tests.errors import CouldNotRun
from python_ref.state.floats import FLOAT32_MAX
from python_ref.state.schedules import PROFILES, Profile

_SCALE = Annotated[float, msgspec.Meta(ge=0, le=FLOAT32_MAX)], "a float32 that is not negative"
_COUNT = Annotated[int, msgspec.Meta(ge=1, le=1000)], "a whole number from 1 to 1000"
_FLAG = bool, "true or false"
_OPTIONS: dict[str, tuple[Any, str]] = {
    "min_scale": _SCALE,
    "max_scale": _SCALE,
    "hysteresis": _COUNT,
    "max_consecutive_skips": _COUNT,
    "consecutive_hysteresis": _FLAG,
    "raise_error_at_min_scale": _FLAG,
}


def read_profile(text: str) -> Profile:
    name, *given = (part.strip() for part in text.lower().split(","))
    if name not in PROFILES:
        raise CouldNotRun(f"There is no profile {name[:40]!r}. Choose from {', '.join(PROFILES)}.")
    keys, options = list(options_of(PROFILES[name]())), {}
    for key, _, value in (map(str.strip, part.partition("=")) for part in filter(None, given)):
        if key not in keys or key in options:
            offered = f"It takes {', '.join(keys)}, each once." if keys else "It takes no options."
            raise CouldNotRun(f"The profile {name} cannot take {key[:40]!r} here. {offered}")
        kind, words = _OPTIONS[key]
        try:
            options[key] = msgspec.convert(value, kind, strict=False)
        except msgspec.ValidationError:
            raise CouldNotRun(f"{key} cannot be {value[:40]!r}. Give {words}.") from None
    profile = PROFILES[name](**options)
    if profile.max_scale < profile.min_scale or not profile.max_scale:
        raise CouldNotRun("max_scale is 0, or below min_scale. Give a larger one.")
    return profile


def name_of(profile: Profile) -> str:
    return type(profile).__name__.lower()


def options_of(profile: Any) -> dict[str, Any]:
    return {field.name: getattr(profile, field.name) for field in fields(profile)}


def text_of_profile(profile: Profile) -> str:
    """Leaves out the options that are at their defaults."""
    defaults = options_of(type(profile)())
    changed = ((key, v) for key, v in options_of(profile).items() if v != defaults[key])
    options = (f"{key}={value}".lower().removesuffix(".0") for key, value in changed)
    return ",".join([name_of(profile), *options])
