"""The tape takes down one call as a list of nodes."""

import json
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from parity_tests.export import settings
from parity_tests.export.capture import origins
from parity_tests.export.capture.aside import aside
from parity_tests.export.capture.numbers import Number, for_python, number_in, plain
from parity_tests.export.capture.origins import DATA, NONE, Origin, Origins, joined, varies
from parity_tests.export.nodes import ARITHMETIC, FACTS, Node, allowed_operators, encoded
from parity_tests.export.refusal import Refusal
from parity_tests.export.weights import Weights
from python_ref._operators import Place, Places

_LENT = 0x5A5A_0000  # and upwards: integers that fit any type, and that no model uses
_OF_DTYPES = ("aten::promote_types", "aten::result_type", "aten::can_cast")  # a graph fixes those
_RANK_BY_SIZE = ("squeeze", "squeeze_", "squeeze_copy", "cov", "corrcoef")
# A schema has these defaults as libtorch's numbers.
_DEFAULTS = {("ScalarType", 4): torch.int64, ("MemoryFormat", 0): torch.contiguous_format}


@dataclass
class Shared:
    """This is what all calls of one model have in common."""

    weights: Weights
    places: Places
    origins: Origins = field(default_factory=Origins)
    indices: dict[Place, int] = field(default_factory=dict)

    def place_of(self, node: Node) -> Place:
        return list(self.indices)[node["at"]]


class _Known(NamedTuple):
    tensor: "weakref.ref[Tensor]"
    reference: dict[str, int]
    requires_grad: bool


