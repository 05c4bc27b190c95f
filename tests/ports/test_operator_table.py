"""The table of autocast's operators is torch's, and the cases notice any operator's lost rule."""

import json
import sys

import pytest
import torch

from parity_tests.cases import CASES
from parity_tests.ports.drivers.python import operators
from parity_tests.protocol import ops
from parity_tests.protocol.operator_samples import SAMPLES
from python_ref.state.operators import rules
from tests.support import ROOT, run

PROGRAM = [
    op for c in CASES.values() if (c.area, c.device) == ("operators", "cpu") for op in c.program
]
# Each of these only calls others that have the same rule.
SAME_WITHOUT_A_RULE = {
    "_native_multi_head_attention", "grid_sampler", "inverse", "linalg_cholesky", "linalg_cond",
    "linalg_cond.p_str", "linalg_inv", "linalg_matrix_rank", "linalg_matrix_rank.tol_tensor",
    "linalg_tensorinv", "linalg_tensorsolve", "linear", "multilabel_margin_loss", "orgqr",
    "prod.dim_Dimname", "qr", "stack", "stft", "svd",
}  # fmt: skip


@pytest.mark.long
def test_the_table_is_current_and_every_operator_with_a_rule_has_a_sample():
    derived = run([sys.executable, "-m", "tests.ports.operator_table"], ROOT)
    assert derived.returncode == 0, derived.stderr[-1000:]
    assert json.loads(derived.stdout) == json.loads(
        (ROOT / "python_ref/state/operators.json").read_text()
    ), "Put the output of python -m tests.ports.operator_table there."


def test_the_manual_has_the_numbers():
    page = (ROOT / "docs/rules.md").read_text()
    for device, title in (("cpu", "CPU"), ("cuda", "CUDA")):
        ran = rules(device).keys() & SAMPLES.keys()
        counts = [list(rules(device).values()).count(rule) for rule in type(rules(device)["mm"])]
        assert " | ".join(map(str, [title, *counts, len(rules(device)), len(ran)])) in page


def answers(operator):
    seen = []
    for op in PROGRAM:
        if isinstance(op, ops.Enter):
            region = torch.autocast("cpu", getattr(torch, op.dtype))
        elif isinstance(op, ops.RunOperator) and op.operator == operator:
            try:
                with region:
                    seen.append(operators.run(operator, op.arguments, "cpu"))
            except RuntimeError:
                seen.append("rejected")
    return seen


@pytest.mark.filterwarnings("ignore")
def test_taking_away_any_one_rule_changes_an_answer():
    unnoticed = set()
    for operator in rules("cpu").keys() & SAMPLES.keys():
        right = answers(operator)
        assert operator == "mkldnn_rnn_layer" or right[0] != "rejected", operator
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl(operator, torch.library.fallthrough_kernel, "AutocastCPU")
            if answers(operator) == right:
                unnoticed.add(operator)
    assert unnoticed == SAME_WITHOUT_A_RULE
