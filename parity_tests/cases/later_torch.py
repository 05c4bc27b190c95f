"""These cases have the rules that changed after torch 2.10, in their later form."""

from parity_tests.cases.case import NAN, OVERFLOW, Expect, case, scaler
from parity_tests.protocol import ops

CASES = [
    case(
        "nan-factors-are-accepted",
        "The constructor accepts NaN factors.",
        scaler(),  # so that the later calls make sense on any torch
        scaler(growth=NAN),
        Expect(rejected=False),
        scaler(backoff=NAN),
        OVERFLOW,
        Expect(scale=NAN),
        is_of_later_torch=True,
    ),
    case(
        "cast-under-no-grad-keeps-the-graph",
        "A cast made without gradients does not cut the weight out of later graphs in the region.",
        ops.Enter(),
        ops.Probe("no_grad"),
        ops.Probe(),
        Expect(requires_grad=True),
        ops.Exit(),
        is_of_later_torch=True,
    ),
]
