"""Turns requests into calls, and what they leave behind into observations."""

import gc
from concurrent.futures import ThreadPoolExecutor
from typing import Any, assert_never

import torch

from parity_tests.ports.drivers.python import memory, operators, surroundings
from parity_tests.ports.drivers.python.regions import Regions, probe, read_flags
from parity_tests.ports.drivers.python.scaling import Scaling
from parity_tests.ports.drivers.python.tensors import Tensors
from parity_tests.ports.drivers.python.traits import Traits
from parity_tests.ports.drivers.python.values import DEVICE, output_of, summary
from parity_tests.protocol import VERSION, ops, wire
from parity_tests.protocol.answers import Greeting, Observation
from parity_tests.protocol.features import Feature

_decode: wire.Decoder[ops.Request] = wire.Decoder(ops.Request)


class Driver:
    def __init__(self, port: Any, name: str) -> None:
        torch.set_num_threads(1)
        self._name = name
        autocast = getattr(port, "autocast", None)
        self._traits = Traits(port)
        self._other_thread = ThreadPoolExecutor(1)
        self._regions = [Regions(autocast, self._traits) for _ in range(2)]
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
            traits = self._traits
            return Greeting(
                VERSION, self._name, sorted(traits.offers), versions, traits.borrowed,
                traits.unseen, sorted(traits.lacks),
            )  # fmt: skip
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
        traits = self._traits
        has_state = Feature.STATE in traits.offers - traits.lacks
        self._scaling = Scaling(traits.new_scaler, self._tensors, has_state, traits.forwards)
        surroundings.reset()

    def _observe(self, op: ops.Op | ops.Advance) -> Observation:
        result: dict[str, Any] = {"rejected": False}
        calls = op.calls * op.times if isinstance(op, ops.Repeat) else (op,)
        for call in calls:
            try:
                given = self._apply(call)
                result |= given if given and call is op else {}
            except Exception as error:
                result |= {"rejected": True, "message": summary(error)}
        seen = self._scaling.read() | self._tensors.read() | result
        return Observation(autocast=read_flags(), **seen)

    def _apply(self, op: ops.Op | ops.Advance) -> dict[str, Any] | None:
        """Gives the fields of the observation that only this op has."""
        weight = self._tensors.parameters[ops.PARAMETER]
        if isinstance(op, ops.RegionOp):
            self._regions[self._thread].apply(op)
        elif isinstance(op, ops.TensorOp):
            self._tensors.apply(op)
        elif isinstance(op, ops.ScalerOp | ops.WatchOp | ops.NewScaler | ops.Forward):
            return {"output": self._scaling.apply(op)}
        elif isinstance(op, ops.Advance):
            self._scaling.advance(op)
        elif isinstance(op, ops.Probe):
            return {"output": output_of(probe(op.operator, weight))}
        elif isinstance(op, ops.RunOperator):
            return {"dtypes": " ".join(operators.run(op.operator, op.arguments, op.device))}
        elif isinstance(op, ops.CallInRegion):
            return {"output": self._regions[self._thread].call_in(op, weight)}
        elif isinstance(op, ops.LookAround):
            return {"output": surroundings.look()}
        elif isinstance(op, ops.CountMemory):
            return {"memory": memory.count()}
        elif isinstance(op, ops.CollectGarbage):
            gc.collect()
        elif not isinstance(op, ops.SwitchThread | ops.Repeat):
            assert_never(op)
        return None
