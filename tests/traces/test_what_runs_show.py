"""`compare` and `train` pass only what they saw, and a resumed run continues its trace."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from torch import nn

from parity_tests.cli.train import train
from parity_tests.errors import CouldNotRun
from parity_tests.traces.files import TraceComparison
from parity_tests.train.sides import Sides, kinds_of_ranks
from parity_tests.train.training import Training
from python_ref import Recorder
from python_ref.workloads.settings import Settings
from tests.support import RELEASED


class Loop:
    """`events` says what is done to it before which steps."""

    def __init__(self, **events):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        self.model.register_buffer("mean", torch.zeros(2))
        self.model.register_buffer("mask", torch.tensor([0, -math.inf]))
        self.model.bound = nn.Parameter(torch.tensor(math.inf), requires_grad=False)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
        self.scaler = torch.amp.GradScaler("cpu", 2.0**40)
        self.events, self.done = events, 0

    def run(self, file, steps=10, **options):
        with Recorder(file, self.model, [self.optimizer], self.scaler, **options) as recorder:
            while self.done < steps:
                self._step(recorder)
        return file

    def _step(self, recorder):
        self.done += 1
        now = {event for event, steps in self.events.items() if self.done in steps}
        self.optimizer.param_groups[0]["lr"] = (
            0 if "rest" in now else 0.02 if "rush" in now else 0.01
        )
        self.optimizer.zero_grad()
        self.model[0].requires_grad_("freeze" not in now)
        self.model.mean += (
            math.inf if "inf_buffer" in now else math.nan if "nan_buffer" in now else 1
        )
        self.model.mask *= -1 if "flip_mask" in now else 1
        if "grow_buffer" in now:
            self.model.mean = torch.full([3], -math.inf)
        loss = self.model(torch.ones(2)).square().sum() * (math.nan if "nan" in now else 1)
        self.scaler.scale(loss * (math.inf if "overflow" in now else 1)).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.model[1].bias.data += math.nan if "nan_weight" in now else 0
        if now & {"clear_early", "zero_early"}:
            self.optimizer.zero_grad(set_to_none="clear_early" in now)
        recorder.record(*[] if "no_loss" in now else [loss])
        if now & {"clear", "zero"}:
            self.model[0].zero_grad(set_to_none="clear" in now)
        if "clear_all" in now:
            self.optimizer.zero_grad()
        if "step_again" in now:
            self.optimizer.step()


ALL = range(1, 99)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compared(ours=None, theirs=None, **options):
    """The second run is like the first, unless it has events of its own."""
    events = {"a": ours or {}, "b": ours or {} if theirs is None else theirs}
    return TraceComparison(
        *(Loop(**each).run(Path(name), **options) for name, each in events.items())
    )


def edited(change, names="ab"):
    for file in map(Path, names):
        file.write_text("".join(change(file.read_text().splitlines(keepends=True))))
    return TraceComparison(Path("a"), Path("b"))


class Replay:
    """Stands in for a process of `train`, and answers from a trace. It stops where that ends."""

    def __init__(self, file, weight):
        self._lines, self._weight = iter(Path(file).read_text().splitlines(keepends=True)), weight

    def ask(self, method, *arguments):
        self._method = method
        if method == "export" and self._weight is None:
            raise CouldNotRun("The side has died.")
        if method == "export":
            save_file({"tensor": np.array([self._weight])}, arguments[0])

    def receive(self, patience=0):
        if self._method == "start":
            said = {"version": "2", "phases": ["loss"], "warning": ""}
            return said | {"trace": next(self._lines) + next(self._lines)}
        if self._method == "save":
            raise CouldNotRun("The disk is full.")
        if self._method != "watch":
            return 1
        if line := next(self._lines, None):
            return {"trace": line, "seconds": 1, "overflowed": False}
        raise CouldNotRun("The scaler gave up.")

    def call(self, method, *arguments):
        self.ask(method, *arguments)
        return self.receive()


class ReplayedSides(Sides):
    """Java's last rank gives trace b, on Maven's natives. All others give trace a."""

    def __init__(self, ranks=1, drift=0.0):
        self.ranks, self.on_wheel = ranks, False
        self.jobs = {side: [Replay("a", 0.0) for _ in range(ranks)] for side in kinds_of_ranks(1)}
        self.in_java = self.jobs["java"]
        self.in_java[-1] = Replay("b", drift)


def trained(steps=10, **sides):
    return Training(ReplayedSides(**sides), Settings("mlp", steps=steps)).run()


@pytest.mark.parametrize(
    ("events", "words"),
    [
        ({"nan": ALL[1:]}, "not finite in the last 9 steps"),
        ({"nan": [9, 10]}, "not finite in the last 2 steps"),
        ({"nan": ALL[1:9]}, "not finite in 8 of 10 steps"),
        ({"nan_weight": [10]}, "NaN or a new inf in 1.bias"),
        ({"nan_buffer": [2]}, "NaN or a new inf in mean"),
        ({"inf_buffer": [2]}, "NaN or a new inf in mean"),
        ({"flip_mask": [2]}, "NaN or a new inf in mask"),
        ({"overflow": ALL}, "no step was taken"),
        ({"rest": ALL}, "no weight ever moved"),
        ({"rest": ALL[4:]}, "no weight moved in the last 6 of 10 steps"),
        ({"overflow": ALL[4:]}, "no weight moved in the last 6 of 10 steps"),
        ({"clear_early": ALL}, "no finite gradient other than 0"),
        ({"zero_early": ALL}, "no finite gradient other than 0"),
    ],
)
def test_equal_runs_that_are_ruined_or_stand_still_are_no_pass(events, words):
    for found in (compared(events), trained()):
        assert (found.exit_status, words in found.verdict) == (2, True), found.verdict


@pytest.mark.parametrize(
    "events",
    [
        {},
        {"overflow": ALL[:8]},
        {"rest": ALL[:8]},
        {"rest": ALL[5:]},
        {"nan": [1, 2, 5, 6, 10]},
        {"freeze": ALL},
        {"grow_buffer": [5]},
    ],
    ids=str,
)
def test_honest_runs_pass(events):
    for found in (compared(events), trained(), compared(events, every=3)):
        assert found.exit_status == 0, found.verdict


@pytest.mark.parametrize("event", ["overflow", "rest"])
def test_a_stall_between_two_samples_is_seen(event):
    assert "no weight moved in the last 8" in compared({event: ALL[2:]}, every=10).verdict


def test_gradients_that_were_sampled_only_in_skipped_steps_show_nothing():
    assert "no finite gradient" in compared({"nan": [5, 10]}, every=5).verdict


def test_a_parameter_that_only_the_optimizer_has_is_compared():
    for name, temperature in {"a": 1.0, "b": 2.0}.items():
        (loop := Loop()).optimizer.add_param_group({"params": [torch.tensor(temperature)]})
        loop.run(Path(name))
    found = TraceComparison(Path("a"), Path("b"))
    assert (found.exit_status, "outside the model #1" in found.verdict) == (1, True)


def test_runs_that_part_after_the_last_sample_differ():
    found = compared({}, {"rush": [15]}, steps=15, every=10)
    assert (found.exit_status, found.divergence.step, found.divergence.part) == (
        1,
        15,
        "parameters",
    )
    assert "after 2 steps (15 steps, 0 with a skip)" in compared(steps=15, every=10).verdict


@pytest.mark.parametrize("clearing", ["clear", "zero", "clear_all"])
def test_gradients_that_one_loop_cleared_before_it_closed_are_only_named(clearing):
    found = compared({}, {clearing: ALL}, every=3)
    assert found.exit_status == 0
    assert "only a kept some gradients in 1 step, from step 10" in found.verdict


def test_a_last_step_without_tensors_is_no_pass():
    stepped_since = compared({"step_again": [10]}, every=3)
    compared(every=3)
    never_closed = edited(lambda lines: [lines[0].replace(':2,"', ':1,"', 1), *lines[1:-1]])
    for found in (stepped_since, never_closed):
        assert (found.exit_status, found.steps) == (2, 10)
        assert (found.verdict[:10], "has no weights" in found.verdict) == ("INCOMPLETE", True)


def without_losses(line):
    return json.dumps({k: v for k, v in json.loads(line).items() if k != "losses"}) + "\n"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda lines: [*lines[:-1], lines[-1][:99]], "a ends in half a line"),
        (lambda lines: lines[:4] + lines[7:], "both lack 3 steps, from step 3"),
        (lambda lines: lines[:1] + lines[7:], "both lack 5 steps, from step 1"),
        (lambda x: [*x[:4], without_losses(x[4]), *x[5:]], "`losses` is missing in 1 step"),
    ],
)
def test_what_both_traces_lack_is_no_pass(change, words):
    compared()
    found = edited(change)
    assert (found.exit_status, found.verdict[:10]) == (2, "INCOMPLETE")
    assert words in found.verdict


def test_an_empty_list_of_losses_is_named():
    found = compared({"no_loss": [3, 4]})
    assert (found.exit_status, "no loss was recorded in 2 steps" in found.verdict) == (0, True)
    found = compared({}, {"no_loss": [3, 4]})
    assert (found.exit_status, "only a has the losses in 2 steps" in found.verdict) == (2, True)


@pytest.mark.parametrize(
    "change",
    [
        lambda lines: lines[:4],
        lambda lines: [*lines[:4], "damaged\n"],
        lambda lines: [*lines[:4], lines[2]],
        lambda lines: [*lines[:4], lines[3].replace('"losses":[', '"losses":[1,')],
        lambda lines: [line.replace('"0.', '"x.').replace('"1.', '"y.').replace("bound", "z")
                       if index else line for index, line in enumerate(lines)],
    ],
    ids=["no common sample", "damaged", "out of order", "a false repeat", "other names"],
)  # fmt: skip
def test_a_visible_difference_wins(change):
    compared({}, {"rush": [1]}, every=5)
    found = edited(change, "b")
    assert (found.exit_status, found.divergence.step, found.divergence.what) == (1, 2, "loss")


def test_other_weights_at_the_start_win_over_no_steps():
    other = Loop()
    other.model[1].bias.data += 1
    assert TraceComparison(Loop().run(Path("a")), other.run(Path("b"), 0)).exit_status == 1


def test_a_step_without_losses_hides_no_other_difference():
    compared({}, {"freeze": [1]})
    found = edited(lambda lines: [*lines[:2], without_losses(lines[2])])
    assert (found.exit_status, found.divergence.part) == (1, "gradients")


def test_drift_on_mavens_natives_is_a_difference():
    compared({}, {"rush": [3]})
    found = trained(drift=0.029)
    assert (found.exit_status, "final weights are within 0.029" in found.verdict) == (1, True)


def test_a_difference_in_a_later_rank_is_found_and_measured():
    compared({}, {"rush": [3]})
    found = trained(ranks=2, drift=0.5).divergence
    assert (found.step, found.what) == (3, "0.weight of rank 1")
    assert found.size == "1 of 1 values, by up to 0.5"
    assert trained(drift=None).divergence.size == "its values differ"


def test_a_side_that_leaves_out_its_gradients_is_no_pass():
    compared()
    edited(lambda lines: [line.replace('"gradients"', '"others"') for line in lines], "b")
    found = trained()
    assert (found.exit_status, "only torch has the gradients" in found.verdict) == (2, True)


def test_the_command_reports_before_it_saves_and_no_trouble_hides_a_difference(monkeypatch, caplog):
    monkeypatch.setattr("parity_tests.cli.train.Sides", lambda *arguments: ReplayedSides())
    compared()
    with pytest.raises(CouldNotRun, match="The disk is full"):
        train("MLP", steps=10, json=Path("json"), html=Path("page"), checkpoint=Path("run"))
    report = json.loads(Path("json").read_text())
    released = json.loads((RELEASED.with_name("cee5bb6") / "reports/train.json").read_text())
    assert report.keys() == released.keys()
    assert report["settings"] == released["settings"] | {"workload": "mlp"}
    assert report["sides"]["java"].keys() == released["sides"]["java"].keys()
    assert Path("page").read_text().count("<img ") == 2
    compared({}, {"rush": [3]})
    assert train("mlp", steps=10, checkpoint=Path("run")) == 1
    assert train("mlp", steps=20, save=Path("saved")) == 1
    assert not list(Path().glob("saved/*"))
    assert ("The disk is full" in caplog.text, "Nothing was saved" in caplog.text) == (True, True)


def test_train_says_that_our_workloads_have_no_detail(monkeypatch, capsys):
    monkeypatch.setattr("parity_tests.cli.train.Sides", lambda *arguments: ReplayedSides())
    compared({}, {"freeze": [3]})
    assert train("mlp", steps=10) == 1
    assert "written by hand in Java, so they have no detail" in capsys.readouterr().out


def test_a_side_that_stops_hides_no_difference():
    compared()
    with pytest.raises(CouldNotRun, match=r"stopped in step 11\. The scaler gave up"):
        trained(steps=20)
    compared({}, {"rush": [3]})
    found = trained(steps=20)
    assert (found.exit_status, "a side stopped in step 11" in found.text()) == (1, True)


@pytest.mark.parametrize("every", [1, 4])
@pytest.mark.parametrize("ending", ["clean", "went on", "killed", "no newline", "edited"])
def test_a_resumed_run_continues_its_trace(every, ending):
    (loop := Loop()).run(file := Path("resumed"), 5, every=every)
    text = (Loop().run(file, 9, every=every) if ending == "went on" else file).read_text()
    endings = {
        "killed": text + '{"step":6,"sca',
        "no newline": text.rstrip(),
        "edited": "\ufeff" + text.replace("\n", "\r\n\r\n"),
    }
    file.write_text(endings.get(ending, text))
    loop.run(file, every=every, step=5)
    loop.optimizer.zero_grad()
    loop.run(file, every=every, step=10)  # started again when it had ended
    assert file.read_text() == Loop().run(Path("whole"), every=every).read_text()


def test_runs_that_resumed_into_new_files_say_so():
    for name in "ab":
        (loop := Loop()).run(Path("before"), 5)
        loop.run(Path(name), step=5)
    found = TraceComparison(Path("a"), Path("b"))
    assert (found.exit_status, "resumed after step 5" in found.verdict) == (0, True)
    assert (
        "has 6 steps, from step 0" in TraceComparison(Path("a"), Loop().run(Path("whole"))).verdict
    )


def test_a_trace_that_ends_before_the_resume_keeps_its_steps():
    for name in "ab":
        (loop := Loop()).run(Path(name), 3)
        loop.run(Path("elsewhere"), 6, step=3)
        loop.run(Path(name), step=6)
    found = TraceComparison(Path("a"), Path("b"))
    assert (found.exit_status, "both lack 2 steps, from step 4" in found.verdict) == (2, True)


def test_a_recorder_that_refuses_leaves_the_file_as_it_was():
    loop = Loop()
    trace = Loop().run(Path("trace"))
    Path("data.jsonl").write_text('{"text":"amp-parity-trace"}\n')
    Path("damaged").write_text(trace.read_text().replace('"step":2,', '"step":2,,'))
    before = {file: file.read_bytes() for file in Path().iterdir()}
    for file, scaler, step, words in (
        ("data.jsonl", None, 0, "is not a trace"),
        ("data.jsonl", None, 5, "is not a trace"),
        ("trace", None, 5, "another run's trace"),
        ("damaged", None, 5, "damaged in line 4"),
        ("trace", "no scaler", 0, "get_scale"),
    ):
        with pytest.raises((OSError, AttributeError), match=words):
            Recorder(file, loop.model, [loop.optimizer], scaler, step=step)
    assert {file: file.read_bytes() for file in Path().iterdir()} == before
