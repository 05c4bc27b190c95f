"""python -m tests.ports.operator_table: prints python_ref/state/operators.json anew.

Finds each operator's rule by running torch. A spy stands just below autocast and sees the casts,
so no kernel runs, and CUDA's rules need only fake tensors.
"""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.resources import files
from typing import Any

import torch
from msgspec.structs import replace
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

from parity_tests.ports.drivers.python import operators
from parity_tests.protocol.operands import Operand, in_dtypes
from parity_tests.protocol.operator_samples import SAMPLES as RUNNABLE
from python_ref.state.operators import Rule, rules

_M, _B, _IMAGE = Operand((2, 2)), Operand((1, 2, 2)), Operand((1, 1, 2, 2))
_NAMED, _ONES, _ZEROS = Operand((2,), named=True), (1, 1), (0, 0)
# These serve only to find the rule. The first six need a GPU, and torch runs the last two nowhere.
SAMPLES = RUNNABLE | {
    "cudnn_convolution": (_IMAGE, _IMAGE, _ZEROS, _ONES, _ONES, 1, *[False] * 3),
    "cudnn_convolution_transpose": (_IMAGE, _IMAGE, _ZEROS, _ZEROS, _ONES, _ONES, 1, *[False] * 3),
    "_scaled_dot_product_flash_attention": (_IMAGE, _IMAGE, _IMAGE),
    "_thnn_fused_gru_cell": (Operand((2, 6)), Operand((2, 6)), _M),
    "_thnn_fused_lstm_cell": (Operand((2, 8)), Operand((2, 8)), _M),
    # Its rule would cast float32 weights with cuDNN itself, which fake tensors cannot do.
    "_cudnn_rnn": (
        _B, (Operand((2, 2), "float16"),) * 2, 2, None, _B, None, 0, 2, 0, 1, False, 0.0, False,
        False, (), None,
    ),
    "norm.names_ScalarOpt_dim": (_NAMED, 2, ("N",)),
    "index_copy.dimname": (_NAMED, "N", Operand((2,), "int64", "zeros"), _NAMED),
}  # fmt: skip


class _Seen(BaseException):
    pass


def with_a_rule(device: str) -> list[str]:
    key = f"Autocast{device.upper()}"
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return sorted(name.removeprefix("aten::") for name in names)


def rule_of(operator: str, device: str) -> Rule:
    try:
        from_wide = _runs_in(operator, device, "float32", "float32")
    except RuntimeError as error:
        if "unsafe to autocast" not in str(error):
            raise
        return Rule.REFUSED
    from_low = _runs_in(operator, device, "float16", "float16")
    rules = {
        (torch.float16, torch.float16): Rule.LOW_PRECISION,
        (torch.float32, torch.float32): Rule.FLOAT32,
        (torch.float32, torch.float16): Rule.WIDEST,
    }
    return rules[from_wide, from_low]


def table() -> dict[str, Any]:
    """The present one, with the part of the installed torch made anew."""
    table: dict[str, Any] = json.loads(
        files("python_ref.state").joinpath("operators.json").read_bytes()
    )
    major, minor = map(int, torch.__version__.split(".")[:2])
    for device in ("cpu", "cuda"):
        if lacking := set(with_a_rule(device)) - SAMPLES.keys():
            raise LookupError(f"Add samples for {sorted(lacking)} to operator_samples.py.")
        now = {operator: rule_of(operator, device) for operator in with_a_rule(device)}
        if (major, minor) == (2, 10):
            table[device] = {rule: [name for name in now if now[name] is rule] for rule in Rule}
        else:
            before = rules(device, f"{major}.{minor - 1}")
            changes = {n: now.get(n) for n in sorted(now | before) if now.get(n) != before.get(n)}
            table["later"].setdefault(f"{major}.{minor}", {})[device] = changes
    return table


def _runs_in(operator: str, device: str, first: Any, others: Any) -> torch.dtype:
    """The dtype that it is told to compute in, or else the one of its first floating input."""
    # Neither the spy nor a fake tensor takes names, and no kernel will miss them.
    sample = [replace(a, named=False) if isinstance(a, Operand) else a for a in SAMPLES[operator]]
    try:
        with _spying_on(operator, device), FakeTensorMode() if device == "cuda" else nullcontext():
            arguments = in_dtypes(sample, first, others)
            if operator == "norm.names_ScalarOpt_dim":  # no public function takes its arguments
                torch._C._VariableFunctions.norm(
                    *(operators.value_of(a, device) for a in arguments)
                )
            operators.run(operator, arguments, device)
    except _Seen as seen:
        told = [given for given in seen.args if isinstance(given, torch.dtype)]
        tensors = [given for given in seen.args if isinstance(given, torch.Tensor)]
        return next(iter(told or [t.dtype for t in tensors if t.is_floating_point()]))
    raise LookupError(f"The sample of {operator} does not reach it.")


@contextmanager
def _spying_on(operator: str, device: str) -> Iterator[None]:
    def spy(*arguments: object, **keywords: object) -> None:
        raise _Seen(*tree_leaves((arguments, keywords)))

    name = operator.partition(".")[0]
    # A rule of `norm` goes on to the overload that takes a dtype.
    norms = [f"norm.{overload}" for overload in _NORMS if hasattr(torch.ops.aten.norm, overload)]
    overloads = norms if name == "norm" else [operator]
    with torch.library._scoped_library("aten", "IMPL") as library:
        for overload in overloads:
            library.impl(overload, spy, f"Autograd{device.upper()}")
        torch.set_autocast_dtype(device, torch.float16)
        torch.set_autocast_enabled(device, True)  # the raw flag, which needs no GPU
        try:
            yield
        finally:
            torch.set_autocast_enabled(device, False)


_NORMS = ("ScalarOpt_dtype", "ScalarOpt_dim_dtype", "names_ScalarOpt_dim_dtype")

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps(table(), indent=1))
