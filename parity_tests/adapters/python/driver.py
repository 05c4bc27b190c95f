"""Turns requests into calls, and what they leave behind into observations."""

import gc
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from parity_tests.adapters.python.regions import Regions, probe, read_flags
from parity_tests.adapters.python.scaling import Scaling, offered_by_scaler
from parity_tests.adapters.python.tensors import DEVICE, Tensors, output_of
from parity_tests.protocol import VERSION, ops, wire
from parity_tests.protocol.answers import Greeting, Observation, Output
from parity_tests.protocol.features import AUTOCAST_FEATURES, Feature

_decode: wire.Decoder[ops.Request] = wire.Decoder(ops.Request)


class Driver:
    def __init__(self, port: Any, name: str) -> None:
        torch.set_num_threads(1)
        self._name = name
        self._scaler_class = getattr(port, "GradScaler", None)
        self._autocast = getattr(port, "autocast", None)
        self._offers = offered_by_scaler(self._scaler_class)
        if self._autocast is not None:
            self._offers |= AUTOCAST_FEATURES
        if self._offers >= {Feature.SCALER, Feature.AUTOCAST}:
            self._offers.add(Feature.MODEL)
        self._other_thread = ThreadPoolExecutor(1)
        self._regions = [Regions(self._autocast), Regions(self._autocast)]
        self._thread, self._switched = 0, True
        self._reset()

    def answer(self, line: bytes) -> bytes:
        return wire.line(wire.number_of(line), self._answer(_decode(line)))

    def _answer(self, request: ops.Request) -> Greeting | Observation:
        if isinstance(request, ops.Hello):
            versions = {
                "torch": str(torch.__version__),
                "instructions": torch.backends.cpu.get_cpu_capability(),
                "device": DEVICE,
            }
            return Greeting(VERSION, self._name, sorted(self._offers), versions)
        if isinstance(request, ops.Reset):
            self._reset()
            return Observation(rejected=False)
        if isinstance(request, ops.SwitchThread):
            self._thread, self._switched = 1 - self._thread, True
        if self._thread:
            return self._other_thread.submit(self._observe, request).result()
        return self._observe(request)

    def _reset(self) -> None:
        if self._switched:
            self._other_thread.submit(self._regions[1].reset).result()
        self._regions[0].reset()
        self._thread = 0
        self._switched = False
        self._tensors = Tensors()
        self._scaling = Scaling(self._scaler_class, self._tensors, Feature.STATE in self._offers)

    def _observe(self, op: ops.Op) -> Observation:
        output, rejected, message = None, False, ""
        try:
            output = self._apply(op)
        except Exception as error:
            rejected, message = True, f"{type(error).__name__}: {error}"
        scale, state, trouble = self._scaling.read()
        return Observation(
            rejected,
            self._tensors.read_parameters(),
            self._tensors.read_gradients(),
            scale,
            state,
            read_flags(),
            output,
            (message or trouble)[:300],
        )

    def _apply(self, op: ops.Op) -> Output | None:
        match op:
            case ops.Enter() | ops.Prepare() | ops.Exit() | ops.SetFlags() | ops.ClearCache():
                self._regions[self._thread].apply(op)
            case ops.Probe():
                return output_of(probe(op.operator, self._tensors.parameters[ops.PARAMETER]))
            case ops.CollectGarbage():
                gc.collect()
            case ops.SwitchThread():
                pass
            case ops.AddParameters() | ops.ReplaceParameter() | ops.ReplaceOptimizer():
                self._tensors.apply(op)
            case ops.SetGradient() | ops.ClearGradient() | ops.ZeroGrad() | ops.Bump():
                self._tensors.apply(op)
            case _:
                return self._scaling.apply(op)
        return None
