"""The wire is exact, and the protocol's page and schema are current."""

import json
import math
import re
import sys

import jsonschema
import pytest

from parity_tests.cases import CASES
from parity_tests.protocol import answers, ops, wire
from parity_tests.protocol.features import Feature
from tests.protocol import schema
from tests.support import ROOT

PAGE = (ROOT / "docs/protocol.md").read_text()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (b"-0", -0.0),
        (b'"-0.0"', -0.0),
        (b'"-0"', -0.0),
        (b'"-0e0"', -0.0),
        (b"0", 0.0),
        (b'"-inf"', -math.inf),
        (b'"nan"', math.nan),
        (b"5e-324", 5e-324),
    ],
)
def test_the_wire_carries_every_float(text, value):
    decode = wire.Decoder(answers.Observation)
    answer = decode(b'{"rejected": false, "scale": %s}' % text)
    assert repr(answer.scale) == repr(decode(wire.encode(answer)).scale) == repr(value)


def test_the_committed_schema_is_current_and_fits_the_conversation_and_the_cases():
    committed = json.loads((ROOT / "docs/protocol.schema.json").read_text())
    assert committed == json.loads(schema.schema()), (
        f"Run: {sys.executable} -m {schema.__name__} > docs/protocol.schema.json"
    )
    validator = jsonschema.Draft202012Validator(committed)
    one_of_each = {op.kind: op for case in CASES.values() for op in case.program}
    lines = re.findall(r"^[<>] (\{.*)", PAGE, re.M) + [
        wire.line(1, op) for op in one_of_each.values()
    ]
    assert len(lines) > 40
    for line in lines:
        validator.validate(json.loads(line))
    assert not validator.is_valid({"id": 1, "op": "update_to", "scale": "big"})


def test_the_protocol_page_names_every_op_and_feature():
    names = [*(kind.__struct_config__.tag for kind in ops.Request.__args__), *Feature]
    assert [name for name in names if f"`{name}`" not in PAGE] == []
