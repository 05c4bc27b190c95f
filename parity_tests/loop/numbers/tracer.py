"""This follows each inf, NaN and lost value from the operator that made it to where it matters.

Most of them never matter: softmax absorbs a mask, and some values underflow in every step. So an
operator is only noted with the tensor that it spoils, and the note is handed on for as long as
the outputs stay spoilt. It is blamed if its note arrives at the loss or at a gradient.
"""

import math
from bisect import bisect_right
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from parity_tests.loop.numbers.calls import Calls
from parity_tests.loop.numbers.operators import HALVES, Call, Operators, is_readable, magnitude
from parity_tests.loop.numbers.seen import Culprit, Kind, Site, Traces
from parity_tests.loop.numbers.stale_casts import StaleCasts

_KINDS = {
    Kind.PRODUCT: {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "convolution"},
    Kind.SQUARES: {"pow", "linalg_vector_norm", "norm", "var", "std", "mse_loss"},
    Kind.SUM: {"sum", "cumsum", "add", "sub", "index_add", "scatter_add", "nll_loss_forward"},
    Kind.EXP: {"exp", "exp2", "expm1", "sinh", "cosh"},
    Kind.CAST: {"_to_copy", "copy"},
}
_HAVE_A_POLE = {"div", "addcdiv", "reciprocal", "rsqrt", "pow", "log", "log2", "log10", "xlogy"}
_HAVE_A_DOMAIN = {"sqrt", "rsqrt", "pow", "log", "log2", "log10", "log1p", "acos", "asin", "atanh"}
_SMALLEST = 2.0**-24  # of float16


class _Note(NamedTuple):
    weight: float  # of two notes that meet, the heavier is handed on
    culprit: Culprit


