"""A digest and a summary stand for a tensor in a trace."""

import hashlib
import math
from typing import Any

import torch


def digest(tensor: torch.Tensor) -> str:
    """Hashes its values in row-major order. All NaNs are equal."""
    values = _plain(tensor)
    return _digest(values, values.is_floating_point() and bool(values.sum().isnan()))


def summary(tensor: torch.Tensor) -> dict[str, Any]:
    values = _plain(tensor)
    wide = values.double()
    norm = torch.linalg.vector_norm(wide).item()
    return {
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "shape": list(tensor.shape),
        "digest": _digest(values, math.isnan(norm)),
        "sum": number(wide.sum().item()),
        "norm": number(norm),
    }


def number(value: float) -> float | str:
    return value if math.isfinite(value) else repr(value)


def of_bytes(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    values = tensor.detach().to_dense().cpu().resolve_conj().resolve_neg().contiguous()
    return torch.view_as_real(values) if values.is_complex() else values


def _digest(values: torch.Tensor, has_nan: bool) -> str:
    if has_nan:
        values = values.where(~values.isnan(), torch.full_like(values, math.nan))
    flat = values.as_strided([values.numel()], [1])
    return of_bytes(flat.view(torch.uint8).numpy())
