"""A resumed Python run is the run that never stopped, or else the save or the load is refused."""

import inspect
import os
import stat
import warnings

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

import python_ref
from python_ref.checkpoint import Checkpoint, CheckpointError, Progress, load_weights, save_weights

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step|.*epoch parameter")
STEPS = 6
OPTIMIZERS = {
    name: kind
    for name, kind in vars(torch.optim).items()
    if inspect.isclass(kind) and kind is not torch.optim.Optimizer
}
SCHEDULERS = {
    "none": lambda optimizer: None,
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.7),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 7),
    "restarts": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2, 2),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1.3)),
    "milestones": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [1, 4]),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=1),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(
        optimizer, 0.02, 9, cycle_momentum=not {"momentum", "betas"}.isdisjoint(optimizer.defaults)
    ),
    "sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, 0.3), lr_scheduler.ExponentialLR(optimizer, 0.9)],
        [3],
    ),
}


class Run:
    def __init__(
        self, seed, optimizer="Adam", scheduler="none", dtype=torch.float32,
        layout=torch.contiguous_format, **options,
    ):  # fmt: skip
        torch.manual_seed(seed)
        if optimizer == "SparseAdam":
            self.model, self.draw = nn.Embedding(5, 2, sparse=True), lambda: torch.randint(5, (3,))
        elif optimizer == "Muon":  # which takes only matrices
            self.model, self.draw = nn.Linear(3, 2, False), lambda: torch.randn(2, 3, dtype=dtype)
        else:
            self.model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Dropout(0.2))
            self.model.to(memory_format=layout)
            self.draw = lambda: torch.randn(2, 2, 3, 3, dtype=dtype)
        self.model.to(dtype)
        taken = inspect.signature(OPTIMIZERS[optimizer]).parameters
        options = {"lr": 0.01, "momentum": 0.9, "max_iter": 2} | options
        self.optimizer = OPTIMIZERS[optimizer](
            self.model.parameters(), **{key: options[key] for key in options.keys() & taken}
        )
        self.schedulers = list(filter(None, [SCHEDULERS[scheduler](self.optimizer)]))

    def checkpoint(self):
        scaler = python_ref.GradScaler("cpu", enabled=False)
        return Checkpoint(self.model, [self.optimizer], scaler, *filter(None, [self.schedulers]))

    def loss(self):
        self.optimizer.zero_grad()
        (loss := (self.model(self.draw()) - 1).square().mean()).backward()
        return loss

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.step(self.loss)
            for scheduler in self.schedulers:
                scheduler.step(*[0.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
        return repr({name: tensor.tolist() for name, tensor in self.model.state_dict().items()})


def assert_resumes(file, stop, make):
    whole = make(0).train(STEPS)
    (first := make(0)).train(stop)
    first.checkpoint().save(file, Progress(stop))
    assert make(1).train(STEPS - stop) != whole, "the control: without the load, it differs"
    second = make(1)
    assert second.train(STEPS - second.checkpoint().load(file).step) == whole


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("runs") / "run"


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@settings(derandomize=True, database=None, deadline=None, max_examples=10)
@given(
    scheduler=st.sampled_from(list(SCHEDULERS)),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
    way=st.sampled_from([{}, {"fused": True}, {"foreach": True}]),
    stop=st.integers(0, STEPS),
)
def test_any_run_resumes_exactly(file, optimizer, scheduler, dtype, layout, way, stop):
    # What torch itself cannot train:
    dtype = torch.float32 if optimizer == "SparseAdam" else dtype
    layout = torch.contiguous_format if optimizer == "LBFGS" else layout
    assert_resumes(file, stop, lambda seed: Run(seed, optimizer, scheduler, dtype, layout, **way))


def test_channels_last_resumes_under_fused_adam(file):
    assert_resumes(file, 3, lambda seed: Run(seed, layout=torch.channels_last, fused=True))


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_tensor_as_the_rate_resumes_under_any_scheduler(file, scheduler):
    assert_resumes(file, 2, lambda seed: Run(seed, scheduler=scheduler, lr=torch.tensor(0.01)))


def test_a_forgotten_scheduler_is_not_passed_over(file):
    run = Run(0, scheduler="step")
    with pytest.warns(UserWarning, match="without the optimizer's scheduler"):
        Checkpoint(run.model, [run.optimizer], python_ref.GradScaler("cpu")).save(file, Progress())
    with pytest.raises(CheckpointError, match="schedulers: it has 0 of 1"):
        run.checkpoint().load(file)


class Counting(nn.Linear):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_extra_state_is_restored_unless_it_would_need_code(file):
    saved, loaded = Counting(1, 1), Counting(1, 1)
    saved.calls = 7
    save_weights(file, saved)
    saved.calls = range(3)
    with pytest.raises(CheckpointError, match="without running code"):
        save_weights(file, saved)
    load_weights(file, loaded)
    assert loaded.calls == 7


def test_a_lazy_model_loads_and_a_meta_model_is_refused(file):
    save_weights(file, saved := nn.Linear(3, 2))
    for empty in (nn.LazyLinear(2), nn.Linear(3, 2, device="meta")):
        with pytest.raises(CheckpointError, match="has no values yet"):
            save_weights(file, empty)
    with pytest.raises(CheckpointError, match="to_empty"):
        load_weights(file, empty)
    load_weights(file, lazy := nn.LazyLinear(2))
    assert torch.equal(lazy.weight, saved.weight)


def test_optimizers_may_be_a_generator_the_scaler_none_and_a_label_a_number(file):
    run = Run(0)
    run.train(1)
    checkpoint = Checkpoint(run.model, (optimizer for optimizer in [run.optimizer]), None)
    for _ in range(2):
        checkpoint.save(file, Progress(labels={"epoch": 3}))
    run.optimizer.state.clear()
    assert checkpoint.load(file, {"epoch": 3}).labels == {"epoch": "3"}
    assert run.optimizer.state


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


def test_spoiled_statistics_are_named(file):
    model = nn.Sequential(nn.BatchNorm1d(1))
    model.register_buffer("mask", torch.tensor(-torch.inf))
    with warnings.catch_warnings(action="error"):
        save_weights(file, model)
    model(torch.tensor([[torch.inf], [1.0]]))
    with pytest.warns(UserWarning, match=r"in 0\.running_mean, 0\.running_var\."):
        save_weights(file, model)
