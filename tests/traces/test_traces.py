"""`Recorder` and `compare`: the first step and tensor that differ, and the cause."""

import json
import math
import re
import shutil
import sys
from collections import UserDict
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from parity_tests.cli.compare import compare
from parity_tests.errors import CouldNotRun
from parity_tests.traces.files import TraceComparison
from python_ref import Recorder
from tests.support import AMP_PARITY, ROOT, run


def train(file, fault="", steps=6, every=1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
    batches = torch.randn(steps, 5, 4, generator=torch.Generator().manual_seed(1))
    model[3].bias.data += {"weights": 1e-6, "nan": math.nan}.get(fault, 0)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, eps=1e-6 if fault == "eps" else 1e-8)
    scaler = torch.amp.GradScaler("cpu", 64.0, growth_interval=2 if fault == "interval" else 99)
    torch.manual_seed(fault == "seed")
    model[2].train(fault != "eval")
    with Recorder(file, model, [optimizer], scaler, every=every) as recorder:
        for step, batch in enumerate(batches, 1):
            is_due = step == 4
            recorder.inputs(batch := batch.flip(0) if is_due and fault == "batch" else batch)
            if fault != "uncleared":
                optimizer.zero_grad()
            with torch.autocast(
                "cpu", torch.bfloat16, enabled=not (is_due and fault == "autocast")
            ):
                loss = model(batch).float().square().mean()
            if fault == "noted":
                recorder.note("twice", loss * 2)
            scaler.scale(loss * (math.inf if step == 3 else 1)).backward()
            scaler.unscale_(optimizer)
            if fault == "clip":
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            for parameter in model.parameters() if fault == "last bit" else ():
                parameter.grad *= 1 + 2**-23
            optimizer.param_groups[0]["lr"] *= 0.5 if is_due and fault == "rate" else 1
            optimizer.step() if fault == "skip" else scaler.step(optimizer)
            scaler.update()
            recorder.record(loss)
    return file


@pytest.fixture
def right(tmp_path):
    return train(tmp_path / "right")


def test_equal_runs_have_parity(right, tmp_path, capsys):
    again = train(tmp_path / "<b>$again")
    verdict = "in all 16 tensors after every step (6 steps, 1 with a skip)\n"
    assert compare(right, again, json=tmp_path / "json", html=tmp_path / "page") == 0
    assert capsys.readouterr().out.endswith(verdict)
    page = (tmp_path / "page").read_text()
    assert (page.count("<img "), "<b>$again" in page) == (2, False)
    assert json.loads((tmp_path / "json").read_text())["exit_status"] == 0


@pytest.mark.parametrize(
    ("fault", "step", "what", "cause"),
    [
        ("weights", 0, "3.bias", "start from other weights"),
        ("batch", 4, "input 0", "other batches"),
        ("seed", 1, "loss", "a DataLoader's iterator"),
        ("eval", 1, "loss", "evaluation mode"),
        ("autocast", 4, "1.running_mean", "Autocast is off in"),
        ("uncleared", 2, "3.bias.grad", "cleared in each step"),
        ("clip", 1, "3.bias.grad", "Compare the clipping"),
        ("last bit", 1, "3.bias.grad", "the parameters in the same order"),
        ("skip", 3, "skip", "missed a skip"),
        ("interval", 2, "scale", "other settings"),
        ("rate", 4, "0.weight", "learning rates are [0.005]"),
        ("eps", 1, "0.weight", "the optimizer differs"),
    ],
)
def test_the_step_the_tensor_and_the_cause_are_named(right, tmp_path, fault, step, what, cause):
    found = TraceComparison(right, train(tmp_path / "wrong", fault))
    assert (found.exit_status, found.divergence.step, found.divergence.what) == (1, step, what)
    assert cause in found.divergence.cause


def changed(file, change):
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    change(lines)
    (other := file.with_name("changed")).write_text("".join(f"{json.dumps(x)}\n" for x in lines))
    return other


