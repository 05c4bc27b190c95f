"""This child serves the reference's scaler with a profile, beside a module's autocast."""

from dataclasses import replace
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import python_ref
from parity_tests.ports.drivers.python.serving import serve
from parity_tests.processes.channel import Channel
from parity_tests.protocol.profiles import options_of, read_profile
from python_ref.state.schedules import Profile, Torch


def _new_scaler(profile: Profile, **settings: Any) -> Any:
    scaler = python_ref.GradScaler(**settings, guarded=False)
    scaler._state = replace(scaler._state, profile=profile).validated()
    return scaler


def _load(module: str, profile: Profile) -> object:
    scaler: object = partial(_new_scaler, profile)
    if isinstance(profile, Torch):  # our limits, given as a user gives them
        scaler = partial(python_ref.GradScaler, guarded=False, **options_of(profile))
    return SimpleNamespace(GradScaler=scaler, autocast=import_module(module).autocast)


def main(channel: Channel, module: str, profile: str) -> None:
    serve(channel, profile, partial(_load, module, read_profile(profile)))
