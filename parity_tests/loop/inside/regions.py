"""This follows the autocast regions of a run."""

from collections.abc import Callable
from typing import Any

import torch

from parity_tests.loop.inside.patches import is_in_a_region, wrap
from python_ref._autocast import nesting_depth


class Regions:
    def __init__(self, on_clearing: Callable[[], None], on_refusal: Callable[[], None]) -> None:
        self.has_met_one = False
        self._on_clearing, self._on_refusal = on_clearing, on_refusal
        self._cache_is_in_use = False
        wrap(torch, "set_autocast_cache_enabled", self._region_changes)
        wrap(torch, "clear_autocast_cache", self._cache_is_cleared)
        wrap(torch._C._nn, "binary_cross_entropy", self._binary_cross_entropy)

    @property
    def hold_casts(self) -> bool:
        return self._cache_is_in_use and nesting_depth() > 0

    def _region_changes(self, original: Callable[[bool], None], enabled: bool) -> None:
        """Every entry and exit sets this flag, after the others."""
        original(enabled)
        self.has_met_one |= is_in_a_region()
        self._cache_is_in_use |= _caches()

    def _cache_is_cleared(self, original: Callable[[], None]) -> None:
        original()
        is_by_hand = nesting_depth() > 0
        self._cache_is_in_use = is_by_hand and _caches()
        if is_by_hand:
            self._on_clearing()

    def _binary_cross_entropy(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Nobody trains in float16 on a CPU, so such a region is a rehearsal of CUDA's."""
        rehearses = torch.is_autocast_enabled("cpu") and (
            torch.get_autocast_dtype("cpu") == torch.float16
        )
        if rehearses or torch.is_autocast_enabled("cuda"):
            self._on_refusal()
        return original(*args, **kwargs)


def _caches() -> bool:
    return torch.is_autocast_cache_enabled() and is_in_a_region()
