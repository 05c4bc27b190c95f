"""This keeps track of the weights and the optimizer state of one run."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves

from parity_tests.loop.recording import Slot


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """Returns its values, whether it is sparse, sharded or not made yet."""
    if is_lazy(tensor) or tensor.is_meta:
        return torch.empty(0)
    tensor = tensor.detach()
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).to_dense()


def digest(value: object) -> bytes:
    if not isinstance(value, torch.Tensor):
        return repr(value).encode() if isinstance(value, int | float) else b""
    data = plain(value).cpu().contiguous().view(-1).view(torch.uint8).numpy().data
    return hashlib.sha256(data).digest()


def is_finite(tensor: torch.Tensor) -> bool:
    return bool(plain(tensor).isfinite().all())


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _is_trained(parameter: torch.Tensor) -> bool:
    return parameter.requires_grad or parameter.grad is not None


def graph_of(outputs: Iterable[torch.Tensor]) -> Iterator[Any]:
    """Yields every node that backward would pass."""
    waiting: list[Any] = [output.grad_fn for output in outputs]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            waiting += (following for following, _ in node.next_functions)


class Weights:
    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self._numbers: dict[int, int] = {}
        self._optimizers: dict[int, Any] = {}
        self._is_its_own: dict[tuple[int, object], bool] = {}  # by optimizer and key of its state
        self._in_use: set[int] = set()
        self._remembered: list[torch.Tensor] = []

    def is_weight(self, leaf: torch.Tensor) -> bool:
        """An input may need a gradient too."""
        return isinstance(leaf, torch.nn.Parameter) or id(leaf) in self._numbers

    def behind(self, nodes: Iterable[Any]) -> frozenset[int]:
        leaves = (node.variable for node in nodes if hasattr(node, "variable"))
        return self.add(filter(self.is_weight, leaves))

    def add(self, tensors: Iterable[torch.Tensor]) -> frozenset[int]:
        return frozenset(map(self._number, tensors))

    def add_optimizer(self, optimizer: Any) -> frozenset[int]:
        """A frozen parameter is no weight. It may be an average, or a statistic."""
        self._optimizers[id(optimizer)] = optimizer
        parameters = parameters_of(optimizer)
        return self.add(p for p in parameters if _is_trained(p) or id(p) in self._numbers)

    def add_unfrozen(self) -> None:
        """This comes before each backward pass."""
        for key, optimizer in self._optimizers.items():
            self.add_optimizer(optimizer)
            if key not in self._in_use:  # its state so far was made with it, or loaded
                self._in_use.add(key)
                self.note_state(optimizer, is_its_own=True)

    def note_state(self, optimizer: Any, *, is_its_own: bool) -> None:
        """Notes the keys that are new. One that the loop has added holds some statistic."""
        for state in getattr(optimizer, "state", {}).values():
            for key in state if isinstance(state, dict) else ():
                self._is_its_own.setdefault((id(optimizer), key), is_its_own)

    def stored_in(self, tensor: torch.Tensor) -> int | None:
        """Returns the weight that this tensor is, or is the `.data` of."""
        alike = (n for n, weight in enumerate(self.tensors) if weight.shape == tensor.shape)
        if tensor.layout != torch.strided or not (address := tensor.data_ptr()):
            return None
        return next((n for n in alike if self.tensors[n].data_ptr() == address), None)

    def remember(self) -> None:
        self._remembered = [plain(tensor).clone() for tensor in self.tensors]

    def distances(self) -> dict[int, float]:
        """Returns how far each has moved since `remember`, as a share of its largest value."""
        return {
            number: float((plain(now) - then).abs().max() / then.abs().max())
            for number, (then, now) in enumerate(zip(self._remembered, self.tensors, strict=False))
            if then.numel() and then.shape == plain(now).shape
        }

    def with_non_finite_gradient(self, weights: Iterable[int]) -> frozenset[int]:
        gradients = {weight: self.tensors[weight].grad for weight in weights}
        return frozenset(
            w for w, grad in gradients.items() if grad is not None and not is_finite(grad)
        )

    def digests(self) -> dict[int, bytes]:
        return dict(enumerate(map(digest, self.tensors)))

    def have_gradients(self, weights: Iterable[int]) -> bool:
        gradients = (self.tensors[weight].grad for weight in weights)
        return any(plain(gradient).any() for gradient in gradients if gradient is not None)

    def non_finite(self) -> list[int]:
        return [number for number, tensor in enumerate(self.tensors) if not is_finite(tensor)]

    def with_state(self) -> dict[tuple[int, Slot], list[bytes]]:
        """Two optimizers may have state of one name for one weight, so the key says whose."""
        found = {(0, (number, "")): [value] for number, value in self.digests().items()}
        for owner, optimizer in self._optimizers.items():
            for weight in sorted(self.add_optimizer(optimizer)):
                state = getattr(optimizer, "state", {}).get(self.tensors[weight], {})
                for key, value in state.items():
                    if self._is_its_own.get((owner, key)):
                        found[owner, (weight, str(key))] = list(map(digest, tree_leaves(value)))
        return found

    def _number(self, tensor: torch.Tensor) -> int:
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        return self._numbers[id(tensor)]
