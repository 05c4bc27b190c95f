"""Counts JavaCPP's live pointers around training steps, in a running JVM."""

from contextlib import nullcontext
from typing import Any

import jpype


def train(steps: int, *, scoped: bool) -> dict[str, Any]:
    """A float16 loop as a user writes it, with a scale that grows until it overflows."""
    java = jpype.JPackage("org").bytedeco
    pytorch, amp = java.pytorch, jpype.JPackage("ampparity").amp
    torch = jpype.JClass("org.bytedeco.pytorch.global.torch")
    model = pytorch.LinearImpl(8, 2)
    inputs, targets = torch.randn(4, 8), torch.randn(4, 2)
    optimizer = pytorch.SGD(model.parameters(), pytorch.SGDOptions(0.01))
    scaler = amp.GradScaler.builder().growthInterval(3).build()
    changes, skips = [], 0
    for _ in range(steps):
        # No collection before a reading: it would tidy away the very leak that is looked for.
        before = java.javacpp.Pointer.totalCount()
        with java.javacpp.PointerScope() if scoped else nullcontext():
            optimizer.zero_grad()
            with amp.Autocast.enable(torch.DeviceType.CPU, torch.ScalarType.Half):
                loss = torch.mse_loss(model.forward(inputs), targets)
            scaler.scale(loss).backward()
            skips += not scaler.step(optimizer)
            scaler.update()
        changes.append(java.javacpp.Pointer.totalCount() - before)
    return {"changes": changes, "skips": skips}
