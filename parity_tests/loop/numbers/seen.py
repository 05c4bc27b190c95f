"""This is what a run writes down about its numbers."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple


class Site(NamedTuple):
    module: int | None  # a key of `Numbers.paths`
    line: str | None  # FILE:LINE of the user's code
    library_line: str | None  # of the installed library that this line has called


class Kind(Enum):
    """This is the way in which an operator spoils a value."""

    PRODUCT = auto()
    SQUARES = auto()
    SUM = auto()
    EXP = auto()
    CAST = auto()
    MASK = auto()
    OVERFLOW = auto()  # of any other operator
    EPS = auto()
    UNDERFLOW = auto()
    ZERO = auto()  # it divides by 0, or takes its logarithm
    UNDEFINED = auto()  # such as inf - inf, or the root of a negative number


class Culprit(NamedTuple):
    """This is an operator that spoils a value. In backward, its site is that of forward."""

    kind: Kind
    operator: str
    site: Site
    backward: str | None  # the name of the node that it belongs to
    dtype: str
    value: float
    in_float32: float | None  # the same value, where the operator can be repeated


class Gradient(NamedTuple):
    nonzeros: int
    largest: float  # with the scale taken out


class Updates(NamedTuple):
    """These are the values of an optimizer's 16-bit weights that have had a gradient."""

    unmoved: float  # as a share of them
    weight: int  # the one with the most unmoved values
    dtype: str
    rate: float  # the highest so far
    is_early: bool  # the rate is still rising, or the share may yet fall far enough
    step: int
    line: str | None


@dataclass
class Traces:
    """This is what was found in a step in which every operator was looked at."""

    loss: Culprit | None = None
    tested: Culprit | None = None  # of an inf or a NaN that the loop itself has looked at
    gradient: Culprit | None = None
    evaluations: dict[int, Culprit] = field(default_factory=dict)  # by their numbers
    zeros: dict[int, Culprit] = field(default_factory=dict)  # by the weight whose gradient has some
    cut_off: dict[int, str | None] = field(default_factory=dict)  # with the no-grad pass's line


@dataclass
class Numbers:
    classes: dict[int, str] = field(default_factory=dict)  # of the modules that were called
    paths: dict[int, str] = field(default_factory=dict)
    largest: dict[int | None, float] = field(default_factory=dict)  # in 16 bits, by module
    updates: dict[int, Updates] = field(default_factory=dict)  # by optimizer
    has_unjudged_updates: bool = False
    # The first step in which each line turns gradients back on in a region. Under None, it is the
    # first in which a module runs there without them and then with them.
    may_reuse_casts: dict[str | None, int] = field(default_factory=dict)
    # The step that follows each evaluation that gives inf or NaN, by the evaluation's number:
    spoilt_evaluations: dict[int, int] = field(default_factory=dict)
    has_overflowed: bool = False  # a layer's output was not finite, in a pass of any kind
    spoilt_output: int | None = None  # the first step in which a layer's output is not finite
    traces: dict[int, Traces] = field(default_factory=dict)  # by step

    def name(self, module: int | None) -> str:
        if module is None:
            return "the code outside modules"
        return self.paths[module] or self.classes[module]

    def name_and_class(self, module: int | None) -> str:
        if module is None or not self.paths[module]:
            return self.name(module)
        return f"{self.paths[module]} ({self.classes[module]})"