class Tracer(Operators):
    def __init__(self, calls: Calls) -> None:
        super().__init__()
        self._calls, self.traces = calls, Traces()
        self.stale_casts = StaleCasts(calls)
        self._not_finite: WeakKeyDictionary[torch.UntypedStorage, _Note] = WeakKeyDictionary()
        self._zeros: WeakKeyDictionary[torch.UntypedStorage, _Note] = WeakKeyDictionary()
        self._forward: dict[int, Site] = {}  # by the sequence number of the node
        self._order = count()

    def why_not_finite(self, tensors: list[Tensor]) -> Culprit | None:
        spoilt = [t for t in tensors if is_readable(t) and not math.isfinite(magnitude(t))]
        return _culprit(self._not_finite, spoilt)

    def why_zero(self, tensor: Tensor) -> Culprit | None:
        return _culprit(self._zeros, [tensor] if is_readable(tensor) else [])

    def look_at(self, call: Call) -> Any:
        if call.operator._schema.is_mutable:
            call.keep_inputs()
        node = torch._C._autograd._get_sequence_nr() - 1  # autograd has made it already
        if node not in self._forward and not self._backward_node():
            self._forward[node] = self._calls.site()
        result = call.run()
        self.stale_casts.look_at(call)
        for index, output in enumerate(call.outputs):
            largest = magnitude(output)
            is_masked = self.is_masked(call, output, largest)
            if not math.isfinite(largest):
                note = self._why_not_finite(call, index, is_masked)
                _keep(self._not_finite, output, note)
            if not output.all():
                _keep(self._zeros, output, self._why_zero(call, index))
        if not call.outputs and self._calls.is_training and not self._backward_node():
            culprit = self.why_not_finite([t for t in call.inputs if t.numel() == 1 or _has_nan(t)])
            if culprit and not culprit.backward:
                self.traces.tested = culprit
        return result

    def _why_not_finite(self, call: Call, index: int, is_masked: bool) -> _Note | None:
        notes = self._notes_of_not_finite(call)
        if faults := [note for note in notes if note.culprit.kind is not Kind.MASK]:
            return _heaviest(faults)
        output, wide = call.outputs[index], self._in_float32(call, index)
        spoilt = ~output.isfinite()
        if is_masked and _has_only_minus_infinity(output):
            overflowed = spoilt & wide.isfinite() if wide is not None else spoilt
            is_new = not notes and overflowed.any()
            return self._note(Kind.MASK, call, index, overflowed) if is_new else _heaviest(notes)
        if wide is not None and (overflowed := spoilt & wide.isfinite()).any():
            return self._note(_kind_of_overflow(call), call, index, overflowed)
        if notes or any(map(_has_nan, call.values)):
            return _heaviest(notes)
        if math.inf in call.sizes:  # it is there on purpose
            is_undefined = _has_nan(output)
            return self._note(Kind.UNDEFINED, call, index, output.isnan()) if is_undefined else None
        return self._why_not_finite_in_float32(call, index, spoilt)

    def _why_not_finite_in_float32(self, call: Call, index: int, spoilt: Tensor) -> _Note:
        """The inputs are finite and more bits do not help, so look for a 0 that should not be."""
        operands = call.inputs[-1:] if call.name in ("div", "addcdiv") else call.inputs
        values = call.values[-len(operands) :]
        zeros = [tensor for tensor, value in zip(operands, values, strict=False) if not value.all()]
        if culprit := _culprit(self._zeros, zeros):
            return _Note(-next(self._order), culprit)
        if zeros and call.name in _HAVE_A_POLE:
            return self._note(Kind.ZERO, call, index, spoilt)
        is_nan = _has_nan(call.outputs[index]) and call.name in _HAVE_A_DOMAIN
        return self._note(
            Kind.UNDEFINED if is_nan else _kind_of_overflow(call), call, index, spoilt
        )

    def _why_zero(self, call: Call, index: int) -> _Note | None:
        """The note that explains the most zeros is kept, but a lost eps was meant to mend them."""
        output = call.outputs[index]
        zeros = output == 0
        notes = [note for t in call.inputs if (note := self._zeros.get(t.untyped_storage()))]
        if torch.Tag.pointwise not in call.operator.tags and call.name not in _KINDS[Kind.CAST]:
            notes = [note for note in notes if note.culprit.kind is not Kind.EPS]
        for _, culprit in self._notes_of_not_finite(call):
            if culprit.kind is not Kind.MASK:  # as in 1 / inf
                notes.append(_Note(_share(zeros), culprit))
        wide = self._in_float32(call, index) if output.dtype in HALVES else None
        if wide is not None and (lost := zeros & (wide != 0)).any():
            constants = [
                *map(abs, call.numbers),
                *(abs(t.item()) for t in call.values if not t.dim()),
            ]
            is_eps = call.name not in ("mul", "div") and any(0 < c < _SMALLEST for c in constants)
            note = self._note(Kind.EPS if is_eps else Kind.UNDERFLOW, call, index, lost)
            notes.append(note._replace(weight=2 if is_eps else _share(lost)))
        return _heaviest(notes)

    def _notes_of_not_finite(self, call: Call) -> list[_Note]:
        """A view need not hold the spoilt part of its storage, so the values are asked too."""
        return [
            note
            for tensor, value in zip(call.inputs, call.values, strict=True)
            if (note := self._not_finite.get(tensor.untyped_storage()))
            and not math.isfinite(magnitude(value))
        ]

    def _in_float32(self, call: Call, index: int) -> Tensor | None:
        return call.in_float32[index] if call.in_float32 else None

    def _note(self, kind: Kind, call: Call, index: int, spoilt: Tensor) -> _Note:
        """Of the spoilt values it quotes the largest. An earlier note is the heavier."""
        output, wide = call.outputs[index], self._in_float32(call, index)
        values = output[spoilt]
        worst = 0 if wide is None else int(wide[spoilt].abs().argmax())
        node = self._backward_node()
        culprit = Culprit(
            kind,
            call.name,
            self._forward_site(node) if node else self._calls.site(),
            node.name() if node else None,
            str(output.dtype).removeprefix("torch."),
            values[worst].item(),
            None if wide is None else wide[spoilt][worst].item(),
        )
        return _Note(-next(self._order), culprit)

    def _backward_node(self) -> Any:
        """A checkpoint runs modules again within backward, and that counts as forward."""
        return torch._C._current_autograd_node() if self._calls.module is None else None

    def _forward_site(self, node: Any) -> Site:
        """A change to a view makes further nodes after its operator has run."""
        numbers = sorted(self._forward)
        found = bisect_right(numbers, node._sequence_nr())
        is_known = found and not hasattr(node, "variable")
        return self._forward[numbers[found - 1]] if is_known else self._calls.site()


def _kind_of_overflow(call: Call) -> Kind:
    storages = {tensor.untyped_storage() for tensor in call.inputs}
    if len(call.inputs) == 2 and len(storages) == 1 and call.name in ("mul", *_KINDS[Kind.PRODUCT]):
        return Kind.SQUARES
    return next((kind for kind, names in _KINDS.items() if call.name in names), Kind.OVERFLOW)


def _keep(notes: WeakKeyDictionary[Any, _Note], tensor: Tensor, note: _Note | None) -> None:
    if note:
        notes[tensor.untyped_storage()] = note


def _culprit(notes: WeakKeyDictionary[Any, _Note], tensors: list[Tensor]) -> Culprit | None:
    note = _heaviest([note for tensor in tensors if (note := notes.get(tensor.untyped_storage()))])
    return note.culprit if note else None


def _heaviest(notes: list[_Note]) -> _Note | None:
    return max(notes, key=lambda note: note.weight, default=None)


def _share(flags: Tensor) -> float:
    return int(flags.count_nonzero()) / flags.numel()


def _has_nan(tensor: Tensor) -> bool:
    return math.isnan(magnitude(tensor))


def _has_only_minus_infinity(tensor: Tensor) -> bool:
    return tensor.max().item() < math.inf
