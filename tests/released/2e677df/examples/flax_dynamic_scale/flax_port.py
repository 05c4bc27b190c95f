"""Serves flax's DynamicScale over amp-parity's protocol.

flax scales, unscales, checks and updates in one call, where torch has three. The adapter supplies
the three calls and their order. flax unscales, decides on overflow, and moves scale and counter.
"""

import json
import sys
from typing import Any

import flax
import jax
import numpy as np
from flax.training.dynamic_scale import DynamicScale, DynamicScaleResult

Message = dict[str, Any]


class RejectedError(Exception):
    """A call out of order."""


def run_flax(scaler: DynamicScale, gradient: np.ndarray) -> DynamicScaleResult:
    """One flax iteration, in which the backward pass gives this already scaled gradient."""
    loss = jax.custom_vjp(lambda _: np.float32(0))
    loss.defvjp(lambda _: (np.float32(0), None), lambda _, __: (gradient,))
    return scaler.value_and_grad(loss)(gradient)


@jax.jit
def iterate(fields: Message, gradient: np.ndarray) -> tuple[jax.Array, ...]:
    """Takes the settings as arguments, so that one compilation serves every scaler."""
    result = run_flax(DynamicScale(**fields), gradient)
    return result.grad, result.finite, result.dynamic_scale.scale, result.dynamic_scale.fin_steps


def floats(values: Any) -> list[str]:
    return [repr(float(value)) for value in values]


class World:
    """The parameter `p`, its gradient and the scaler. Each op is the method of its name."""

    def __init__(self) -> None:
        self.p = np.ones(1, np.float32)
        self.gradient: np.ndarray | None = None
        self.fields: Message = {}  # DynamicScale's
        self.updated: Message | None = None  # what flax made of them, from step until update
        self.unscaled = False
        self.started = False

    def reset(self, request: Message) -> None:
        self.__init__()

    def new_scaler(self, request: Message) -> None:
        self.fields = {
            "scale": float(request["init_scale"]),
            "growth_factor": float(request["growth_factor"]),
            "backoff_factor": float(request["backoff_factor"]),
            "growth_interval": request["growth_interval"],
            "fin_steps": 0,
        }
        self.updated = None
        self.unscaled = self.started = False

    def backward(self, request: Message) -> None:
        self.started = True
        scale = np.float32(self.fields["scale"])
        self.fields["scale"] = float(scale)
        for values in request["gradients"].values():
            scaled = np.array([float(value) for value in values], np.float32) * scale
            self.gradient = scaled if self.gradient is None else self.gradient + scaled

    def zero_grad(self, request: Message) -> None:
        self.gradient = None

    def step(self, request: Message) -> None:
        if not self.started or self.unscaled:
            raise RejectedError("step must come once, after backward")
        self.unscaled = True
        if self.gradient is None:
            raise RejectedError("there is no gradient")
        gradient, finite, scale, fin_steps = iterate(self.fields, self.gradient)
        self.gradient = np.asarray(gradient)
        self.updated = {"scale": float(scale), "fin_steps": int(fin_steps)}
        if finite:
            self.p = self.p - self.gradient

    def update(self, request: Message) -> None:
        if self.updated is None:
            raise RejectedError("update must come after step")
        self.fields |= self.updated
        self.updated = None
        self.unscaled = False

    def collect_garbage(self, request: Message) -> None:
        """Nothing here has a finalizer."""

    def answer(self, request: Message) -> Message:
        if request["op"] == "hello":
            versions = {"flax": flax.__version__, "jax": jax.__version__}
            return {"protocol": 1, "name": "flax", "offers": ["scaler"], "versions": versions}
        answer: Message = {"rejected": False}
        try:
            getattr(self, request["op"])(request)
        except RejectedError as error:
            answer = {"rejected": True, "message": str(error)}
        answer["parameters"] = {"p": floats(self.p)}
        if self.gradient is not None:
            answer["gradients"] = {"p": floats(self.gradient)}
        if self.fields:
            answer["scale"] = repr(self.fields["scale"])
        return answer


def main() -> None:
    np.seterr(all="ignore")  # overflow is the subject
    world = World()
    for line in sys.stdin:
        request = json.loads(line)
        print(json.dumps({"id": request["id"], **world.answer(request)}), flush=True)


if __name__ == "__main__":
    main()
