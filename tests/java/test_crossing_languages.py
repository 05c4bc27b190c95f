"""A run that goes from Python to Java and back is the run that never stopped, or is refused."""

import re
import shutil
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler

import python_ref
from parity_tests.processes.natives import wheel_libtorch
from python_ref.checkpoint import Checkpoint, CheckpointError, Progress, save_weights
from python_ref.workloads.settings import Settings
from python_ref.workloads.trainer import Trainer
from tests.export.models.small import given
from tests.support import RELEASED, ROOT, amp_parity, java_command, run

IN_PYTHON, IN_JAVA, STEPS = 3, 4, 9
DECAY = 0.9


class Counting(nn.Module):
    """Its count is extra state, which only Python has."""

    def __init__(self, dtype):
        super().__init__()
        self.a, self.b = map(nn.Parameter, torch.randn(2, 50).to(dtype))
        self.count = 0

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, state):
        self.count = state


@dataclass
class Crossing:
    kind: str = "Adam"
    options: dict = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    scheduler: object = None
    is_reversed: bool = False
    java_kind: str = ""
    java_steps: int = IN_JAVA


class Run:
    def __init__(self, crossing, seed=0):
        torch.manual_seed(seed)
        self.model = model = Counting(crossing.dtype)
        self.outside = torch.randn_like(model.a).requires_grad_()
        weights = [model.b, model.a] if crossing.is_reversed else [model.a, model.b]
        kind = getattr(torch.optim, crossing.kind)
        self.optimizer = kind([*weights, self.outside], **{"lr": 0.01} | crossing.options)
        self.schedulers = [crossing.scheduler(self.optimizer)] if crossing.scheduler else []
        self.scaler = python_ref.GradScaler("cpu", 2.0 ** (seed + 3))
        self.checkpoint = Checkpoint(model, [self.optimizer], self.scaler, self.schedulers)

    def train(self, steps):
        a, b = self.model.a, self.model.b
        for _ in range(steps):
            self.optimizer.zero_grad()
            ((a * torch.randn_like(a) + b) * self.outside).square().sum().backward()
            self.optimizer.step()
            for scheduler in self.schedulers:
                scheduler.step()
        return [tensor.tolist() for tensor in (a, b, self.outside)]


def betas(first, second):
    return {"betas": (torch.tensor(0.8, dtype=first), torch.tensor(0.99, dtype=second))}


def one_cycle(steps):
    return partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=steps, anneal_strategy="linear")


