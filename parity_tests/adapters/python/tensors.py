"""The parameters and optimizers that a port is tried on."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, assert_never

import torch

from parity_tests.protocol import DEVICE_VARIABLE, ops
from parity_tests.protocol.answers import Output

DEVICE = os.environ.get(DEVICE_VARIABLE, "cpu")


class PlainSgd(torch.optim.Optimizer):
    """SGD at rate 1: one subtraction, which every processor and library rounds alike.

    It is set up as if unpickled, since torch's own way imports its compiler, which takes seconds.
    """

    def __init__(self, groups: list[list[torch.Tensor]]) -> None:
        param_groups = [{"params": list(group), "lr": 1.0} for group in groups]
        self.__setstate__(
            {"defaults": {"lr": 1.0}, "state": defaultdict(dict), "param_groups": param_groups}
        )

    def step(self, closure: Any = None) -> Any:
        # torch's way of calling the hooks takes longer than the step, so only if a port has any.
        has_hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        (self.profile_hook_step(PlainSgd._subtract) if has_hooks else PlainSgd._subtract)(self)

    step.hooked = True  # type: ignore[attr-defined]

    def _subtract(self) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.data.add_(parameter.grad, alpha=-1)


def tensor_of(values: Sequence[float], dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.float32:
        return torch.tensor(values, device=DEVICE, dtype=dtype)
    return torch.tensor(values, dtype=torch.float64).to(DEVICE, dtype)


@cache
def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def values_of(tensor: torch.Tensor) -> list[float]:
    stored = tensor._values() if tensor.is_sparse else tensor
    return (stored if stored.dim() == 1 else stored.flatten()).tolist()


def output_of(tensor: torch.Tensor) -> Output:
    return Output(name_of(tensor.dtype), values_of(tensor), tensor.requires_grad)


class Tensors:
    def __init__(self) -> None:
        self.parameters: dict[str, torch.Tensor] = {}
        self.optimizers: dict[str, PlainSgd] = {}
        # torch's scaler knows an optimizer by id, and would mistake a new one for a freed one.
        self._retired: list[PlainSgd] = []
        self._add(ops.AddParameters([ops.PARAMETER]))

    def apply(self, op: ops.TensorOp) -> None:
        match op:
            case ops.AddParameters():
                self._add(op)
            case ops.ReplaceParameter():
                self._replace(op.parameter)
            case ops.ReplaceOptimizer():
                old = self.optimizers[op.optimizer]
                self._retired.append(old)
                self.optimizers[op.optimizer] = PlainSgd(
                    [group["params"] for group in old.param_groups]
                )
            case ops.SetGradient():
                parameter = self.parameters[op.parameter]
                parameter.grad = _laid_out(op, parameter)
            case ops.ClearGradient():
                self.parameters[op.parameter].grad = None
            case ops.ZeroGrad():
                for parameter in self.parameters.values():
                    parameter.grad = None
            case ops.Bump():
                self.parameters[ops.PARAMETER].detach().add_(1)
            case _:
                assert_never(op)

    def loss_with(self, gradients: Mapping[str, list[float]]) -> torch.Tensor:
        """A loss whose gradients are the given ones. No operator in it is subject to autocast."""
        terms = []
        for name, values in gradients.items():
            parameter = self.parameters[name]
            wide = torch.float64 if parameter.dtype == torch.float64 else torch.float32
            factors = tensor_of(values, wide)
            factors = factors if parameter.dim() == 1 else factors.view(parameter.shape)
            terms.append((parameter * factors).sum())
        return sum(terms[1:], terms[0])

    def model_loss(self, op: ops.Forward) -> torch.Tensor:
        """Layers of width one: a longer dot product would depend on the BLAS in use."""
        hidden = tensor_of([op.input], torch.float32)
        for name in op.layers:
            hidden = torch.matmul(hidden, self.parameters[name]).unsqueeze(0)
        return torch.nn.functional.mse_loss(hidden, torch.full_like(hidden, 0.5))

    def read_parameters(self) -> dict[str, list[float]]:
        return {name: values_of(parameter) for name, parameter in self.parameters.items()}

    def read_gradients(self) -> dict[str, list[float]]:
        found = ((name, parameter.grad) for name, parameter in self.parameters.items())
        return {name: values_of(gradient) for name, gradient in found if gradient is not None}

    def _add(self, op: ops.AddParameters) -> None:
        for name in op.names:
            if name not in self.parameters:
                ones = torch.ones(op.shape, dtype=getattr(torch, op.dtype), device=DEVICE)
                self.parameters[name] = torch.nn.Parameter(ones, requires_grad=not op.frozen)
        added = [self.parameters[name] for name in op.names]
        optimizer = self.optimizers.get(op.optimizer)
        if optimizer is None:
            self.optimizers[op.optimizer] = PlainSgd([added])
        elif op.group < len(optimizer.param_groups):
            optimizer.param_groups[op.group]["params"] += added
        else:
            optimizer.param_groups.append({"params": added, "lr": 1.0})

    def _replace(self, name: str) -> None:
        old = self.parameters[name]
        new = self.parameters[name] = torch.nn.Parameter(torch.ones_like(old), old.requires_grad)
        for optimizer in self.optimizers.values():
            for group in optimizer.param_groups:
                group["params"][:] = [new if held is old else held for held in group["params"]]


def _laid_out(op: ops.SetGradient, parameter: torch.Tensor) -> torch.Tensor:
    values = tensor_of(op.values, parameter.dtype)
    if op.layout == "sparse":
        indices = torch.tensor([op.indices], dtype=torch.int64, device=DEVICE)
        return torch.sparse_coo_tensor(indices, values, parameter.shape)
    dense = values.view(parameter.shape)
    if op.layout == "transposed":
        return dense.t().contiguous().t()
    if op.layout == "strided":
        # A port that reads the gaps sees an overflow.
        return torch.stack([dense, torch.full_like(dense, math.inf)], -1).select(-1, 0)
    return dense
