"""A graph is a tree of the paths that a model has taken. They part only at checks."""

from collections.abc import Callable, Iterator
from typing import Any

from parity_tests.export.nodes import ARITHMETIC, FACTS, Node, decoded, every_node, references

# What these compute may be left out if nothing uses it. torch.tensor leaves the last two behind.
_WITH_NO_EFFECT = {
    *ARITHMETIC, *FACTS, "get", "aten::item", "aten::empty.memory_format", "aten::to.device",
}  # fmt: skip


class Mismatch(Exception):
    """Two paths part where there is no check. It has the two nodes."""


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.paths = 0

    def has(self, path: list[Node]) -> bool:
        return bool(self.nodes) and self._parting(path) is None

    def add(self, path: list[Node]) -> None:
        if not self.nodes:
            self.nodes, self.paths = list(path), 1
        elif parting := self._parting(path):
            nodes, index, (check, *rest) = parting
            if (known := nodes[index])["op"] == "check":
                case = {"equals": known["args"][1], "nodes": nodes[index + 1 :]}
                nodes[index:] = [
                    known | {"op": "switch", "args": known["args"][:1], "cases": [case]}
                ]
            nodes[index]["cases"].append({"equals": check["args"][1], "nodes": rest})
            self.paths += 1

    def conditions(self) -> Iterator[Node]:
        return (node for node in every_node(self.nodes) if node["op"] in ("check", "switch"))

    def _parting(self, path: list[Node]) -> tuple[list[Node], int, list[Node]] | None:
        """Returns the list and the index at which the path leaves the tree, and the rest of it."""
        nodes, index = self.nodes, 0
        for position, node in enumerate(path):
            known, index = nodes[index], index + 1
            if _essence(known) == _essence(node):
                continue
            is_decision = node["op"] == "check" and known["op"] in ("check", "switch")
            if not is_decision or known["args"][0] != node["args"][0]:
                raise Mismatch(known, node)
            cases = (case for case in known.get("cases", ()) if case["equals"] == node["args"][1])
            if (case := next(cases, None)) is None:
                return nodes, index - 1, path[position:]
            nodes, index = case["nodes"], 0
        return None


def fingerprint(path: list[Node]) -> str:
    return "".join(map(_essence, path))


def is_boolean(condition: Node) -> bool:
    return isinstance(_outcomes_of(condition)[0], bool)


def is_two_sided(condition: Node) -> bool:
    return sorted(map(repr, _outcomes_of(condition))) == ["False", "True"]


def _outcomes_of(condition: Node) -> list[Any]:
    constants = [case["equals"] for case in condition.get("cases", ())] or condition["args"][1:]
    return list(map(decoded, constants))


def in_words(condition: Node) -> str:
    return f"{condition['of']} is {' or '.join(map(str, _outcomes_of(condition)))}"


def finished(nodes: list[Node], index_of: Callable[[int], int] = int) -> list[Node]:
    """Returns them as the file has them, with each weight under the index that is given for it."""
    return _pruned(_with_old_buffers(nodes, index_of), set())


def _essence(node: Node) -> str:
    return repr([node["op"], node["args"], node.get("names")])


def _with_old_buffers(nodes: list[Node], index_of: Callable[[int], int]) -> list[Node]:
    """The backward pass needs the old values of a buffer that gets a new tensor at the end.

    So the graph computes with an alias of such a buffer, which keeps them.
    """
    everything = list(every_node(nodes))
    replaced = {node["args"][0]["weight"] for node in everything if node.get("replaces")}
    unused = 2**20 + max((out for node in everything for out in node.get("out", ())), default=0)
    aliases = {index: unused + number for number, index in enumerate(sorted(replaced))}

    def renamed(arg: Any) -> Any:
        if isinstance(arg, list):
            return list(map(renamed, arg))
        if not isinstance(arg, dict) or (index := arg.get("weight")) is None:
            return arg
        return {"value": aliases[index]} if index in aliases else {"weight": index_of(index)}

    def written(node: Node) -> Node:
        new: Node = {key: node[key] for key in ("op", "args", "out", "at", "names") if key in node}
        new["args"] = renamed(node["args"])
        if node.get("replaces"):
            new["args"][0] = {"weight": index_of(node["args"][0]["weight"])}
        if "of" in node:
            new["why"] = in_words(node)
        if "cases" in node:
            new["cases"] = [it | {"nodes": list(map(written, it["nodes"]))} for it in node["cases"]]
        return new

    first = [
        {"op": "aten::detach", "args": [{"weight": index_of(index)}], "out": [alias]}
        for index, alias in aliases.items()
    ]
    return [*first, *map(written, nodes)]


def _pruned(nodes: list[Node], used: set[int]) -> list[Node]:
    """Goes backwards, and leaves in `used` what the nodes need from before them."""
    kept = []
    for node in reversed(nodes):
        for case in node.get("cases", ()):
            case["nodes"] = _pruned(case["nodes"], needed := set[int]())
            used |= needed
        if node["op"] not in _WITH_NO_EFFECT or not used.isdisjoint(node["out"]):
            used.difference_update(node.get("out", ()))
            used.update(references(node["args"], "value"))
            kept.append(node)
    return kept[::-1]
