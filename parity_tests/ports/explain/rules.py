"""Which rule a symptom breaks. It follows from what differs, at which call, and in what situation.

The program has been shrunk by then, so whatever is still unusual in it is needed for the symptom.
The first line of the tables that fits names the cause.
"""

from collections.abc import Iterator, Sequence, Set
from typing import Literal, NamedTuple

from parity_tests.cases.situation import Situation as S
from parity_tests.ports.explain.symptoms import Symptom


class _Line(NamedTuple):
    suspects: Sequence[S]  # the most particular first
    what: Sequence[str] = ()  # by default anything that differs
    calls: Sequence[str] = ()  # by default any call
    when: Literal["here", "so far", "always"] = "here"  # where the program must meet a suspect
    given: S | None = None  # what else must hold at the call


_UNSCALING = ("step", "unscale")
_SCALING = ("backward", "backward_sum", "backward_loss", "scale")
_SETTING = ("new_scaler", "load", "restore", "update_to")
_SETTERS = ("set_growth_factor", "set_backoff_factor", "set_growth_interval", "get_settings")
_CASTS = ("probe", "forward", "backward_loss")
_TENSORS = ("parameters", "gradients", "optimizer", "rejected")
_SCHEDULE = ("scale", "state", "rejected")
_REGIONS = ("autocast", "output", "rejected")

# fmt: off
_MISUSE = [
    S.BEFORE_FIRST_SCALE, S.NAN_FACTOR, S.BAD_FACTOR, S.FLOAT16_GRADIENT, S.UNSCALE_AFTER_STEP,
    S.SECOND_UNSCALE, S.SECOND_STEP, S.NO_GRADIENTS, S.UPDATE_WITHOUT_CHECK,
]
_HOLDINGS = [
    S.SHARED_BUFFER, S.SPARSE_GRADIENT, S.STRIDED_GRADIENT, S.BFLOAT16_GRADIENT, S.FLOAT64_GRADIENT,
    S.FROZEN_PARAMETER, S.SHARED_PARAMETER, S.EMPTY_GRADIENT, S.ODD_SHAPE, S.SEVERAL_GROUPS,
    S.SEVERAL_OPTIMIZERS, S.RATE_OF_ZERO,
]
_VALUES = [
    S.UNSCALING_OVERFLOWS, S.HUGE_GRADIENT, S.GRADIENT_BEYOND_FLOAT16, S.NAN_GRADIENT,
    S.NEGATIVE_INFINITY, S.TINY_GRADIENT, S.SEVERAL_VALUES, S.SEVERAL_PARAMETERS,
]
_SCALES = [S.DEGENERATE_SCALE, S.SUBNORMAL_SCALE, S.SMALL_SCALE]

