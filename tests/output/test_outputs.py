"""Nothing of a user's is lost: an output replaces only our own earlier one of the same kind."""

import inspect
import os
import shutil
import stat
import sys
import typing
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from torch import nn

from parity_tests import Case, KnownFailures, cli
from parity_tests.cases import CASES
from parity_tests.cli import app
from parity_tests.errors import CouldNotRun
from parity_tests.output.report import BaseReport
from parity_tests.ports.replay import write_replays
from python_ref import Recorder
from python_ref.checkpoint import Checkpoint, CheckpointError, Progress, load_weights, save_weights
from tests.support import ROOT

KEPT = ROOT / "tests/released"
REPORTS = KEPT / "cee5bb6/reports"
OURS = {
    "checkpoint": (KEPT / "cee5bb6/checkpoints/java.safetensors").read_bytes(),
    "weights": (KEPT / "cee5bb6/weights/java.safetensors").read_bytes(),
    "model": (KEPT / "version-1/model.safetensors").read_bytes(),
    "trace": (KEPT / "version-1/trace.jsonl").read_bytes(),
    "known": (KEPT / "cee5bb6/known/floor-at-1.txt").read_bytes(),
    "replay": (KEPT / "2e677df/replays/scale-has-no-floor.json").read_bytes(),
    "vectors": next(ROOT.glob("java/testkit/src/main/resources/**/memory.json")).read_bytes(),
    "junit": (REPORTS / "check.xml").read_bytes(),
    "bench.json": b'{"format": "amp-parity-bench", "version": 1}',
    **{report.name: report.read_bytes() for report in REPORTS.glob("*.json")},
    **{
        f"{command}.html": BaseReport.as_page(
            SimpleNamespace(command=command, template="page.html", verdict="PARITY")
        )
        for command in ("check", "train", "compare", "bench", "loop")
    },
}
# Each has our name in it, since a word must not decide.
FOREIGN = {
    "notes": b"todo: try amp-parity\n",
    "json": b'{"name": "amp-parity-report", "about": {"format": "amp-parity-report"}}',
    "data set": b'{"text": "amp-parity-trace"}\n{"text": "more"}\n',
    "html": b"<!doctype html>\n<title>amp-parity: PARITY</title>",
    "junit": b'<testsuites><testsuite name="mine">amp-parity</testsuite></testsuites>',
    "pretrained": safetensors.torch.save({"amp-parity": torch.ones(1)}, {"format": "pt"}),
}

# Each output of the command line: its kind, and the arguments that send it to the file OUT.
COMMANDS = {
    **{
        f"{command} {form}": (f"{command}.{form}", f"{command} {arguments} --{form} OUT")
        for command, arguments, forms in [
            ("check", "", ["json", "html"]),
            ("train", "mlp", ["json", "html"]),
            ("compare", "a b", ["json", "html"]),
            ("bench", "--only checks", ["json", "html"]),
            ("loop", "m:f", ["json", "html"]),
        ]
        for form in forms
    },
    "check junit": ("junit", "check --junit OUT"),
    "loop junit": ("junit", "loop --junit OUT m:f"),
    "check write_known_failures": ("known", "check --write-known-failures OUT"),
    "train checkpoint": ("checkpoint", "train mlp --checkpoint OUT"),
    "train save": ("weights", "train mlp --save ."),
    "convert target": ("checkpoint", "convert in.pth OUT"),
    "export out": ("model", "export m:f OUT"),
    "vectors folder": ("vectors", "vectors ."),
}
NAME_IN_ITS_FOLDER = {"train save": "java.safetensors", "vectors folder": "scaler.json"}
# Each input: its kind, and the arguments that make the file IN this input.
INPUTS = {
    "check known_failures": ("known", "check --known-failures IN"),
    "train resume": ("checkpoint", "train mlp --resume IN"),
    "train weights": ("weights", "train mlp --weights IN"),
    "compare first": ("trace", "compare IN b"),
    "compare second": ("trace", "compare a IN"),
    "convert source": ("checkpoint", "convert IN"),
    "replay file": ("replay", "replay IN"),
}
# These two exist to bring their input up to date, and keep what is in it.
UPDATES = {
    ("check write_known_failures", "check known_failures"),
    ("train checkpoint", "train resume"),
}