class Tape:
    def __init__(self, shared: Shared, inputs: dict[str, Tensor]) -> None:
        self.nodes: list[Node] = []
        self.refusal: Refusal | None = None  # kept, since the model may catch it
        self.failed_at: Place | None = None  # where an operator raised an error
        self.is_open, self.ranks_may_vary = True, False
        self._shared, self._settings = shared, settings.present()
        self._gradients, self._regions = torch.is_grad_enabled(), [_region()]
        self._known: dict[int, _Known] = {}
        self._names = {id(tensor): name for name, tensor in inputs.items()}
        self._computed: dict[str, Number] = {}
        self._pinned: set[int] = set()
        self._lent: dict[int, Number] = {}
        self._values = 0
        for tensor in inputs.values():
            self.bind(tensor, self._new_value(), DATA)

    def refuse(self, deed: str, fix: str, place: Place | None = None) -> NoReturn:
        place = place or self._shared.places.here()
        self.refusal = self.refusal or Refusal(f"{place}, {deed}. {fix}")
        raise self.refusal

    def emit(self, op: str, args: list[Any], results: int = 1, **more: Any) -> list[dict[str, int]]:
        """Returns a reference to each result."""
        args = self._argument(args)
        if (gradients := torch.is_grad_enabled()) != self._gradients and op not in _NUMERIC:
            self._gradients = gradients
            self.nodes.append({"op": "gradients", "args": [gradients]})
        values = [self._new_value() for _ in range(results)]
        out = {"out": [value["value"] for value in values]} if values else {}
        indices = self._shared.indices
        at = indices.setdefault(self._shared.places.here(), len(indices))
        self.nodes.append({"op": op, "args": args, **out, "at": at, **more})
        return values

    def value(self, op: str, args: list[Any]) -> dict[str, int]:
        return self.emit(op, args)[0]

    def bind(self, tensor: Tensor, reference: dict[str, int], origin: Origin) -> Tensor:
        self._known[id(tensor)] = _Known(weakref.ref(tensor), reference, tensor.requires_grad)
        self._shared.origins.add(tensor, origin)
        return tensor

    @aside
    def operator(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs one of libtorch's operators, and takes it down."""
        if operator is torch.ops.aten.lift_fresh.default:  # Python has filled it with its data
            copied = {"weight": self._shared.weights.add_literal(args[0])}
            return self.bind(args[0], self.value("aten::clone", [copied, None]), NONE)
        schema = operator._schema
        if schema.name in _OF_DTYPES:
            return operator(*plain(args), **kwargs)
        if schema.name not in allowed_operators():
            self.refuse(
                f"calls {operator}, which Java does not run", "Use torch's usual operators."
            )
        self._require_the_same_flags()
        args = tuple(map(self._taken_back, args))
        kwargs = {name: self._taken_back(value) for name, value in kwargs.items()}
        complete = [
            *args,
            *(kwargs.get(a.name, _default(a)) for a in schema.arguments[len(args) :]),
        ]
        references = self.emit(operator.name(), complete, len(schema.returns))
        origin = origins.of_result(operator, complete, list(map(self._origin, complete)))
        try:
            result = operator(*plain(args), **{name: plain(it) for name, it in kwargs.items()})
        except Exception:
            self.failed_at = self._shared.places.here()
            raise
        self.ranks_may_vary |= operator.overloadpacket.__name__ in _RANK_BY_SIZE
        if any(isinstance(it, torch.memory_format) for it in complete) and result is args[0]:
            result = distinct(result)
        results = result if len(references) > 1 else [result]
        taken = [self._result(*pair, origin) for pair in zip(results, references, strict=False)]
        return tuple(taken) if len(references) > 1 else taken[0] if taken else None

    def fact(self, op: str, tensor: Tensor, *args: Any) -> Any:
        """Returns what Python reads of a tensor, such as a size."""
        value = FACTS[op](tensor, *args)
        if op in ("size", "rank", "numel") and self._shared.weights.is_parameter(tensor):
            return value
        name = self._names.get(id(tensor), "tensor")
        words = f"{name}.{op}({', '.join(map(str, args))})"
        return for_python(self._number(op, [tensor, *args], value, words, NONE))

    def item(self, tensor: Tensor) -> Any:
        return for_python(self._item(tensor))

    def change(self, op: str, tensor: Tensor, value: Any) -> None:
        """Takes down an assignment to one of the tensor's attributes, before it happens."""
        self.emit(op, [tensor, value], 0)
        self._computed.clear()
        if op == "set_requires_grad":
            self._known[id(tensor)] = self._known[id(tensor)]._replace(requires_grad=value)

    def enter(self) -> None:
        enabled, dtype, cache = region = _region()
        self.emit(
            "enter", [None, dtype, enabled, None if cache == self._regions[-1][2] else cache], 0
        )
        self._regions.append(region)

    def exit(self) -> None:
        self.emit("exit", [], 0)
        self._regions.pop()

    @aside
    def compute(self, op: str, operands: list[Any], words: str) -> Any:
        value = ARITHMETIC[op](*plain(operands))
        if not self.is_open:
            return self._in_a_later_call().compute(op, operands, words) if OPEN else value
        return for_python(self._number(op, operands, value, words, self._origin(operands)))

    @aside
    def pin(self, number: Number) -> Any:
        """Returns its value, on which the rest of the path now depends."""
        if not self.is_open:
            return self._in_a_later_call()._left_over(number) if OPEN else number.value
        if number.reference["value"] not in self._pinned:
            if varies(number.origin) and not isinstance(number.value, int):
                self.refuse(
                    "takes a tensor's value into Python, where the graph cannot follow it",
                    "Compute with the tensor itself, or with its item().",
                )
            self._pinned.add(number.reference["value"])
            self.emit("check", [number, number.value], 0, of=number.words, origin=number.origin)
        return number.value

    def lend(self, number: Number) -> Any:
        """Where an operator takes only a plain integer, a marker goes there and comes back."""
        if not self.is_open:
            return self.pin(number)
        self._lent[marker := _LENT + len(self._lent)] = number
        return marker

    def close(self) -> None:
        self.is_open = False
        if self._lent and not self.refusal:
            self.refusal = Refusal(
                "The model gives a size to a function of torch's that export cannot follow. "
                "Wrap that size in int()."
            )

    def _in_a_later_call(self) -> "Tape":
        return OPEN[-1]

    def _left_over(self, number: Number) -> Any:
        if varies(number.origin):
            self._refuse_a_leftover("number")
        return number.value

    def _refuse_a_leftover(self, kind: str) -> NoReturn:
        self.refuse(
            f"uses a {kind} that an earlier call has left in Python",
            "Keep such state in a registered buffer, or pass it in as an input.",
        )

    def _new_value(self) -> dict[str, int]:
        self._values += 1
        return {"value": self._values - 1}

    def _number(self, op: str, args: list[Any], value: Any, words: str, origin: Origin) -> Number:
        key = json.dumps([op, self._argument(args)])
        if key not in self._computed or op == "requires_grad":  # a write to a view changes that
            self._computed[key] = Number(value, self.value(op, args), words, origin, self)
        return self._computed[key]

    def _item(self, tensor: Tensor) -> Number:
        value, reference = tensor.item(), self.value("aten::item", [tensor])
        return Number(value, reference, "a tensor's value", self._origin(tensor), self)

    def _result(self, result: Any, reference: dict[str, int], origin: Origin) -> Any:
        if isinstance(result, Tensor):
            return self.bind(result, reference, origin)
        if isinstance(result, list | tuple):
            self.pin(self._number("length", [reference], len(result), "the number of parts", NONE))
            for index, tensor in enumerate(result):
                self.bind(tensor, self.value("get", [reference, index]), origin)
        elif result is not None:  # C++ takes it, where it cannot be followed
            self.pin(Number(result, reference, "a tensor's value", origin, self))
        return result

    def _taken_back(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._taken_back, value))
        is_lent = type(value) is int and value in self._lent
        return for_python(self._lent.pop(value)) if is_lent else value

    def _origin(self, value: Any) -> Origin:
        if isinstance(value, list):
            return joined(map(self._origin, value))
        if number := number_in(value):
            return number.origin
        return self._shared.origins.of(value) if isinstance(value, Tensor) else NONE

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._reference(value)
        if isinstance(value, list | tuple):
            return list(map(self._argument, value))
        if number := value if isinstance(value, Number) else number_in(value):
            return (
                number.reference if number.recording is self else encoded(self._left_over(number))
            )
        try:
            return value if isinstance(value, dict) else encoded(value)
        except TypeError:
            if isinstance(value, torch.Generator):
                self.refuse("draws from a generator of its own", "Use torch's default generator.")
            self.refuse(
                f"gives {value!r} to an operator", "A graph cannot hold that; leave it out."
            )

    def _reference(self, tensor: Tensor) -> dict[str, int]:
        if isinstance(function := tensor.grad_fn, BackwardCFunction):
            self.refuse(
                f"uses a result of the custom autograd function {function.name()[:-8]}",
                "Java cannot run its backward pass. Write it with torch's operators and detach().",
            )
        known = self._known.get(id(tensor))
        if known is None or known.tensor() is not tensor:
            self._meet(tensor)
        if tensor.is_leaf and tensor.requires_grad and not self._known[id(tensor)].requires_grad:
            self._known[id(tensor)] = self._known[id(tensor)]._replace(requires_grad=True)
            self.emit("set_requires_grad", [tensor, True], 0)  # as a factory does it, unseen
        return self._known[id(tensor)].reference

    def _meet(self, tensor: Tensor) -> None:
        """This call has not computed the tensor, so it is a weight or a constant."""
        weights = self._shared.weights
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            self.refuse("uses torch.func or vmap", "Write that part with batched operators.")
        if weights.find(tensor) is None:
            if not weights.under(tensor) and varies(self._shared.origins.of(tensor)):
                self._refuse_a_leftover("tensor")
            if not tensor.is_leaf:
                self.refuse(
                    "uses a tensor that was computed from weights before the call",
                    "Compute it in forward.",
                )
        weight = weights.add_constant(tensor)
        origin = DATA if weight.role == "parameter" else frozenset({weight.index})
        self._shared.origins.forget(tensor)
        self.bind(tensor, {"weight": weight.index}, origin)
        if weight.role == "constant":  # the file has it with no gradient
            self._known[id(tensor)] = self._known[id(tensor)]._replace(requires_grad=False)

    def _require_the_same_flags(self) -> None:
        if (now := settings.present()) != self._settings:
            name = next(name for name in now if now[name] != self._settings[name])
            self.refuse(
                f"runs with torch's global setting {name} changed to {now[name]}",
                "Set it once, in your function.",
            )
        if _region() != self._regions[-1]:
            self.refuse("sets autocast's flags by hand", "Use torch.autocast.")


OPEN: list[Tape] = []  # the tape that is being written, if any
_NUMERIC = {*ARITHMETIC, *FACTS, "check"}


def distinct(tensor: Tensor) -> Tensor:
    """An operator has returned its argument, and may return a copy for other sizes."""
    with torch.enable_grad():
        alias: Tensor = torch.ops.aten.alias(tensor)
    return alias


def _region() -> tuple[bool, torch.dtype, bool]:
    enabled, dtype = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    return enabled, dtype, torch.is_autocast_cache_enabled()


def _default(argument: Any) -> Any:
    value = argument.default_value
    kind = str(argument.real_type).removeprefix("Optional[").removesuffix("]")
    return _DEFAULTS.get((kind, value), value) if type(value) is int else value
