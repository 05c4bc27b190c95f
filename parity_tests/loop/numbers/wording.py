"""This puts into words what an operator did, and how to mend it."""

import math

from parity_tests.loop.numbers.seen import Culprit, Kind, Numbers

_IN_FLOAT32 = "in a region with enabled=False, on inputs cast with .float()"
_FIXES = {
    Kind.PRODUCT: (
        f"This product is too large for float16. Compute it {_IN_FLOAT32}, and keep the result in "
        "float32. Or divide before you multiply, or train in bfloat16, as a model that was "
        "pretrained in it often needs."
    ),
    Kind.SQUARES: (
        "In float16 the square of 256 overflows, and a sum of squares does so sooner. Compute it "
        f"{_IN_FLOAT32}."
    ),
    Kind.SUM: (
        "This sum is too large for float16. Cast its terms with .float() first, or take a mean."
    ),
    Kind.EXP: (
        "In float16, exp overflows from 11.1 on. Subtract the largest value first, as softmax and "
        "logsumexp do, or cast the input with .float()."
    ),
    Kind.CAST: (
        f"This value is too large to be cast to float16. Compute what uses it {_IN_FLOAT32}, or "
        "normalise it first."
    ),
    Kind.MASK: (
        "A mask's value turns into -inf here, and a row that is masked throughout then gives NaN. "
        "Use masked_fill with torch.finfo(scores.dtype).min, where scores is the 16-bit tensor."
    ),
    Kind.OVERFLOW: f"Compute this {_IN_FLOAT32}, or train in bfloat16.",
    Kind.EPS: (
        "An eps below 6e-08 is 0 in float16, so it guards against nothing. Cast the tensor with "
        ".float() first, or use an eps of 1e-04 or more. For an optimizer's eps, keep the weights "
        "in float32."
    ),
    Kind.UNDERFLOW: (
        "A later division or logarithm meets this 0. Cast the input with .float() first, or use a "
        "fused form such as log_softmax or logsigmoid."
    ),
    Kind.ZERO: (
        "This divides by 0 or takes its logarithm. In 16 bits, a value close to 1 rounds to 1, and "
        "close values cancel. Compute the input in float32 and add an eps, or use a fused form "
        "such as logsigmoid."
    ),
    Kind.UNDEFINED: (
        "Rounding has moved the input to where this operator is undefined. Compute the input in "
        "float32, and clamp it to the range that is allowed."
    ),
}


def fix_for(culprit: Culprit) -> str:
    return _FIXES[culprit.kind]


def describe(culprit: Culprit, numbers: Numbers) -> str:
    """Returns a sentence, and then the line in a library if there is one."""
    site, wide = culprit.site, culprit.in_float32
    where = numbers.name_and_class(site.module)
    if culprit.backward:
        where = f"{culprit.backward}, in the backward pass of {where}"
    text = (
        f"It begins with {culprit.operator} in {where}, which gives {_number(culprit.value)} in "
        f"{culprit.dtype}."
    )
    if wide is not None and math.isfinite(wide):
        text += f" In float32, that value is {_number(wide)}."
    return f"{text}\nThat is at {site.library_line}, called from:" if site.library_line else text


def _number(value: float) -> str:
    return "NaN" if math.isnan(value) else f"{value or 0:.3g}"