F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
EXACT = {
    "Adam": Crossing(
        "Adam", {"betas": (0.7, 0.9), "eps": 1e-3, "weight_decay": 1, "amsgrad": True}
    ),
    "AdamW": Crossing("AdamW", {"weight_decay": 0.3}, BF16),
    "SGD": Crossing("SGD", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    "RMSprop": Crossing("RMSprop", {"alpha": 0.8, "centered": True, "momentum": 0.5}),
    "fused": Crossing(options={"fused": True, **betas(F32, F32)}, java_kind="fused"),
    "foreach Adam": Crossing("AdamW", {"foreach": True, "amsgrad": True}),
    "foreach SGD": Crossing("SGD", {"foreach": True, "momentum": 0.8, "nesterov": True}),
    "foreach RMSprop": Crossing("RMSprop", {"foreach": True, "centered": True}, F64),
} | {
    f"betas of {first} and {second} for {dtype}": Crossing("Adam", betas(first, second), dtype)
    for first, second in ((F32, F32), (F64, F64), (BF16, F16))
    for dtype in (BF16, F32, F64)
}
REFUSED = {
    "was a torch.optim.SGD, not a torch.optim.Adam": Crossing("SGD", java_kind="Adam"),
    "was a torch.optim.AdamW, not a torch.optim.Adam": Crossing("AdamW", java_kind="Adam"),
    "another order: b where this one has a": Crossing(is_reversed=True),
    "maximize=True": Crossing(options={"maximize": True}),
    "fused=True": Crossing("SGD", {"fused": True}),
    "foreach=True": Crossing(options={"foreach": True}, dtype=BF16),
    "as its lr": Crossing(options={"lr": torch.tensor(0.01)}),
    "as its eps": Crossing(options={"eps": torch.tensor(0.01)}),
}
SCHEDULED = {
    "passing": Crossing(options=betas(F32, F32), scheduler=one_cycle(STEPS), java_steps=0),
    "ended": Crossing(scheduler=one_cycle(IN_PYTHON), java_steps=0),
    "decaying": Crossing(scheduler=partial(lr_scheduler.ExponentialLR, gamma=DECAY)),
}
CROSSINGS = EXACT | REFUSED | SCHEDULED


def resume_in_java(folder, jobs):
    command = [*java_command(ROOT / "tests/java/Resumer.java"), wheel_libtorch(), *jobs]
    result = run(command, folder)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The file that Python saved for each crossing. One JVM has tried to resume them all."""
    folder, files, jobs = tmp_path_factory.mktemp("crossings"), {}, []
    for number, (name, crossing) in enumerate(CROSSINGS.items()):
        files[name] = folder / str(number)
        (first := Run(crossing)).train(IN_PYTHON)
        first.model.count = 7
        first.checkpoint.save(files[name], Progress(IN_PYTHON))
        kind, decay = crossing.java_kind or crossing.kind, DECAY if crossing.scheduler else 1
        jobs.append(f"{number},{kind},{crossing.java_steps},{decay}")
    again = files["decaying"].with_suffix(".out").name
    resume_in_java(folder, [*jobs, f"{again},Adam,0,1"])
    return files


def assert_ends_as_if_unbroken(crossing, file, **how):
    ending = (whole := Run(crossing)).train(STEPS)
    last = Run(crossing, seed=1)
    step = last.checkpoint.load(file, **how).step
    assert step == IN_PYTHON + crossing.java_steps
    assert last.train(STEPS - step) == ending
    ours, theirs = (each.optimizer.state_dict()["param_groups"] for each in (last, whole))
    assert ours == theirs
    assert (last.model.count, last.scaler.get_scale()) == (7, 8), "Java has no use for these two"


@pytest.mark.parametrize("name", EXACT)
def test_java_takes_over_the_options_and_hands_them_back(files, name):
    assert_ends_as_if_unbroken(EXACT[name], files[name].with_suffix(".out"))


def test_betas_as_numbers_would_have_other_bits():
    """This is the control of those that are tensors."""
    tensors = betas(F32, F32)
    numbers = {"betas": tuple(map(float, tensors["betas"]))}
    assert Run(Crossing(options=tensors)).train(STEPS) != Run(Crossing(options=numbers)).train(
        STEPS
    )


@pytest.mark.parametrize("words", REFUSED)
def test_what_java_cannot_follow_is_refused_with_the_difference(files, words):
    assert not files[words].with_suffix(".out").exists()
    assert words in files[words].with_suffix(".refused").read_text()


def test_a_scheduler_passes_through_java_untouched(files):
    assert_ends_as_if_unbroken(SCHEDULED["passing"], files["passing"].with_suffix(".out"))


def test_a_schedule_that_has_ended_below_zero_loses_no_tensor(files):
    before, after = load_file(files["ended"]), load_file(files["ended"].with_suffix(".out"))
    assert before["optimizer.0.group.0.lr"] < 0
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize("suffix", [".out", ".out.out"], ids=["trained", "and saved again"])
def test_a_scheduler_that_java_has_overtaken_is_refused_or_replayed(files, suffix):
    file = files["decaying"].with_suffix(suffix)
    with pytest.raises(CheckpointError, match="Java has trained on"):
        Run(SCHEDULED["decaying"]).checkpoint.load(file)
    with pytest.raises(CheckpointError, match=r"the schedulers were torch\.optim\.ExponentialLR"):
        Run(SCHEDULED["passing"]).checkpoint.load(file, replay_schedulers=True)
    assert_ends_as_if_unbroken(SCHEDULED["decaying"], file, replay_schedulers=True)


@pytest.mark.parametrize(
    ("other", "words"),
    [(Crossing("SGD"), "was a torch.optim.Adam"), (Crossing(is_reversed=True), "another order")],
)
def test_python_refuses_javas_file_for_another_run(files, other, words):
    with pytest.raises(CheckpointError, match=words):
        Run(other).checkpoint.load(files["Adam"].with_suffix(".out"))


@pytest.mark.long
def test_a_rank_that_has_not_joined_yet_is_known_by_its_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        Run(Crossing()).checkpoint.save(tmp_path / rank, Progress())
    resume_in_java(tmp_path, ["0,Adam,0,1", "1,Adam,0,1"])
    assert "the random state of rank 1" in (tmp_path / "0.refused").read_text()
    Run(Crossing()).checkpoint.load(tmp_path / "1.out")
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(CheckpointError, match="the random state of rank 0"):
        Run(Crossing()).checkpoint.load(tmp_path / "1.out")


def test_the_java_command_replaces_only_a_checkpoint_that_is_not_its_weights(tmp_path):
    def train(*arguments):
        common = ["optimizers", "--precision=fp16", "--steps=11"]
        return run([*java_command(), *common, *arguments], tmp_path)

    shutil.copy(RELEASED / "checkpoints/reference.safetensors", tmp_path / "run")
    save_weights(tmp_path / "weights", nn.Linear(1, 1))
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for arguments, words in {
        ("--checkpoint=weights",): "is not a checkpoint",
        ("--weights=run", "--checkpoint=./run"): "is the input of --weights",
    }.items():
        refused = train(*arguments)
        assert (refused.returncode, refused.stdout, words in refused.stderr) == (2, "", True)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    resumed = train("--resume=run", "--checkpoint=run")
    assert re.findall(r"^step (\d+)", resumed.stdout, re.M) == ["11"], resumed.stderr
    assert load_file(tmp_path / "run")["progress.step"] == 11


def test_a_workload_resumes_only_with_the_flags_that_saved_it(tmp_path):
    settings = Settings("mlp", "bf16", accumulate=2, clip=0.12345675, dropout=1e-4)
    Trainer(settings, python_ref).save(file := str(tmp_path / "run"))
    with pytest.raises(CheckpointError) as refusal:
        Trainer(Settings("mlp", "fp32", resume=file), python_ref)
    java = [*java_command(), "mlp", "--steps=1", "--resume=run"]
    for complaint in (str(refusal.value), run([*java, "--precision=fp32"], tmp_path).stderr):
        for name in ("precision", "accumulate", "clip", "dropout"):
            assert f"{name} is {settings.labels[name]}, not" in complaint
    flags = ["--precision=bf16", "--accumulate=2", "--clip=0.12345675", "--dropout=1e-4"]
    assert run([*java, *flags], tmp_path).returncode == 0


def with_tensor_betas_and_one_cycle():
    """The schedule makes the first beta a number, which ends above 1. The rate ends below 0."""
    model, optimizer, batches = given(nn.Linear(4, 4), [4], **betas(F32, F32))
    return model, optimizer, batches, one_cycle(6)(optimizer, max_momentum=0.99)


@pytest.mark.long
def test_train_follows_tensor_betas_and_a_linear_cycle_to_its_end():
    target = f"{__name__}:with_tensor_betas_and_one_cycle"
    result = amp_parity("train", target, "--steps=6", "--precision=fp32", cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
