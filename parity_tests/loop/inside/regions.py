"""This follows the autocast regions of a run."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from parity_tests.loop.inside.patches import is_in_a_region
from parity_tests.loop.inside.places import users_line
from parity_tests.loop.inside.steps import Steps
from parity_tests.loop.patching import wrap
from parity_tests.loop.recording import Event
from python_ref._autocast import nesting_depth

_REGIONS = ("torch.amp.autocast_mode", "python_ref._autocast")  # they clear it as they end


class Regions:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._cache_is_in_use = False
        wrap(torch, "set_autocast_cache_enabled", self._region_changes)
        wrap(torch, "clear_autocast_cache", self._cache_is_cleared)
        wrap(torch._C._nn, "binary_cross_entropy", self._binary_cross_entropy)

    def note_a_step(self) -> None:
        if _caches() or (self._cache_is_in_use and nesting_depth()):
            self._steps.current.in_caching_region.append(users_line())

    def _region_changes(self, original: Callable[[bool], None], enabled: bool) -> None:
        """Every entry and exit sets this flag, after the others."""
        original(enabled)
        self._steps.recording.has_region |= is_in_a_region()
        self._cache_is_in_use |= _caches()

    def _cache_is_cleared(self, original: Callable[[], None]) -> None:
        original()
        is_by_hand = sys._getframe(2).f_globals.get("__name__") not in _REGIONS
        self._cache_is_in_use = is_by_hand and _caches()
        if is_by_hand and self._steps.current.in_caching_region:
            self._steps.recording.clears_cache_by_hand = True
            self._steps.current.in_caching_region.clear()

    def _binary_cross_entropy(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A float16 region on the CPU is taken for a rehearsal of one on CUDA."""
        is_float16 = torch.get_autocast_dtype("cpu") == torch.float16
        if torch.is_autocast_enabled("cuda") or (torch.is_autocast_enabled("cpu") and is_float16):
            recording, event = self._steps.recording, Event(self._steps.coming, users_line())
            recording.refused_on_cuda = recording.refused_on_cuda or event
        return original(*args, **kwargs)


def _caches() -> bool:
    return torch.is_autocast_cache_enabled() and is_in_a_region()
