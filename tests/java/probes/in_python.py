"""These functions make the same runs as in_java.py."""

import zlib
from typing import Any

import torch

import python_ref


def guarded(settings: dict[str, Any], iterations: list[dict[str, Any]]) -> list[Any]:
    trace = []
    scaler = python_ref.GradScaler("cpu", **settings)
    model = torch.nn.ParameterDict({name: torch.ones(1) for name in "ab"})
    weights = list(model.values())
    optimizers = [torch.optim.SGD([weight], lr=1) for weight in weights]
    for iteration in iterations:
        model.zero_grad()
        for weight, optimizer, g in zip(weights, optimizers, iteration["gradients"], strict=True):
            scaler.scale((weight * g).sum()).backward()
            scaler.step(optimizer)
        gave_up = False
        try:
            scaler.update(*iteration["manual"])
        except python_ref.TooManySkipsError:
            gave_up = True
        trace.append([
            scaler.get_scale(), scaler.state_dict()["_growth_tracker"], *scaler.skips(),
            gave_up, [scaler.was_skipped(o) for o in optimizers],
            scaler.overflowed_parameters(model), [w.item() for w in weights],
        ])  # fmt: skip
    return trace


def optimize(kind: str, groups: list[dict[str, Any]], run: dict[str, Any], amp: Any) -> list[Any]:
    """Steps with random gradients, each times its factor: inf overflows, and None is none."""
    trace, dtype = [], getattr(torch, run["dtype"])
    torch.manual_seed(0)
    torch.set_num_threads(run["threads"])
    weights = [torch.randn(size).to(dtype).requires_grad_() for size in run["sizes"]]
    groups = [group | {"params": weights[i :: len(groups)]} for i, group in enumerate(groups)]
    optimizer = getattr(torch.optim, kind)(groups, **({"fused": True} if run["fused"] else {}))
    scaler = amp.GradScaler("cpu", 3.0, growth_interval=2)
    for factors in run["factors"]:
        scaler.scale(torch.ones(1))
        for weight, factor in zip(weights, factors, strict=True):
            weight.grad = None if factor is None else (torch.randn(len(weight)) * factor).to(dtype)
        norm, refused = None, []
        if run["clip"]:
            scaler.unscale_(optimizer)
            norm = torch.nn.utils.clip_grad_norm_(
                [p for group in groups for p in group["params"]], run["clip"]
            ).item()
        for name, arguments in (("step", [optimizer]), ("update", [])):
            try:
                getattr(scaler, name)(*arguments)
            except (AssertionError, RuntimeError):
                refused.append(name)
        tensors = [*weights, *(w.grad for w in weights if w.grad is not None)]
        trace.append([scaler.get_scale(), norm, refused, list(map(_values, tensors))])
    return trace


def _values(tensor: torch.Tensor) -> list[float] | int:
    values = tensor.detach().double().numpy()
    return values.tolist() if len(values) < 1000 else zlib.crc32(values.tobytes())
