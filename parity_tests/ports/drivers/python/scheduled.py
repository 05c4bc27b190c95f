"""This child serves the reference's scaler, with its scale moved by a user's `Schedule`."""

import pickle
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from parity_tests.ports.drivers.python.constructor import Constructor
from parity_tests.ports.drivers.python.serving import serve
from parity_tests.processes.channel import Channel
from parity_tests.processes.user_code import look_in, users_code
from parity_tests.protocol import ops
from python_ref import GradScaler
from python_ref.state.scaler import Found
from python_ref.state.schedules import Torch


class _Unrounded(Torch):
    def held(self, scale: float, is_started: bool) -> float:
        return scale


class _Scheduled(GradScaler):
    def __init__(self, new_schedule: Constructor, **settings: Any) -> None:
        super().__init__(**settings, guarded=False)
        del settings["device"]
        self._schedule = new_schedule(ops.NewScaler(**settings))
        self._take_its_scale()

    def update(self, new_scale: object = None) -> None:
        is_overflow = self._state.worst_found is Found.OVERFLOW
        super().update()
        try:
            self._schedule.update(is_overflow)
        finally:
            self._take_its_scale()

    def _take_its_scale(self) -> None:
        if self.is_enabled():
            scale = float(self._schedule.get_scale())
            self._state = replace(self._state, scale=scale, profile=_Unrounded())


def _load(pickled: str) -> object:
    with users_code("Loading the schedule"):
        new_schedule = Constructor(pickle.loads(bytes.fromhex(pickled)), is_schedule=True)
    new_schedule.for_a_trial()
    return SimpleNamespace(GradScaler=partial(_Scheduled, new_schedule), autocast=torch.autocast)


def main(channel: Channel, pickled: str, *folders: str) -> None:
    look_in(folders)
    serve(channel, "schedule", partial(_load, pickled))
