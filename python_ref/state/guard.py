"""The guard stops a run that torch's scaler would let be destroyed.

A guarded scaler does what torch's does until it raises an alarm, and it raises one at the end of
the first iteration in which it has done anything else. Guard.java has the same rules.
"""

import math
from enum import Enum

from python_ref.state.schedules import Profile

# The smallest float16. At this scale, every true gradient of 0.5 or less is rounded to zero.
SMALLEST_SCALE = 2.0**-24
# So many skips in a row, of which the last does not lower the scale, mean that the run is stuck.
PATIENCE = 50


class Alarm(Enum):
    UNUSABLE_SCALE = "The scale was about to leave the range in which float16 gradients survive"
    UNSAFE_STEP = "Unscaling would have ruined the gradients, so the step was skipped"
    STUCK = "The gradients keep overflowing, and the scale does not fall"


def is_usable(scale: float) -> bool:
    return SMALLEST_SCALE < abs(scale) < math.inf


def patience_of(profile: Profile) -> float:
    """A limit that the user has set takes the place of ours."""
    if profile.max_consecutive_skips < math.inf:
        return profile.max_consecutive_skips
    return PATIENCE + profile.hysteresis - 1