def write_a_replay(file):
    """A check goes on without its replay file, and so the refusal is only printed."""
    before = file.read_bytes()
    fault = SimpleNamespace(program=CASES["defaults"].program, replay_file=file)
    write_replays(SimpleNamespace(faults=[fault]))
    if file.read_bytes() == before:
        raise CouldNotRun("It would be lost.")


FUNCTIONS = {
    "checkpoint": lambda file: Checkpoint(nn.Linear(1, 1), []).save(file, Progress()),
    "weights": lambda file: save_weights(file, nn.Linear(1, 1)),
    "trace": lambda file: Recorder(file, nn.Linear(1, 1), []).close(),
    "known": KnownFailures().write,
    "replay": write_a_replay,
}


class WorkHasStarted(BaseException):
    pass


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command line up to the start of its work, and gives its complaint."""

    def start(*arguments, **options):
        raise WorkHasStarted

    def command(line):
        monkeypatch.setattr(sys, "argv", ["amp-parity", *line.split()])
        with pytest.raises(SystemExit, match="2"):
            cli.main()
        return capsys.readouterr().err

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("parity_tests.cli.outputs.outlive_the_reader", lambda: None)
    monkeypatch.setattr("subprocess.Popen", start)
    for work in ("compare.TraceComparison", "vectors.children_of"):
        monkeypatch.setattr(f"parity_tests.cli.{work}", start)
    return command


def others_than(kind):
    return [*FOREIGN.values(), *(content for name, content in OURS.items() if name != kind)]


def test_these_tables_have_every_file_that_a_command_can_be_given():
    def has_a_path(hint):
        return hint is Path or any(map(has_a_path, typing.get_args(hint)))

    found = {
        f"{name} {parameter}"
        for name, function in inspect.getmembers(app, inspect.isfunction)
        for parameter, hint in typing.get_type_hints(function).items()
        if has_a_path(hint)
    }
    assert found == {*COMMANDS, *INPUTS}


@pytest.mark.parametrize("output", COMMANDS)
def test_a_command_refuses_a_foreign_file_another_kind_and_an_input(command, output):
    (kind, line), file = COMMANDS[output], Path(NAME_IN_ITS_FOLDER.get(output, "OUT"))
    for content in others_than(kind):
        file.write_bytes(content)
        assert "Choose another path" in command(line)
        assert file.read_bytes() == content
    Path("IN").symlink_to(file)
    for given, (its_kind, start) in INPUTS.items():
        if given.split()[0] == line.split()[0] and (output, given) not in UPDATES:
            ending = line.split()[-1 if output == "convert target" else -2 :]
            for content in {OURS[its_kind], OURS[kind]}:
                file.write_bytes(content)
                complaint = command(" ".join([start, *ending]))
                assert file.read_bytes() == content
                assert "is an input" in complaint or content != OURS[its_kind]
    assert {path.name for path in Path().iterdir()} == {"IN", file.name}
    file.write_bytes(OURS[kind])
    with pytest.raises(WorkHasStarted):  # the control: its own kind may be replaced
        command(line)


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_a_function_refuses_a_foreign_file_and_another_kind(tmp_path, kind):
    file = tmp_path / "file"
    for content in others_than(kind):
        file.write_bytes(content)
        with pytest.raises((CheckpointError, CouldNotRun, OSError), match="would be lost"):
            FUNCTIONS[kind](file)
        assert (file.read_bytes(), list(tmp_path.iterdir())) == (content, [file])
    file.write_bytes(OURS[kind])
    FUNCTIONS[kind](file)
    assert file.read_bytes() != OURS[kind]


@pytest.mark.parametrize("kind", ["checkpoint", "weights", "trace", "known"])
def test_a_path_through_a_missing_folder_is_checked_where_it_ends(tmp_path, kind):
    (file := tmp_path / "file").write_bytes(FOREIGN["notes"])
    with pytest.raises((CheckpointError, CouldNotRun, OSError), match="would be lost"):
        FUNCTIONS[kind](tmp_path / "new/../file")
    assert file.read_bytes() == FOREIGN["notes"]


def test_two_outputs_cannot_share_a_path(command):
    assert "named for two outputs" in command("check --json OUT --html ./OUT")


def test_a_refused_run_removes_our_old_verdict_and_no_other_file(command):
    for content, is_kept in [(OURS["junit"], False), (FOREIGN["junit"], True)]:
        Path("OUT").write_bytes(content)
        command("check --junit OUT --no-such-flag")
        assert Path("OUT").exists() == is_kept


def test_a_page_of_the_first_release_is_replaced(command):
    shutil.copy(REPORTS / "check.html", "OUT")
    with pytest.raises(WorkHasStarted):
        command("check --html OUT")


@pytest.mark.parametrize(
    "name",
    [
        "Größe: 1/2",
        *(pytest.param(it, marks=pytest.mark.long) for it in ("Floor", "my floor", "version")),
    ],
)
def test_a_case_of_any_name_can_be_pinned(plant, tmp_path, name):
    cases = [Case(name, CASES["scale-has-no-floor"].program)]
    report = plant("floor at 1", cases=cases)
    assert report.exit_status == 1
    report.pinned.write(file := tmp_path / "known.txt")
    plant("floor at 1", cases=cases, known=file).require_parity()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("part", ["weight", "buffer", "optimizer"])
def test_a_spoilt_run_never_replaces_a_good_save(tmp_path, part, value):
    model = nn.BatchNorm1d(1)
    model.register_buffer("mask", torch.tensor(-torch.inf))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(2, 1)).sum().backward()
    optimizer.step()
    saves = {"run": lambda file: Checkpoint(model, [optimizer]).save(file, Progress())}
    if part != "optimizer":
        saves["weights"] = lambda file: save_weights(file, model)
    with warnings.catch_warnings(action="error"):  # the mask is by design, both times
        for name in [*saves] * 2:
            saves[name](tmp_path / name)
    state = optimizer.state[model.weight]["exp_avg"]
    tensors = {"weight": model.weight, "buffer": model.running_var, "optimizer": state}
    tensors[part].detach().fill_(value)
    for name, save in saves.items():
        good = (tmp_path / name).read_bytes()
        with pytest.raises(CheckpointError, match=r"kept as it was.*(weight|running_var|exp_avg)"):
            save(tmp_path / name)
        assert (tmp_path / name).read_bytes() == good


@pytest.mark.parametrize("wrapper", ["module", "_orig_mod"])
def test_a_wrapper_does_not_make_inf_look_like_another_models_mask(tmp_path, wrapper):
    save_weights(file := tmp_path / "weights", model := nn.Linear(1, 1))
    nn.init.constant_(model.bias, -torch.inf)
    with pytest.raises(CheckpointError, match="kept as it was"):
        save_weights(file, nn.ModuleDict({wrapper: model}))
    save_weights(file, nn.ModuleDict({"another": model}))


def test_a_spoilt_run_can_be_saved_elsewhere_and_hears_of_it(tmp_path):
    nn.init.constant_((model := nn.Linear(1, 1)).bias, torch.nan)
    with pytest.warns(UserWarning, match="saved with NaN in bias"):
        save_weights(tmp_path / "new", model)
    load_weights(tmp_path / "new", loaded := nn.Linear(1, 1))
    assert loaded.bias.isnan()


def test_a_link_and_a_mode_are_kept(tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / "link").symlink_to(real)
    save_weights(link, nn.Linear(1, 1))
    assert (link.is_symlink(), stat.S_IMODE(real.stat().st_mode)) == (True, 0o600)
    assert set(safetensors.torch.load_file(real)) == {"weight", "bias"}


def test_a_save_sends_no_signal(tmp_path, monkeypatch):
    """On Windows, signal 0 is Ctrl-C. psutil knows a way for each system."""
    monkeypatch.setattr(os, "kill", lambda *arguments: pytest.fail("A signal was sent."))
    monkeypatch.setattr("psutil.pid_exists", lambda pid: pid != 12345)
    (tmp_path / "run.12345.partial").touch()
    save_weights(tmp_path / "run", nn.Linear(1, 1))
    assert [file.name for file in tmp_path.iterdir()] == ["run"]
