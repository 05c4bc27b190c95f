"""The rules that changed after torch 2.10, in their later form."""

from parity_tests.cases.case import NAN, OVERFLOW, Expect, case, scaler
from parity_tests.protocol.ops import Enter, Exit, Probe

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
        Enter(),
        Probe("no_grad"),
        Probe(),
        Expect(requires_grad=True),
        Exit(),
        is_of_later_torch=True,
    ),
]
