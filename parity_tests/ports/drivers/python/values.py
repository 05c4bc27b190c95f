"""This converts between tensors and the protocol's lists of floats."""

import os
from collections.abc import Sequence
from functools import cache

import torch

from parity_tests.protocol import DEVICE_VARIABLE
from parity_tests.protocol.answers import Output

DEVICE = os.environ.get(DEVICE_VARIABLE, "cpu")


def tensor_of(values: Sequence[float], dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.float32:
        return torch.tensor(values, device=DEVICE, dtype=dtype)
    return torch.tensor(values, dtype=torch.float64).to(DEVICE, dtype)


@cache
def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def values_of(tensor: torch.Tensor) -> list[float]:
    stored = tensor._values() if tensor.is_sparse else tensor
    return (stored if stored.dim() == 1 else stored.flatten()).tolist()


def output_of(tensor: torch.Tensor) -> Output:
    return Output(name_of(tensor.dtype), values_of(tensor), tensor.requires_grad)


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:300]
