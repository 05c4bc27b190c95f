"""The kinds of moment that a port can get wrong.

A case says which it is about, and the judge tells which each op of any program is in. That one
vocabulary names the cause of a difference, and says what a check leaves out. The value of each is
the case whose rule a report quotes for it.
"""

from enum import Enum, unique


@unique
class Situation(Enum):
    # In nearly every program
    CONSTRUCTION = "a-new-scaler-has-its-scale"
    BACKWARD = "backward-is-scaled"
    CLEAN_STEP = "finite-step-is-taken"
    CLEAN_UPDATE = "clean-update-keeps-the-scale"
    REGION = "region-sets-and-restores"
    PROBE = "operators-are-cast"
    # What any call can get wrong, so that no op is in these
    SAVED_STATE = "saved-state-is-current"
    SCALE_AT_REST = "only-update-moves-the-scale"
    WEIGHTS_AT_REST = "only-step-moves-the-weights"
    GRADIENTS_AT_REST = "update-leaves-the-gradients"
    LEGAL_CALL = "ordinary-calls-are-accepted"
    SKIP_LEAVES_NO_TRACE = "skipped-step-leaves-no-trace"
    STEPPED_ONCE = "optimizer-is-stepped-once"
    LOSS_AT_REST = "loss-is-left-alone"
    # The scaler's calls
    STEP_WITHOUT_SCALING = "step-needs-no-new-scaled-loss"
    SKIPPED_STEP = "inf-skips-the-step"
    SKIPPED_GRADIENTS = "skipped-gradients-are-kept"
    BACKOFF = "overflow-backs-off"
    GROWTH = "scale-grows-at-the-interval"
    UNSCALE = "unscale-then-step-unscales-once"
    SCALED_OUTPUT = "scale-multiplies-a-tensor"
    SUM_OF_LOSSES = "scaled-losses-can-be-combined"
    SETTERS = "setters-take-effect"
    LOAD = "load-takes-all-five"
    RESTORE = "saved-state-is-a-snapshot"
    MANUAL_UPDATE = "manual-update-keeps-the-tracker"
    DEFAULTS = "defaults"
    GRADIENT_BEYOND_FLOAT16 = "gradient-beyond-float16-is-finite"
    SMALL_SCALE = "small-scale-is-accepted"
    ODD_SCALE = "unscaling-multiplies-by-the-reciprocal"
    # What an optimizer holds
    SEVERAL_VALUES = "overflow-is-found-anywhere"
    SEVERAL_PARAMETERS = "every-parameter-is-checked"
    SEVERAL_GROUPS = "every-group-is-unscaled-once"
    SEVERAL_OPTIMIZERS = "skip-is-per-optimizer"
    MISSING_GRADIENT = "missing-gradient-is-passed-over"
    SHARED_PARAMETER = "shared-parameter-is-unscaled-twice"
    FROZEN_PARAMETER = "frozen-parameter-is-unscaled"
    CHANGED_OPTIMIZER = "added-parameters-are-noticed"
    ODD_SHAPE = "any-shape-is-unscaled"
    EMPTY_GRADIENT = "empty-gradient-counts-as-clean"
    FLOAT64_GRADIENT = "float64-uses-the-float32-reciprocal"
    BFLOAT16_GRADIENT = "bfloat16-is-unscaled-in-float32"
    STRIDED_GRADIENT = "strided-gradient-has-gaps"
    SPARSE_GRADIENT = "sparse-gradient-is-unscaled"
    NAN_GRADIENT = "nan-skips-the-step"
    NEGATIVE_INFINITY = "minus-inf-skips-the-step"
    TINY_GRADIENT = "tiny-gradients-are-kept"
    HUGE_GRADIENT = "huge-finite-gradient-is-finite"
    UNSCALING_OVERFLOWS = "reciprocal-can-be-infinite"
    SHARED_BUFFER = "gradients-are-unscaled-in-place"
    RATE_OF_ZERO = "rate-of-zero-is-no-exception"
    FUSED_STEP = "fused-optimizer-is-handed-the-scale"
    FUSED_AFTER_UNSCALE = "fused-optimizer-is-handed-the-overflow"
    # What came before
    CLEAN_AFTER_OVERFLOW = "overflow-is-forgotten-after-update"
    REPEATED_OVERFLOW = "each-overflow-backs-off"
    OVERFLOW_AFTER_CLEAN = "overflow-restarts-the-count"
    UPDATE_WITHOUT_STEP = "unscale-without-step-counts"
    GRADIENT_CHANGED_AFTER_UNSCALE = "inf-after-unscale-is-missed"
    SCALING_AFTER_STEP = "scaling-is-legal-mid-iteration"
    SETTER_MID_ITERATION = "setter-applies-to-the-pending-update"
    LOAD_MID_ITERATION = "load-keeps-a-pending-overflow"
    MANUAL_UPDATE_MID_ITERATION = "manual-update-forgets-an-overflow"
    SECOND_SCALER = "scalers-share-nothing"
    TWO_SCALERS = "live-scalers-share-nothing"
    UNREAD = "scale-need-not-be-read"
    LONG_RUN = "long-run-keeps-to-the-rules"
    # Edges of the arithmetic
    SCALED_OTHER_DTYPE = "scalar-float16-loss-is-promoted"
    INEXACT_SCALE = "scale-is-a-float32-once-used"
    ODD_FACTOR = "factors-multiply-in-double"
    UNUSUAL_SETTING = "only-the-factors-are-validated"
    NEGATIVE_TRACKER = "negative-tracker-counts-up"
    TRACKER_PAST_INTERVAL = "growth-needs-equality"
    UPDATE_BELOW_ONE = "scale-has-no-floor"
    SUBNORMAL_SCALE = "scale-sinks-to-subnormals"
    LARGE_SCALE = "scale-has-no-ceiling"
    GROWTH_OVERFLOWS = "growth-to-infinity-is-refused"
    DEGENERATE_SCALE = "degenerate-scales-are-kept"
    DISABLED = "disabled-passes-everything-through"
    # Autocast
    NESTING = "regions-nest"
    FLOAT16_REGION = "cpu-runs-float16"
    CACHE_FLAG = "cache-flag-is-set-and-restored"
    DISABLED_REGION = "disabled-region-switches-off"
    UNSUPPORTED_DTYPE = "unsupported-dtype-disables"
    INHERITANCE = "dtype-and-cache-flag-are-inherited"
    CUDA_REGION = "cuda-region-needs-cuda"
    EXIT_BY_EXCEPTION = "exception-restores"
    CACHE_AFTER_LAST_EXIT = "last-exit-clears-the-cache"
    CACHE_ACROSS_NESTING = "inner-region-keeps-the-cache"
    WRAPPED_CALL = "region-wraps-a-function"
    RAW_FLAGS = "raw-flags-are-saved-and-restored"
    PREPARED_REGION = "building-a-region-changes-nothing"
    DEEP_NESTING = "regions-nest-deeply"
    SECOND_THREAD = "state-is-per-thread"
    NO_GRAD_CAST = "cast-under-no-grad-is-cached"
    SCALER_IN_REGION = "scaler-works-inside-a-region"
    OPERATOR = "operators-follow-the-table"
    # The process
    GARBAGE_COLLECTION = "javacpp-presets-1248"
    SURROUNDINGS = "surroundings-are-left-alone"
    LEAK = "memory-does-not-grow"
    # Misuse
    BAD_FACTOR = "factors-must-be-in-range"
    NAN_FACTOR = "nan-factors-are-rejected"
    NO_GRADIENTS = "step-needs-a-gradient"
    UPDATE_WITHOUT_CHECK = "update-needs-a-check"
    SECOND_UNSCALE = "second-unscale"
    UNSCALE_AFTER_STEP = "unscale-after-step"
    SECOND_STEP = "second-step"
    FLOAT16_GRADIENT = "float16-gradient-is-rejected"
    BEFORE_FIRST_SCALE = "nothing-comes-before-scale"
    EMPTY_STATE = "disabled-state-is-refused"


