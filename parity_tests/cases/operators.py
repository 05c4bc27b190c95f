"""These cases run every operator that autocast has a rule for, and some others, in a region."""

from collections.abc import Iterable, Iterator
from typing import Literal

from parity_tests.cases.case import Case, case
from parity_tests.protocol import ops
from parity_tests.protocol.operands import OperandDtype, in_dtypes
from parity_tests.protocol.operator_samples import SAMPLES
from python_ref.state.operators import Rule, rules

# Whether it runs in a low precision, or is rejected, depends on the processor.
BY_PROCESSOR = "mkldnn_rnn_layer"
_NEWER = ["rms_norm", "linalg_matrix_sqrth"]
_WITHOUT_A_RULE = [
    *(name for name in SAMPLES if name not in [*rules("cpu"), *rules("cuda"), *_NEWER]),
    *["softmax.int", "log_softmax.int", "layer_norm", "group_norm", "sum", "exp", "log", "mv"],
    *["pow.Tensor_Scalar", "rsqrt", "cumsum", "addcmul", "einsum", "dot", "upsample_nearest2d"],
]


def _calls(operators: Iterable[str], device: ops.Device) -> Iterator[ops.Op]:
    low: Literal["float16", "bfloat16"]
    for low in ("float16", "bfloat16"):
        yield ops.Enter(device, low)
        for operator in (name for name in operators if name in SAMPLES):
            dtypes: list[OperandDtype] = ["float32", low]
            if rules(device).get(operator) is Rule.WIDEST:  # which refuses the other low precision
                dtypes = ["float32", "float16", "bfloat16"]
            inputs = (in_dtypes(SAMPLES[operator], a, b) for a in dtypes for b in dtypes)
            yield from (ops.RunOperator(operator, given, device) for given in dict.fromkeys(inputs))
        yield ops.Exit()


def _case(name: str, rule: str, operators: list[str], device: ops.Device = "cpu") -> Case:
    made = case(name, rule, list(_calls(operators, device)))
    made.device = device
    return made


def _with(rule: Rule) -> list[str]:
    return [name for name, its in rules("cpu").items() if its is rule and name != BY_PROCESSOR]


CASES = [
    _case(
        "operators-follow-the-table",
        "In a region, each operator runs in the precision that autocast's table gives it.",
        _with(Rule.LOW_PRECISION),
    ),
    _case(
        "float32-operators-stay-wide",
        "Losses, linear algebra and other delicate operators run in float32.",
        _with(Rule.FLOAT32),
    ),
    _case(
        "widest-operators-promote",
        "Operators that join tensors run in the widest dtype of their inputs.",
        _with(Rule.WIDEST),
    ),
    _case(
        "other-operators-are-not-cast",
        "An operator with no rule on the device gets its inputs as they are.",
        _WITHOUT_A_RULE,
    ),
    _case(
        "newer-operators-follow-their-version",
        "An operator that got its rule after torch 2.10 runs as the table of the installed version says.",
        _NEWER,
    ),
    _case(
        "recurrent-layer-is-cast",
        "oneDNN's recurrent layer gets its inputs in low precision, whether or not the processor can run it so.",
        [BY_PROCESSOR],
    ),
    _case(
        "cuda-operators-follow-the-table",
        "In a CUDA region, each operator runs in the precision that CUDA's table gives it.",
        [*rules("cuda"), *_NEWER, *(name for name in _WITHOUT_A_RULE if name not in rules("cuda"))],
        "cuda",
    ),
]