@pytest.mark.parametrize(("key", "words"), [("build", "libtorch build"), ("threads", "99 threads")])
def test_other_surroundings_are_a_cause_but_no_difference(right, tmp_path, key, words):
    def change(lines):
        lines[0][key] = {"build": "another", "threads": 99}[key]

    assert TraceComparison(right, changed(right, change)).exit_status == 0
    assert words in TraceComparison(right, changed(train(tmp_path / "wrong", "eps"), change)).text()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"steps": 4}, "right has 2 steps, from step 5"),
        ({"every": 2}, "right has the parameters in 3 steps"),
        ({"fault": "noted"}, "other has twice in 6 steps"),
    ],
)
def test_what_only_one_side_has_is_named_and_is_no_parity(right, tmp_path, options, words):
    found = TraceComparison(right, train(tmp_path / "other", **options))
    assert (found.exit_status, found.verdict[:10]) == (2, "INCOMPLETE")
    assert words in found.verdict


def with_inputs(file, *batches, loss=1.0):
    with Recorder(file, nn.ParameterList([torch.ones(1)]), []) as recorder:
        for batch in batches:
            recorder.inputs(batch)
        recorder.record(loss)
    return file


def test_inputs_are_compared_by_name_in_any_order(tmp_path):
    one, two = torch.ones(1), torch.ones(2)
    named = with_inputs(tmp_path / "a", UserDict(x=one, y=two, text=["a"]), {"x": two, "y": one})

    def against(*batches, **options):
        return TraceComparison(named, with_inputs(tmp_path / "b", *batches, **options))

    equal = against({"y": two, "x": one}, {"y": one, "x": two})
    assert (equal.divergence, equal.fields()["only_one_side_has"]) == (None, [])
    assert against({"y": two, "x": one}, {"y": two, "x": two}).divergence.what == "input y #2"
    assert against(one, two, two, one).verdict.startswith("INCOMPLETE")
    assert "under other names" in against(one, two, two, one, loss=2.0).divergence.cause
    with pytest.raises(TypeError, match=r"got a list\. Call inputs\(\*tensors\)"):
        against([one, two])


def test_a_gradient_that_only_one_side_has_is_a_difference(right):
    found = TraceComparison(
        right, changed(right, lambda lines: lines[3]["gradients"].pop("0.bias"))
    )
    assert (found.exit_status, found.divergence.what) == (1, "0.bias.grad")


def test_sampled_runs_say_so(tmp_path):
    found = TraceComparison(*(train(tmp_path / name, every=3) for name in "ab"))
    assert found.exit_status == 0
    assert "tensors after 2 steps (6 steps" in found.verdict


def test_traces_that_show_nothing_are_no_parity(right, tmp_path):
    def rename(lines):
        for line in lines[1:]:
            line["parameters"] = {f"net.{k}": v for k, v in line["parameters"].items()}

    not_finite = [train(tmp_path / name, "nan") for name in "ab"]
    no_steps = [train(tmp_path / name, steps=0) for name in "cd"]
    for pair in (not_finite, no_steps, (right, right), (right, changed(right, rename))):
        assert TraceComparison(*pair).verdict.startswith("COULD NOT RUN")


def test_a_killed_run_is_read_up_to_its_last_whole_step(right, tmp_path):
    (killed := tmp_path / "killed").write_text(right.read_text()[:-200])
    found = TraceComparison(right, killed)
    assert (found.exit_status, found.steps) == (2, 5)
    assert "killed ends in half a line" in found.verdict


def test_a_trace_reads_the_same_however_it_was_saved(right, tmp_path):
    (saved := tmp_path / "saved").write_text(f"\ufeff{right.read_text()}".replace("\n", "\r\n\r\n"))
    assert TraceComparison(right, saved).exit_status == 0


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda lines: lines.clear(), "is not a trace"),
        (lambda lines: lines[0].update(version=3), "Upgrade"),
        (lambda lines: lines.append(lines[2]), "line 9: step 1 comes after step 6"),
        (lambda lines: lines.append(lines[-1]), "line 9: step 6 comes after step 6"),
        (lambda lines: lines[2]["parameters"]["0.bias"].pop("digest"), "line 3: .*digest"),
        (lambda lines: lines[2]["inputs"]["0"].update(shape=[9] * 200_000), "length <= 64"),
        (lambda lines: lines[2]["inputs"]["0"].update(shape=[2**63]), "line 3: .*shape"),
        (lambda lines: lines[2].update(losses=[0] * 2**19), "line 3, has a list that is over"),
    ],
)
def test_a_damaged_trace_is_refused_with_its_line(right, change, words):
    with pytest.raises(CouldNotRun, match=words):
        TraceComparison(right, changed(right, change))


