"""A step that is recorded in detail names the first operator that differs, and changes nothing."""

import inspect
import json
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from parity_tests.cli.compare import compare
from parity_tests.traces.files import TraceComparison
from python_ref import Recorder
from python_ref._operators import is_watched


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()  # reversal

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Block(nn.Module):
    def __init__(self, faults):
        super().__init__()
        self.up, self.down, self.faults = nn.Linear(4, 8), nn.Linear(8, 4), faults

    def forward(self, x):
        faults = self.faults
        if "harmless" in faults:
            x = x.flatten().clone().view(x.shape) * torch.tensor(1.0)
            torch.empty(9)[1:].abs()
            x.sum().item()
        y = self.up(x.detach() if "detach" in faults else x)  # up
        y = Reversal.apply(y) if "reversal" in faults else y
        y = functional.gelu(y.float(), approximate="tanh" if "tanh" in faults else "none")  # gelu
        if "hook" in faults and y.requires_grad:
            y.register_hook(lambda gradient: gradient * 2)
        y = y.sin() if "further" in faults else y  # further
        y = y.relu_() if "relu" in faults else y.sigmoid_()  # in place
        y = functional.dropout(y, 0.1)
        return x + self.down(y)


class Model(nn.Module):
    def __init__(self, faults):
        super().__init__()
        self.blocks, self.faults = nn.ModuleList([Block(()), Block(faults), Block(())]), faults

    def forward(self, x):
        for block in self.blocks:
            if {"checkpoint", "reentrant"} & set(self.faults) and x.requires_grad:
                x = checkpoint(block, x, use_reentrant="reentrant" in self.faults)
            else:
                x = block(x)
        return x


def train(file, *faults, detail=1, batches=1, model=None):
    torch.manual_seed(0)
    model = model or Model(faults)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Recorder(file, model, [optimizer]) as recorder:
        if detail:
            recorder.detail(detail)
        for step in torch.randn(2, batches, 6, 4):
            optimizer.zero_grad()
            if "evaluation" in faults:
                with torch.no_grad(), torch.random.fork_rng():
                    model(step[0] + 1)
            for batch in step:
                with torch.autocast("cpu", torch.bfloat16):
                    loss = model(batch + ("input" in faults)).square().mean()
                (loss * (1 + ("factor" in faults))).backward()
            if "clip" in faults:
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            recorder.record(loss + ("loss" in faults))
    return file


def line_of(mark):
    lines = inspect.getsource(inspect.getmodule(Block)).splitlines()
    (number,) = (n for n, text in enumerate(lines, 1) if text.endswith(f"  # {mark}"))
    return f"test_operators.py:{number}"


@pytest.fixture(scope="module")
def right(tmp_path_factory):
    return train(tmp_path_factory.mktemp("traces") / "right")


@pytest.fixture
def wrong(tmp_path):
    return tmp_path / "wrong"


@pytest.mark.parametrize("noise", [(), ("harmless", "evaluation", "checkpoint")], ids=len)
@pytest.mark.parametrize(
    ("fault", "name", "module", "mark", "direction"),
    [
        ("tanh", "gelu", "blocks.1 (Block)", "gelu", "forward"),
        ("further", "sin", "blocks.1 (Block)", "further", "forward"),
        ("relu", "relu_", "blocks.1 (Block)", "in place", "forward"),
        ("reversal", "clone", "blocks.1 (Block)", "reversal", "backward"),
        ("hook", "gelu", "blocks.1 (Block)", "gelu", "backward"),
        ("detach", "detach", "blocks.1 (Block)", "up", "backward"),
    ],
)
def test_the_operator_is_named(right, wrong, noise, fault, name, module, mark, direction):
    found = TraceComparison(right, train(wrong, fault, *noise)).divergence
    operator = found.operator
    named = operator.name, operator.module, operator.line, operator.direction
    assert named == (f"aten::{name}", module, line_of(mark), direction), found.detail
    assert "clip" not in found.cause


def test_a_reentrant_checkpoint_is_named_as_a_whole(right, wrong):
    found = TraceComparison(right, train(wrong, "hook", "reentrant")).divergence
    assert (found.operator.module, "CheckpointFunction" in found.detail) == (
        "blocks.1 (Block)",
        True,
    )


