"""Turns requests into calls, and what they leave behind into observations."""

import gc
from concurrent.futures import ThreadPoolExecutor
from typing import Any, assert_never

import torch

from parity_tests.adapters.python.regions import Regions, is_torchs_autocast, probe, read_flags
from parity_tests.adapters.python.scaling import Scaling, traits_of
from parity_tests.adapters.python.tensors import DEVICE, Tensors, output_of
from parity_tests.protocol import VERSION, ops, wire
from parity_tests.protocol.answers import Greeting, Observation, Output
from parity_tests.protocol.features import WITH_AUTOCAST, Feature

_decode: wire.Decoder[ops.Request] = wire.Decoder(ops.Request)


class Driver:
    def __init__(self, port: Any, name: str) -> None:
        torch.set_num_threads(1)
        self._name = name
        self._scaler_class = getattr(port, "GradScaler", None)
        self._autocast = getattr(port, "autocast", None)
        self._offers, self._borrowed, self._unseen = traits_of(self._scaler_class)
        if self._autocast is not None:
            self._offers |= WITH_AUTOCAST
            self._borrowed += [Feature.AUTOCAST] * is_torchs_autocast(self._autocast)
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
            offers: list[str] = sorted(self._offers)
            return Greeting(VERSION, self._name, offers, versions, self._borrowed, self._unseen)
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
        scale, state, unreadable = self._scaling.read()
        return Observation(
            rejected,
            self._tensors.read_parameters(),
            self._tensors.read_gradients(),
            scale,
            state,
            read_flags(),
            output,
            list(unreadable),
            (message or "; ".join(unreadable.values()))[:300],
        )

    def _apply(self, op: ops.Op) -> Output | None:
        if isinstance(op, ops.RegionOp):
            self._regions[self._thread].apply(op)
        elif isinstance(op, ops.TensorOp):
            self._tensors.apply(op)
        elif isinstance(op, ops.ScalerOp | ops.NewScaler | ops.Forward):
            return self._scaling.apply(op)
        elif isinstance(op, ops.Probe):
            return output_of(probe(op.operator, self._tensors.parameters[ops.PARAMETER]))
        elif isinstance(op, ops.CollectGarbage):
            gc.collect()
        elif not isinstance(op, ops.SwitchThread):
            assert_never(op)
        return None