def test_all_nans_are_equal_and_zeros_have_their_sign(tmp_path):
    def digest_of(value):
        with Recorder(tmp_path / "trace", nn.ParameterList([torch.tensor([value])]), []):
            start = (tmp_path / "trace").read_text().splitlines()[1]  # written already
        return json.loads(start)["parameters"]["0"]["digest"]

    assert digest_of(math.nan) == digest_of(-math.nan)
    assert digest_of(0.0) != digest_of(-0.0)


def test_the_trace_in_the_manual_is_read(tmp_path):
    text = (ROOT / "docs/formats.md").read_text().partition("```json\n")[2].partition("```")[0]
    for name in "ab":
        (tmp_path / name).write_text(text)
    assert TraceComparison(tmp_path / "a", tmp_path / "b").exit_status == 0


def test_the_largest_shape_does_not_hide_a_difference(right):
    def vast(digest):
        shape = [2**63 - 1] * 64
        return lambda lines: lines[2]["inputs"]["0"].update(shape=shape, digest=digest * 16)

    one = changed(right, vast("a")).rename(right.with_name("one"))
    assert TraceComparison(one, changed(right, vast("b"))).exit_status == 1


@pytest.mark.parametrize("place", ["trace.read_line", "comparison.first_divergence"])
def test_too_little_memory_is_no_verdict(right, monkeypatch, place):
    monkeypatch.setattr(f"parity_tests.traces.{place}", Mock(side_effect=MemoryError))
    with pytest.raises(CouldNotRun, match="too little memory"):
        TraceComparison(right, changed(right, list))


@pytest.mark.long
@pytest.mark.parametrize("filling", ["losses", "tensors"])
def test_a_line_of_40_mb_under_a_cap_on_memory_is_read_or_refused(right, filling):
    def fill(lines):
        tensors = dict.fromkeys(range(300_000), lines[2]["inputs"]["0"])
        lines[2][filling] = tensors if filling == "tensors" else [1] * 13_000_000

    shutil.copy(changed(right, fill), right)
    for cap, status in ((250_000, 2), (2_000_000, 0 if filling == "tensors" else 2)):
        capped = ["sh", "-c", f'ulimit -v {cap} && exec "$@"', "sh", *AMP_PARITY]
        result = run([*capped, "compare", "right", "changed"], right.parent)
        assert (result.returncode, "Traceback" in result.stderr) == (status, False), result.stderr


@pytest.mark.long
def test_memory_is_flat(tmp_path):
    def peak(steps):
        tensor = '{"dtype":"float32","shape":[1],"digest":"0123456789abcdef","sum":1,"norm":1}'
        for name in "ab":
            with (tmp_path / name).open("w") as file:
                file.write('{"format":"amp-parity-trace","version":1}\n')
                file.writelines(
                    f'{{"step":{n},"losses":[1],"skipped":[{n % 2}],'
                    f'"parameters":{{"p":{tensor}}}}}\n'
                    for n in range(steps)
                )
        program = (
            "from pathlib import Path\n"
            "from parity_tests.traces.files import TraceComparison\n"
            f"assert TraceComparison(Path('a'), Path('b')).steps == {steps}\n"
            "print(Path('/proc/self/status').read_text())"
        )
        status = run([sys.executable, "-c", program], tmp_path, timeout=1800).stdout
        return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1])

    assert peak(1_000_000) - peak(10_000) < 4096, "kB: about 4 bytes a step"


def test_a_run_that_stopped_before_its_first_step_is_named(tmp_path):
    train(tmp_path / "whole")
    train(tmp_path / "stopped", steps=0)
    found = TraceComparison(tmp_path / "whole", tmp_path / "stopped")
    assert (found.exit_status, "stopped has no steps" in found.verdict) == (2, True)