def test_a_further_operator_in_the_first_run_is_named_too(right, wrong):
    operator = TraceComparison(train(wrong, "further"), right).divergence.operator
    assert (operator.name, operator.run) == ("aten::sin", str(wrong))


@pytest.mark.parametrize(("fault", "name"), [("tanh", "aten::gelu"), ("reversal", "aten::clone")])
def test_a_step_may_have_several_batches(tmp_path, wrong, fault, name):
    found = TraceComparison(train(tmp_path / "right", batches=2), train(wrong, fault, batches=2))
    assert found.divergence.operator.name == name


def test_the_text_the_json_and_the_page_have_it(right, wrong, tmp_path, capsys):
    assert compare(right, train(wrong, "tanh"), json=tmp_path / "json", html=tmp_path / "page") == 1
    words = f"in the forward pass: aten::gelu in blocks.1 (Block), at {line_of('gelu')}."
    assert words in capsys.readouterr().out
    assert words in (tmp_path / "page").read_text()
    stored = json.loads((tmp_path / "json").read_text())["divergence"]["operator"]
    assert (stored["name"], stored["direction"]) == ("aten::gelu", "forward")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("loss", "No operator in the model's forward pass gives another result"),
        ("factor", "the gradient that comes into the model differs"),
        ("clip", "The forward and backward passes are equal"),
    ],
)
def test_no_operator_is_blamed_for_what_happens_outside_the_model(right, wrong, fault, words):
    found = TraceComparison(right, train(wrong, fault, "harmless", "reentrant")).divergence
    assert (found.operator, words in found.detail) == (None, True), found.detail


def test_an_input_that_differs_is_not_blamed_on_its_operator(right, wrong):
    assert "differs already" in TraceComparison(right, train(wrong, "input")).divergence.detail


def test_a_step_without_detail_says_how_to_record_it(right, wrong):
    text = TraceComparison(right, train(wrong, "tanh", detail=2)).text()
    assert f"call recorder.detail(1) before the loop, and record {wrong} again." in text


@pytest.mark.parametrize("damage", ["7", '{"operators":[{}]}', '{"missing":"it is so"}', "{}"])
def test_the_detail_never_changes_a_verdict(right, wrong, damage):
    for faults, status in (((), 0), (("hook",), 1)):
        header, start, step, last = train(wrong, *faults).read_text().splitlines()
        step = json.dumps(json.loads(step) | {"detail": json.loads(damage)})
        wrong.write_text("\n".join([header, start, step, last, ""]))
        assert TraceComparison(right, wrong).exit_status == status


def test_the_detail_changes_no_bit(right, wrong):
    assert TraceComparison(right, train(wrong, detail=None)).exit_status == 0
    assert ('"detail"' in right.read_text(), '"detail"' in wrong.read_text()) == (True, False)


@pytest.mark.parametrize("ending", ["recorded", "an error", "an interrupt"])
def test_no_hook_and_no_tensor_is_left(wrong, ending):
    def traces_left():
        modules = torch.nn.modules.module
        hooks = modules._global_forward_hooks, modules._global_forward_pre_hooks
        return [is_watched(), *map(bool, hooks), bool(model.blocks[0].up.weight._backward_hooks)]

    def look(block, inputs):
        during.extend(traces_left())
        seen.append(weakref.ref(inputs[0]))
        if ending != "recorded":
            raise ValueError if ending == "an error" else KeyboardInterrupt

    model, during, seen = Model(()), [], []
    model.blocks[1].register_forward_pre_hook(look)
    with pytest.raises((ValueError, KeyboardInterrupt)) if "an" in ending else torch.enable_grad():
        train(wrong, model=model)
    assert (during[:4], traces_left()) == ([True] * 4, [False] * 4)
    assert ending != "recorded" or seen[0]() is None


def test_a_step_with_too_many_operators_stays_readable(right, wrong, monkeypatch):
    monkeypatch.setattr("python_ref._detail._MOST_BYTES", 1000)
    assert "has too many operators" in TraceComparison(right, train(wrong, "tanh")).text()


def test_there_is_no_step_0(wrong):
    with pytest.raises(ValueError, match="Steps count from 1"):
        train(wrong, detail=-1)


@pytest.mark.long
def test_a_compiled_model_has_no_detail_and_says_so(right, wrong):
    torch.manual_seed(0)
    (model := Model(("tanh",))).compile(backend="eager")
    assert "its model is compiled" in train(wrong, model=model).read_text()
