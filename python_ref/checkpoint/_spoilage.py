"""This tells the inf and NaN of a ruined run from those that are there by design, as in a mask.

What the file that is to be replaced has too is by design. Spoilage.java has the same rule.
"""

import re
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

# A run may resume compiled or data-parallel, and is still the run of the old file.
_WRAPPER = re.compile(r"(?<![^.])(module|_orig_mod)\.")


def oddities(tensor: Tensor) -> set[str]:
    """Says which of NaN, inf and -inf are among its values."""
    values = tensor.detach().to_dense()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    if not values.is_floating_point() or values.dtype == torch.float4_e2m1fn_x2:
        return set()
    if values.element_size() == 1:  # few operators take float8
        values = values.float()
    if values.sum().isfinite():  # which needs no copy
        return set()
    tests = {"NaN": torch.isnan, "inf": torch.isposinf, "-inf": torch.isneginf}
    return {name for name, test in tests.items() if test(values).any()}


def newly_spoilt(
    odd: Mapping[str, set[str]], old_names: Iterable[str], read_old: Callable[[str], Tensor]
) -> list[str]:
    """A model that the old file does not have may bring masks. An optimizer never does."""
    old = {_WRAPPER.sub("", name): name for name in old_names}

    def by_design(name: str) -> set[str]:
        if before := old.get(_WRAPPER.sub("", name)):
            return oddities(read_old(before))
        return set() if name.startswith("optimizer") else {"inf", "-inf"}

    return [name for name, found in odd.items() if found - by_design(name)]