S = Situation
MISUSE = frozenset({
    S.BAD_FACTOR, S.NAN_FACTOR, S.NO_GRADIENTS, S.UPDATE_WITHOUT_CHECK, S.SECOND_UNSCALE,
    S.UNSCALE_AFTER_STEP, S.SECOND_STEP, S.FLOAT16_GRADIENT, S.BEFORE_FIRST_SCALE, S.EMPTY_STATE,
})  # fmt: skip
# Any call can break these rules, so no op is in them.
OF_ANY_CALL = frozenset({
    S.SAVED_STATE, S.SCALE_AT_REST, S.WEIGHTS_AT_REST, S.GRADIENTS_AT_REST, S.LEGAL_CALL,
    S.SKIP_LEAVES_NO_TRACE, S.STEPPED_ONCE, S.LOSS_AT_REST,
})  # fmt: skip
UPDATES = frozenset({S.CLEAN_UPDATE, S.BACKOFF, S.GROWTH})  # each update that is not misuse
OF_THE_SCHEDULE = UPDATES | {
    S.CONSTRUCTION, S.CLEAN_AFTER_OVERFLOW, S.REPEATED_OVERFLOW, S.OVERFLOW_AFTER_CLEAN,
    S.SECOND_SCALER, S.TWO_SCALERS, S.SMALL_SCALE, S.INEXACT_SCALE, S.ODD_FACTOR, S.UNUSUAL_SETTING,
    S.TRACKER_PAST_INTERVAL, S.UPDATE_BELOW_ONE, S.SUBNORMAL_SCALE, S.LARGE_SCALE,
    S.GROWTH_OVERFLOWS, S.DEGENERATE_SCALE,
}  # fmt: skip
CHANGED_AFTER_TORCH_2_10 = frozenset({S.NAN_FACTOR, S.NO_GRAD_CAST})
DEPENDS_ON_LIBTORCH = frozenset({S.NO_GRAD_CAST, S.OPERATOR})
# There, torch's kernel races on a gradient that is listed twice, and refuses a bfloat16 one only
# after it has unscaled others.
UNDEFINED_ON_CUDA = frozenset({S.SHARED_PARAMETER, S.BFLOAT16_GRADIENT})
