"""This writes a graph of `torch.export` as TorchScript source, which libtorch alone can compile.

TorchScript cannot open a region or switch gradients off. So the graph is cut into functions at
those points, and an outline says under which flags each runs. Each takes the weights `w`, and a
list `t` that holds the inputs and whatever a later function needs.
"""

import json
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from parity_tests.errors import CouldNotRun

Outline = list[dict[str, Any]]
SIGNATURE = "(w: List[Tensor], t: List[Tensor])"

# libtorch's numbers for them.
_DTYPES = (
    "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "complex32",
    "complex64", "complex128", "bool", "qint8", "quint8", "qint32", "bfloat16",
)  # fmt: skip
_FORMATS = ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d")
CODES = {
    getattr(torch, name): code
    for names in (_DTYPES, _FORMATS, ("strided", "sparse_coo"))
    for code, name in enumerate(names)
}
_ARITHMETIC = {
    operator.add: "{} + {}", operator.sub: "{} - {}", operator.mul: "{} * {}",
    operator.truediv: "{} / {}", operator.floordiv: "{} // {}", operator.mod: "{} % {}",
    operator.pow: "{} ** {}", operator.neg: "-{}", operator.pos: "{}", operator.abs: "abs({})",
    operator.eq: "{} == {}", operator.ne: "{} != {}", operator.lt: "{} < {}",
    operator.le: "{} <= {}", operator.gt: "{} > {}", operator.ge: "{} >= {}",
    operator.and_: "{} and {}", operator.or_: "{} or {}", operator.getitem: "{}[{}]",
    math.ceil: "torch.ceil({})", math.floor: "torch.floor({})", math.trunc: "int({})",
    torch.sym_int: "int({})", torch.sym_float: "float({})", torch.sym_not: "not {}",
    torch.sym_max: "max({}, {})", torch.sym_min: "min({}, {})", torch.sym_sum: "sum({})",
    torch.sym_ite: "{1} if {0} else {2}", torch.sym_sqrt: "torch.sqrt({})",
}  # fmt: skip
_NUMBERS = {
    torch.SymInt: ("int", torch.int64),
    torch.SymFloat: ("float", torch.float64),
    torch.SymBool: ("bool", torch.bool),
}
_ONLY_FOR_COMPILERS = (
    "_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size",
)  # fmt: skip


@dataclass(eq=False)
class _Function:
    name: str
    lines: list[str] = field(default_factory=list)


@dataclass(eq=False)
class _Value:
    text: str
    home: _Function | None = None  # None: any function can read it
    kind: type = torch.Tensor
    slot: int | None = None


