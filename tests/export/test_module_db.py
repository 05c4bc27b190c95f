"""torch's own samples of its modules have eager torch's bits in Java."""

import json
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.long
def test_each_module_is_exact_but_for_batch_norm_with_no_momentum(tmp_path):
    command = [sys.executable, "-m", "tests.export.module_db", tmp_path]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    outcomes = dict(map(json.loads, lines))
    # In a low precision, eager torch's own LSTM needs a processor with instructions.
    assert outcomes.pop("nn.LSTM 0 bf16") in ("exact", "eager torch fails")
    others = {name: outcome for name, outcome in outcomes.items() if outcome != "exact"}
    assert list(others) == ["nn.BatchNorm2d 1 fp32", "nn.BatchNorm3d 1 fp32"], others
    assert all("Python number of module.num_batches_tracked" in it for it in others.values())
    assert len(outcomes) > 450
