"""What a case is, and the shorthand that cases are written in."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from parity_tests.cases.situation import Situation
from parity_tests.protocol import ops
from parity_tests.protocol.answers import Observation

INF, NAN = math.inf, math.nan

_READERS: dict[str, Callable[[Any], object]] = {
    "rejected": lambda seen: seen.rejected,
    "scale": lambda seen: seen.scale,
    "tracker": lambda seen: seen.state.growth_tracker,
    "p": lambda seen: seen.parameters["p"],
    "q": lambda seen: seen.parameters["q"],
    "gradient": lambda seen: seen.gradients.get("p"),
    "q_gradient": lambda seen: seen.gradients.get("q"),
    "output": lambda seen: seen.output.values,
    "output_dtype": lambda seen: seen.output.dtype,
    "requires_grad": lambda seen: seen.output.requires_grad,
    "enabled": lambda seen: seen.autocast.cpu_enabled,
    "dtype": lambda seen: seen.autocast.cpu_dtype,
    "cache": lambda seen: seen.autocast.cache_enabled,
    "depth": lambda seen: seen.autocast.depth,
}


class Expect:
    """What holds after the op before it. torch is held to it, and every subject to torch."""

    def __init__(self, **values: object) -> None:
        self.values = values

    def surprises(self, seen: Observation) -> Iterator[str]:
        for name, value in self.values.items():
            if _exactly(actual := _READERS[name](seen)) != _exactly(value):
                yield f"{name} is {actual}, not {value}"


REJECTED = Expect(rejected=True)
Script: TypeAlias = "ops.Op | Expect | Sequence[Script]"


@dataclass(frozen=True)
class Case:
    name: str
    rule: str
    about: tuple[Situation, ...]
    program: ops.Program
    expectations: list[tuple[int, Expect]]
    area: str = ""

    def surprise_in(self, observations: Sequence[Observation]) -> str | None:
        for index, expect in self.expectations:
            for surprise in expect.surprises(observations[index]):
                return f"after call {index + 1}, {surprise}"
        return None


def case(name: str, about: Situation | tuple[Situation, ...], rule: str, *script: Script) -> Case:
    program: ops.Program = []
    expectations = []
    for item in _flattened(script):
        if isinstance(item, Expect):
            expectations.append((len(program) - 1, item))
        else:
            program.append(item)
    return Case(name, rule, about if isinstance(about, tuple) else (about,), program, expectations)


def scaler(
    scale: float = 4.0, growth: float = 2.0, backoff: float = 0.5, interval: int = 2000
) -> ops.NewScaler:
    return ops.NewScaler(scale, growth, backoff, interval)


def backward(p: float | None = None, **others: float | list[float]) -> ops.Backward:
    """A scaled backward pass, by the true gradient of each parameter."""
    given = ({} if p is None else {"p": p}) | others
    return ops.Backward({k: v if isinstance(v, list) else [v] for k, v in given.items()})


def iteration(gradient: float) -> list[ops.Op]:
    return [ops.ZeroGrad(), backward(gradient), ops.Step(), ops.Update()]


def parameter_q(**traits: Any) -> ops.AddParameters:
    return ops.AddParameters(["q"], **traits)


CLEAN, OVERFLOW = iteration(0.25), iteration(INF)


def _flattened(script: Script) -> Iterator[ops.Op | Expect]:
    if isinstance(script, Sequence):
        for part in script:
            yield from _flattened(part)
    else:
        yield script


def _exactly(value: object) -> object:
    if isinstance(value, list):
        return [_exactly(item) for item in value]
    return repr(float(value)) if isinstance(value, int | float) else value
