"""This is the stand-in for a GPU. A CUDA script takes its CUDA branch, and computes on the CPU.

It has CUDA's dtypes, copies and refusals, but not CUDA's bits.
"""

from parity_tests.loop import patching
from parity_tests.loop.gpu import (
    card,
    casts,
    cpu_builds,
    factories,
    parallel,
    tensors,
    torchscript,
    training,
)
from parity_tests.loop.gpu.casts import Refused
from parity_tests.loop.gpu.places import was_used

__all__ = ["Refused", "install", "was_used"]


def install(device_count: int = 1) -> None:
    """Installs it for the life of this process, so call it only in a fork or a child."""
    is_installed = card.count > 0
    card.count = device_count
    if not is_installed:
        for part in (cpu_builds, card, tensors, factories, casts, training, parallel, torchscript):
            part.install()
        patching.reach_earlier_imports()
