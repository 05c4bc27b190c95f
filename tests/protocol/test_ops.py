"""An op is sent only to a port that offers what it needs."""

from typing import get_args

from parity_tests.protocol import ops
from parity_tests.protocol.features import Feature


def test_every_op_stands_under_a_feature():
    assert set().union(*ops._OPS_OF.values()) == set(get_args(ops.Op))


def test_arguments_add_to_the_needs_even_among_repeated_calls():
    added = ops.AddParameters(["q"], "b", dtype="float64")
    needs = {Feature.PARAMETERS, Feature.OPTIMIZERS, Feature.FLOAT64}
    assert ops.needs(ops.Repeat(2, (added,))) == {Feature.REPEAT, *needs}
    assert ops.needs(ops.AddParameters(["q"])) == {Feature.PARAMETERS}
