"""The kinds of moment that a port can get wrong.

A case says which it is about, and the harness tells which each op of any program is in. That one
vocabulary names the cause of a divergence, and says what a known failure takes out of the search.

They stand from general to specific. The cause of a divergence is the last that its shortest
program needs, so the order matters.
"""

from enum import IntEnum, auto


class Situation(IntEnum):
    # In nearly every program
    CONSTRUCTION = auto()
    BACKWARD = auto()
    CLEAN_STEP = auto()
    CLEAN_UPDATE = auto()
    REGION = auto()
    PROBE = auto()
    # Ways of looking, which no op is in: see harness/comparison.py
    SAVED_STATE = auto()
    SKIPPED_GRADIENTS = auto()
    # The scaler's calls
    STEP_WITHOUT_SCALING = auto()
    SKIPPED_STEP = auto()
    BACKOFF = auto()
    GROWTH = auto()
    UNSCALE = auto()
    SCALED_OUTPUT = auto()
    SETTERS = auto()
    LOAD = auto()
    MANUAL_UPDATE = auto()
    DEFAULTS = auto()
    GRADIENT_BEYOND_FLOAT16 = auto()
    SMALL_SCALE = auto()
    ODD_SCALE = auto()
    # What an optimizer holds
    SEVERAL_VALUES = auto()
    SEVERAL_PARAMETERS = auto()
    SEVERAL_GROUPS = auto()
    SEVERAL_OPTIMIZERS = auto()
    MISSING_GRADIENT = auto()
    SHARED_PARAMETER = auto()
    FROZEN_PARAMETER = auto()
    CHANGED_OPTIMIZER = auto()
    ODD_SHAPE = auto()
    FLOAT64_GRADIENT = auto()
    BFLOAT16_GRADIENT = auto()
    STRIDED_GRADIENT = auto()
    SPARSE_GRADIENT = auto()
    NAN_GRADIENT = auto()
    NEGATIVE_INFINITY = auto()
    TINY_GRADIENT = auto()
    HUGE_GRADIENT = auto()
    UNSCALING_OVERFLOWS = auto()
    # What came before
    CLEAN_AFTER_OVERFLOW = auto()
    REPEATED_OVERFLOW = auto()
    OVERFLOW_AFTER_CLEAN = auto()
    UPDATE_WITHOUT_STEP = auto()
    GRADIENT_CHANGED_AFTER_UNSCALE = auto()
    SCALING_AFTER_STEP = auto()
    SETTER_MID_ITERATION = auto()
    LOAD_MID_ITERATION = auto()
    MANUAL_UPDATE_MID_ITERATION = auto()
    SECOND_SCALER = auto()
    # Edges of the arithmetic
    SCALED_OTHER_DTYPE = auto()
    INEXACT_SCALE = auto()
    ODD_FACTOR = auto()
    UNUSUAL_SETTING = auto()
    NEGATIVE_TRACKER = auto()
    TRACKER_PAST_INTERVAL = auto()
    UPDATE_BELOW_ONE = auto()
    SUBNORMAL_SCALE = auto()
    LARGE_SCALE = auto()
    GROWTH_OVERFLOWS = auto()
    DEGENERATE_SCALE = auto()
    DISABLED = auto()
    # Autocast
    NESTING = auto()
    FLOAT16_REGION = auto()
    CACHE_FLAG = auto()
    DISABLED_REGION = auto()
    UNSUPPORTED_DTYPE = auto()
    INHERITANCE = auto()
    CUDA_REGION = auto()
    EXIT_BY_EXCEPTION = auto()
    CACHE_AFTER_LAST_EXIT = auto()
    CACHE_ACROSS_NESTING = auto()
    RAW_FLAGS = auto()
    PREPARED_REGION = auto()
    DEEP_NESTING = auto()
    SECOND_THREAD = auto()
    NO_GRAD_CAST = auto()
    SCALER_IN_REGION = auto()
    GARBAGE_COLLECTION = auto()
    # Misuse
    BAD_FACTOR = auto()
    NAN_FACTOR = auto()
    NO_GRADIENTS = auto()
    UPDATE_WITHOUT_CHECK = auto()
    SECOND_UNSCALE = auto()
    UNSCALE_AFTER_STEP = auto()
    SECOND_STEP = auto()
    FLOAT16_GRADIENT = auto()
    BEFORE_FIRST_SCALE = auto()


ORDINARY = frozenset(situation for situation in Situation if situation <= Situation.PROBE)
MISUSE = frozenset(situation for situation in Situation if situation >= Situation.BAD_FACTOR)
CHANGED_AFTER_TORCH_2_10 = frozenset({Situation.NAN_FACTOR, Situation.NO_GRAD_CAST})
# There, torch's kernel races on a gradient that is listed twice, and refuses a bfloat16 one only
# after it has unscaled others.
UNDEFINED_ON_CUDA = frozenset({Situation.SHARED_PARAMETER, Situation.BFLOAT16_GRADIENT})