UNUSUAL = [
    # Detours that no ordinary program takes.
    _Line([S.LOSS_AT_REST], ["loss_changed"], when="always"),
    _Line([S.SHARED_BUFFER], ["buffer"], when="always"),
    _Line([S.SURROUNDINGS, S.OPERATOR, S.LEAK, S.WRAPPED_CALL, S.SUM_OF_LOSSES]),
    _Line([S.TWO_SCALERS, S.UNREAD], when="so far"),
    _Line([S.DEFAULTS], calls=["repeat"], when="so far"),
    _Line([S.LONG_RUN], when="so far"),
    _Line([S.EMPTY_STATE, S.BEFORE_FIRST_SCALE]),
    _Line([S.FUSED_STEP], _TENSORS, when="so far", given=S.DISABLED),
    _Line([S.GARBAGE_COLLECTION, S.SECOND_THREAD, S.SCALER_IN_REGION], when="so far"),
    _Line([S.DISABLED]),
    _Line([S.SAVED_STATE], ["state.missing", "state.readable"], when="always"),
    _Line([S.NO_GRADIENTS], ["rejected"], when="so far"),
    _Line([S.UPDATE_WITHOUT_CHECK], ["accepts"]),
    _Line([S.FUSED_AFTER_UNSCALE, S.FUSED_STEP], when="so far"),
    _Line(
        [S.SECOND_SCALER, S.MANUAL_UPDATE_MID_ITERATION, S.LOAD_MID_ITERATION,
         S.SETTER_MID_ITERATION, S.SCALING_AFTER_STEP],
        calls=[*_UNSCALING, "update"], when="so far",
    ),
    # A call that torch rejects, or what such a call leaves behind.
    _Line(_MISUSE),
    _Line(_MISUSE, ["rejected"], when="so far"),
    # Unscaling and the step.
    _Line([S.GRADIENT_CHANGED_AFTER_UNSCALE, S.CHANGED_OPTIMIZER], _TENSORS, when="so far"),
    _Line(_HOLDINGS, _TENSORS, [*_UNSCALING, *_SCALING]),
    _Line([S.ODD_SCALE], ["rounding"], _UNSCALING, "always"),
    _Line([S.SKIPPED_GRADIENTS], ["gradients"], _UNSCALING),
    _Line([*_VALUES, S.MISSING_GRADIENT, *_SCALES, S.UNSCALE], _TENSORS, _UNSCALING),
    _Line([S.CLEAN_AFTER_OVERFLOW], _TENSORS, _UNSCALING),
    _Line([S.SCALED_OTHER_DTYPE, S.SCALED_OUTPUT], ["output", "rejected"], ["scale"]),
    # The update.
    _Line([S.ODD_FACTOR], ["rounding"], ["update"], "always"),
    _Line([S.SEVERAL_OPTIMIZERS, S.UPDATE_WITHOUT_STEP], _SCHEDULE, ["update"], "so far"),
    _Line(
        [S.GROWTH_OVERFLOWS, S.TRACKER_PAST_INTERVAL, S.NEGATIVE_TRACKER, S.UNUSUAL_SETTING],
        _SCHEDULE, ["update"],
    ),
    _Line([S.SUBNORMAL_SCALE, S.UPDATE_BELOW_ONE], _SCHEDULE, ["update"], given=S.BACKOFF),
    _Line([S.LARGE_SCALE], _SCHEDULE, ["update"], given=S.GROWTH),
    # With no saved state to read, a count that was kept shows only as early growth.
    _Line([S.OVERFLOW_AFTER_CLEAN], ["larger"], ["update"], "so far", given=S.CLEAN_UPDATE),
    _Line(
        [S.DEGENERATE_SCALE, S.OVERFLOW_AFTER_CLEAN, S.REPEATED_OVERFLOW, S.CLEAN_AFTER_OVERFLOW],
        _SCHEDULE, ["update"],
    ),
    # What the port found in the gradients may show only now.
    _Line([S.CHANGED_OPTIMIZER, *_HOLDINGS, *_VALUES], _SCHEDULE, ["update"], "so far"),
    # Calls that set the scale or a setting, and what they leave behind.
    _Line([S.DEFAULTS], _SCHEDULE, when="so far"),
    _Line([S.INEXACT_SCALE], ["rounding"], [*_SETTING, *_SCALING], "always"),
    _Line(
        [*_SCALES, S.UNUSUAL_SETTING, S.NEGATIVE_TRACKER, S.SECOND_SCALER],
        _SCHEDULE, [*_SETTING, *_SETTERS, *_SCALING],
    ),
    _Line([S.RESTORE, S.LOAD, S.MANUAL_UPDATE, S.SETTERS], when="so far"),
    # Autocast.
    _Line(
        [S.NO_GRAD_CAST, S.DEEP_NESTING, S.PREPARED_REGION, S.RAW_FLAGS, S.EXIT_BY_EXCEPTION,
         S.CUDA_REGION, S.DISABLED_REGION],
        _REGIONS, when="so far",
    ),
    _Line([S.INHERITANCE, S.UNSUPPORTED_DTYPE], _REGIONS, ["enter"]),
    _Line([S.FLOAT16_REGION], ["autocast.dtype"], ["exit"], "always"),
    _Line([S.CACHE_FLAG], ["autocast.cache_enabled"], when="always"),
    _Line([S.CACHE_FLAG], ["output"], when="so far"),
    _Line([S.CACHE_AFTER_LAST_EXIT, S.CACHE_ACROSS_NESTING], calls=_CASTS),
    _Line([S.FLOAT16_REGION, S.NESTING], _REGIONS, when="so far"),
]
ORDINARY = [
    _Line([S.LEGAL_CALL], ["rejects"], when="always"),
    _Line([S.SKIP_LEAVES_NO_TRACE], ["optimizer"], when="always", given=S.SKIPPED_STEP),
    _Line([S.SKIP_LEAVES_NO_TRACE], ["optimizer"], when="always", given=S.BACKOFF),
    _Line([S.STEPPED_ONCE], ["optimizer"], when="always"),
    _Line([S.SKIPPED_STEP, S.CLEAN_STEP], _TENSORS),
    _Line([S.BACKOFF, S.GROWTH], ["scale", "state"]),
    _Line([S.GROWTH], ["larger"], ["update"], "always"),
    _Line([S.CLEAN_UPDATE, S.CONSTRUCTION], ["scale"]),
    _Line([S.BACKWARD], ["gradients"]),
    _Line([S.PROBE], ["output", "accepts"]),
    _Line([S.SAVED_STATE], ["state"], ["update", *_SETTING], "always"),
    _Line([S.SCALE_AT_REST], ["scale", "state"], when="always"),
    _Line([S.WEIGHTS_AT_REST], ["parameters"], when="always"),
    _Line([S.GRADIENTS_AT_REST], ["gradients"], when="always"),
    _Line([S.REGION], ["autocast"], when="always"),
    _Line([S.LEGAL_CALL], when="always"),
]
# fmt: on
# These are also mere ways to bring a scaler into a state in which an ordinary rule is broken.
_MEANS = {S.LOAD, S.RESTORE, S.SETTERS, S.MANUAL_UPDATE, S.UNUSUAL_SETTING, S.NEGATIVE_TRACKER}


def suspects_of(symptom: Symptom, situations: Sequence[Set[S]]) -> list[S]:
    """All that fit, the cause first. `situations` are those of each call up to the symptom's."""
    met = {"here": situations[-1], "so far": set().union(*situations), "always": set(S)}
    words = {symptom.what, symptom.field, symptom.how}

    def fitting(table: list[_Line]) -> Iterator[S]:
        for line in table:
            if (
                (not line.what or not words.isdisjoint(line.what))
                and (not line.calls or symptom.call in line.calls)
                and (not line.given or line.given in met["here"])
            ):
                yield from (suspect for suspect in line.suspects if suspect in met[line.when])

    unusual = list(fitting(UNUSUAL))
    # If only the optimizer can tell, the gradients were handled rightly, however unusual they are.
    is_plain = _MEANS.issuperset(unusual) or symptom.field == "optimizer"
    return [*unusual, next(fitting(ORDINARY))] if is_plain else unusual
