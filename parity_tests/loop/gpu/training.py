"""This lets scalers, optimizers and attention take the options that they have on CUDA."""

import os
import sys
from collections.abc import Callable
from typing import Any

import torch

import python_ref
from parity_tests.loop.gpu import places
from parity_tests.loop.gpu.casts import refuse
from parity_tests.loop.patching import replace, wrap


def install() -> None:
    # transformers would fetch compiled CUDA kernels for its layers, and these need a real card.
    os.environ["USE_HUB_KERNELS"] = "NO"
    for scaler in (torch.GradScaler, python_ref.GradScaler):
        wrap(scaler, "__init__", _make_scaler)
    wrap(torch, "_amp_foreach_non_finite_check_and_unscale_", _unscale)
    # Only a graph needs a step to be capturable, and the CPU can do the same arithmetic.
    optimizers = sys.modules["torch.optim.optimizer"]
    wrap(optimizers, "_get_capturable_supported_devices", lambda f, **how: [*f(**how), "cpu"])
    # The CPU lacks some of CUDA's kernels for attention, so the plain one must stay as a fallback.
    replace(torch._C, _set_sdp_use_math=_set_math, _get_math_sdp_enabled=lambda: _uses_math)


def _make_scaler(original: Callable[..., None], scaler: Any, *args: Any, **kwargs: Any) -> None:
    original(scaler, *args, **kwargs)
    if scaler.is_enabled() and scaler._device == "cuda":
        places.note_use()


def _unscale(original: Callable[..., None], gradients: list[torch.Tensor], *args: Any) -> None:
    if any(gradient.dtype == torch.bfloat16 and gradient.is_cuda for gradient in gradients):
        refuse(
            "CUDA cannot unscale bfloat16 gradients. Keep the parameters in float32, or use no "
            "scaler, since bfloat16 needs none."
        )
    original(gradients, *args)


_uses_math = True


def _set_math(enabled: bool) -> None:
    global _uses_math
    _uses_math = enabled