class Script:
    def __init__(self, name: str, graph: GraphModule, arguments: Sequence[str], inputs: int):
        """`arguments` has the text of each of the graph's, such as `w[3]` or `t[0]`."""
        self._name, self._slots, self._variables = name, inputs, 0
        self._functions: list[_Function] = []
        self.outline: Outline = []
        results = self._inline(graph, list(map(_Value, arguments)), self.outline)
        tensors = [r for r in results if isinstance(r, _Value) and r.kind is torch.Tensor]
        self._last_line = f"return [{', '.join(map(self._text, tensors))}]"
        self._functions[0].lines[:0] = ["t.append(t[0])"] * (self._slots - inputs)

    def source(self) -> Iterator[str]:
        for function in self._functions:
            end = self._last_line if function is self._functions[-1] else "return t[:0]"
            yield f"def {function.name}{SIGNATURE} -> List[Tensor]:"
            yield from (f"  {line}" for line in (*function.lines, end))

    def _begin(self, outline: Outline) -> None:
        self._functions.append(_Function(f"{self._name}_{len(self._functions)}"))
        outline.append({"function": self._functions[-1].name})

    def _inline(self, graph: GraphModule, arguments: Sequence[Any], outline: Outline) -> Any:
        self._begin(outline)
        values: dict[Node, Any] = {}
        for node in graph.graph.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                values[node] = args[0]
            elif node.op == "placeholder":
                values[node] = arguments[len(values)]
            elif node.op == "get_attr":
                values[node] = getattr(graph, node.target)
            else:
                values[node] = self._call(node, args, kwargs, outline)
        return values[graph.graph.output_node()]

    def _call(self, node: Node, args: Any, kwargs: Any, outline: Outline) -> Any:
        target, name = node.target, getattr(node.target, "__name__", str(node.target))
        if name == "wrap_with_autocast":
            device, dtype, enabled, cache, *rest = args
            code = CODES.get(dtype)
            flags = {"device": device, "dtype": code, "enabled": enabled, "cache": cache}
            return self._wrapped({"autocast": flags}, rest, outline)
        if name == "wrap_with_set_grad_enabled":
            return self._wrapped({"gradients": args[0]}, args[1:], outline)
        if name.partition(".")[0] in _ONLY_FOR_COMPILERS:
            return None
        if target is operator.getitem and not isinstance(args[0], _Value):
            return args[0][args[1]]
        try:
            if target in _ARITHMETIC:
                text = _ARITHMETIC[target].format(*(f"({self._text(arg)})" for arg in args))
            elif isinstance(target, torch._ops.OpOverload) and target.namespace == "aten":
                text = self._operator(target, args, kwargs)
            else:
                raise NotImplementedError("libtorch alone cannot run it")
        except NotImplementedError as error:
            raise CouldNotRun(
                f"{target} in {module_of(node)} cannot be exported: {error}. "
                "Write that part with torch's ordinary operators."
            ) from None
        return self._assigned(text, node.meta.get("val"))

    def _wrapped(self, flags: dict[str, Any], args: Sequence[Any], outline: Outline) -> Any:
        body: Outline = []
        outline.append(flags | {"body": body})
        results = self._inline(args[0], args[1:], body)
        self._begin(outline)
        return results

    def _operator(self, target: Any, args: Any, kwargs: Any) -> str:
        name = target.overloadpacket.__name__
        types = {argument.name: argument.type for argument in target._schema.arguments}
        texts = [self._typed(arg, kind) for arg, kind in zip(args, types.values(), strict=False)]
        texts += (f"{key}={self._typed(arg, types[key])}" for key, arg in kwargs.items())
        if name == "_assert_scalar":
            texts[0] = f"int({texts[0]})"
        # With a number, this overload would round it to a low precision first. Python's does not.
        if name == "mul_" and getattr(args[1], "kind", None) is not torch.Tensor:
            return f"torch.copy_({texts[0]}, torch.mul({texts[0]}, {texts[1]}))"
        return f"torch.{name.removeprefix('sym_')}({', '.join(texts)})"

    def _typed(self, value: Any, kind: Any) -> str:
        kind = kind.getElementType() if isinstance(kind, torch.OptionalType) else kind
        if isinstance(value, list | tuple) and (not value or "Optional" in kind.annotation_str):
            variable, text = self._variable(), self._text(value)
            self._functions[-1].lines.append(f"{variable}: {kind.annotation_str} = {text}")
            return variable
        is_float = isinstance(kind, torch.FloatType) and value is not None
        return f"float({self._text(value)})" if is_float else self._text(value)

    def _assigned(self, text: str, example: object) -> _Value | None:
        here = self._functions[-1]
        if example is None:
            here.lines.append(text)
            return None
        kind = torch.Tensor if isinstance(example, torch.Tensor) else type(example)
        if kind in _NUMBERS:
            text = f"{_NUMBERS[kind][0]}({text})"
        here.lines.append(f"{(variable := self._variable())} = {text}")
        return _Value(variable, here, kind)

    def _variable(self) -> str:
        self._variables += 1
        return f"v{self._variables}"

    def _text(self, value: Any) -> str:
        match value:
            case _Value(home=_Function() as home) if home is not self._functions[-1]:
                return self._handed_over(value, home)
            case _Value():
                return value.text
            case list() | tuple():
                return f"[{', '.join(map(self._text, value))}]"
            case float() if not math.isfinite(value) or 0 < abs(value) < 1e-307:
                return f'float("{value}")'
            case None | bool() | int() | float():
                return repr(value)
            case str():
                return json.dumps(value.encode("ascii", "replace").decode())
            case torch.device():
                return f'torch.device("{value}")'
            case torch.dtype() | torch.layout() | torch.memory_format() if value in CODES:
                return str(CODES[value])
        raise NotImplementedError(f"TorchScript has no {value!r}")

    def _handed_over(self, value: _Value, home: _Function) -> str:
        if value.kind is not torch.Tensor and value.kind not in _NUMBERS:
            raise NotImplementedError(f"a {value.kind.__name__} crosses the edge of a region")
        conversion, dtype = _NUMBERS.get(value.kind, ("", None))
        if value.slot is None:
            value.slot, self._slots = self._slots, self._slots + 1
            boxed = f"torch.scalar_tensor(float({value.text}), dtype={CODES.get(dtype)})"
            home.lines.append(f"t[{value.slot}] = {boxed if dtype else value.text}")
        return f"{conversion}(t[{value.slot}])"


def module_of(node: Node) -> str:
    path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
    return f"{path or 'the model'} ({kind.rpartition('.')[2]})"
