"""python -m tests.protocol.schema: prints the protocol's JSON Schema."""

import json
from typing import Any

import msgspec

from parity_tests.protocol import VERSION, answers, ops

_FLOAT = {
    "anyOf": [
        {"type": "number"},
        {"type": "string", "pattern": r"^-?(inf|nan|\d+(\.\d+)?([eE][-+]?\d+)?)$"},
    ]
}


def schema() -> str:
    kinds = (ops.Request, answers.Greeting, answers.Observation)
    (request, greeting, observation), definitions = msgspec.json.schema_components(kinds)
    document = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"One line of the amp-parity protocol, version {VERSION}",
        "type": "object",
        "properties": {"id": {"type": "integer"}},
        "required": ["id"],
        "anyOf": [{"anyOf": request["anyOf"]}, greeting, observation],
        "$defs": {"Float": _FLOAT, **_with_exact_floats(definitions)},
    }
    return json.dumps(document, indent=1)


def _with_exact_floats(node: Any) -> Any:
    if isinstance(node, list):
        return [_with_exact_floats(item) for item in node]
    if not isinstance(node, dict):
        return node
    if node.get("type") == "number":
        return {"$ref": "#/$defs/Float"}
    return {key: _with_exact_floats(value) for key, value in node.items()}


if __name__ == "__main__":
    print(schema())
