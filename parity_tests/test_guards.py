"""Our guards, in both languages, are checked as anyone's are: against a profile."""

import pytest

from parity_tests import check

EVERY_GUARD = "torch,min_scale=1.1,max_scale=5e4,hysteresis=2,max_consecutive_skips=4"


@pytest.mark.parametrize(
    "profile",
    [
        EVERY_GUARD,
        pytest.param("torch,min_scale=1", marks=pytest.mark.long),
        pytest.param("torch,max_scale=1024", marks=pytest.mark.long),
        pytest.param("torch,hysteresis=3", marks=pytest.mark.long),
    ],
)
def test_guards_follow_the_profile(profile):
    keyword = "scale or hysteresis or skips"
    check(profile=profile, examples=15, keyword=keyword).require_parity()
