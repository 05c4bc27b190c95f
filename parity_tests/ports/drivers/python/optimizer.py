"""This is the optimizer that a port is tried on."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch


class LostArguments(Exception):
    """The scaler did not hand step's arguments on to the optimizer."""


class Sgd(torch.optim.Optimizer):
    """This is SGD at rate 1 or 0, with a momentum of 0.5 or 0, which all processors round alike.

    It is set up as if unpickled, since torch's own way imports its compiler, which takes seconds.
    """

    def __init__(
        self,
        groups: list[list[torch.Tensor]],
        on_step: Callable[["Sgd"], None],
        momentum: bool = False,
        fused: bool = False,
        rate: float = 1,
    ) -> None:
        defaults = {"lr": float(rate), "momentum": 0.5 if momentum else 0.0}
        defaults |= {"fused": True} if fused else {}  # RMSprop, for one, has no such key
        param_groups = [{"params": list(group), **defaults} for group in groups]
        self.__setstate__(
            {"defaults": defaults, "state": defaultdict(dict), "param_groups": param_groups}
        )
        self._on_step = on_step
        self.due: dict[str, object] = {}  # what the caller has given the scaler for it
        if fused:
            self._step_supports_amp_scaling = True

    def step(self, closure: Any = None, **arguments: object) -> Any:
        if arguments != self.due:
            raise LostArguments("The scaler did not hand step's arguments on to the optimizer.")
        # torch's way of calling the hooks takes longer than the step, so only if a port has any.
        has_hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        (self.profile_hook_step(Sgd._descend) if has_hooks else Sgd._descend)(self)

    step.hooked = True  # type: ignore[attr-defined]

    def _descend(self) -> None:
        self._on_step(self)
        # As in torch's fused optimizers, which unscale and skip by themselves.
        handed = vars(self) if "fused" in self.defaults else {}
        held = (parameter for group in self.param_groups for parameter in group["params"])
        if handed.get("grad_scale") is not None and any(p.grad is not None for p in held):
            _require_one_float32("grad_scale", handed["grad_scale"])
            _require_one_float32("found_inf", handed.get("found_inf"))
        elif type(handed.get("found_inf")) is not int:  # torch's, where it has checked no gradient
            _require_one_float32("found_inf", handed.get("found_inf"))
        if handed.get("found_inf") is not None and handed["found_inf"] == 1:
            return
        for group in self.param_groups:
            for parameter in group["params"]:
                if (change := parameter.grad) is None:
                    continue
                if handed.get("grad_scale") is not None:
                    wide = torch.promote_types(change.dtype, torch.float32)
                    change.copy_(change.to(wide) / handed["grad_scale"])
                if group["momentum"]:
                    change = self._with_momentum(self.state[parameter], change, group["momentum"])
                parameter.data.add_(change, alpha=-group["lr"])

    @staticmethod
    def _with_momentum(state: dict[str, Any], gradient: torch.Tensor, momentum: float) -> Any:
        if state:
            state["momentum_buffer"].mul_(momentum).add_(gradient)
            state["step"] += 1
        else:
            state.update(momentum_buffer=gradient.detach().clone(), step=torch.ones(()))
        return state["momentum_buffer"]


def _require_one_float32(name: str, handed: Any) -> None:
    """torch's fused optimizers are as strict."""
    if handed is not None and (getattr(handed, "dtype", None) != torch.float32 or handed.dim()):
        raise TypeError(f"A fused optimizer needs {name} as a 0-dim float32, not {handed!r}.")
