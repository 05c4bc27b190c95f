"""A resumed Python run is the run that never stopped, or else the save or the load is refused."""

import contextlib
import gc
import inspect

import pytest
import safetensors.torch
import torch
from hypothesis import event, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

import python_ref
from python_ref.checkpoint import (
    Checkpoint,
    CheckpointError,
    Progress,
    _ranks,
    load_weights,
    save_weights,
)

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
    "slower step": lambda optimizer: lr_scheduler.StepLR(optimizer, 3, 0.2),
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
        layout=torch.contiguous_format, order=list, sparse=False, **options,
    ):  # fmt: skip
        torch.manual_seed(seed)
        if sparse or optimizer == "SparseAdam":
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
        ordered = order(list(self.model.parameters()))
        self.optimizer = OPTIMIZERS[optimizer](
            ordered, **{key: options[key] for key in options.keys() & taken}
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


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Each save looks for schedulers among all objects. Those of the imports need no look."""
    torch.optim.SGD([torch.ones(1)]).step()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """For checkpoints alone, which replace each other."""
    return tmp_path_factory.mktemp("runs") / "run"


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@settings(derandomize=True, database=None, deadline=None, max_examples=5)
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


def test_a_sparse_velocity_resumes_from_the_tensors_that_java_reads(file):
    assert_resumes(file, 3, lambda seed: Run(seed, "SGD", sparse=True))
    assert {key for key in safetensors.torch.load_file(file) if "state" in key or "__" in key} == {
        "optimizer.0.state.0.momentum_buffer.indices",
        "optimizer.0.state.0.momentum_buffer.values",
    }


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_tensor_as_the_rate_resumes_under_any_scheduler(file, scheduler):
    assert_resumes(file, 2, lambda seed: Run(seed, scheduler=scheduler, lr=torch.tensor(0.01)))


def swapped(parameters):
    """The batch norm's weight and bias have one shape, so only their names can tell."""
    return [*parameters[:-2], *parameters[:-3:-1]]


def in_two_groups(parameters):
    return [{"params": parameters[:1], "lr": 0.02}, {"params": parameters[1:]}]


CHOICES = {
    "optimizer": [
        *["SGD", "Adam", "AdamW", "RMSprop"] * 2,  # these have the most options
        *(name for name in OPTIMIZERS if name not in ("SparseAdam", "Muon", "LBFGS")),
    ],
    "scheduler": [*["none"] * 5, *SCHEDULERS],
    "order": [list, swapped, in_two_groups],
    "lr": [0.01, 0.03, torch.tensor(0.02)],
    "weight_decay": [0, 0.1],
    "momentum": [0.9, 0.5],
    "betas": [(0.9, 0.999), (0.5, 0.9)],
    "alpha": [0.99, 0.6],
    "amsgrad": [False, True],
    "nesterov": [False, True],
    "centered": [False, True],
    "maximize": [False, True],
    "decoupled_weight_decay": [False, True],
    "fused": [None, True],
}


def made(seed, choices):
    lr = choices["lr"]  # a scheduler changes a tensor in place
    return Run(seed, **choices | {"lr": lr.clone() if torch.is_tensor(lr) else lr})


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.randoms(use_true_random=True))
def test_a_load_into_any_other_run_is_exact_or_refused(file, random):
    saved = {name: random.choice(choices) for name, choices in CHOICES.items()}
    changed, stop = random.sample(list(CHOICES), random.randrange(7)), random.randrange(STEPS)
    whole = made(0, saved).train(STEPS)
    (first := made(0, saved)).train(stop)
    first.checkpoint().save(file, Progress(stop))
    present = saved | {name: random.choice(CHOICES[name]) for name in changed}
    second = made(1, present)
    try:
        second.checkpoint().load(file)
    except CheckpointError:
        event("refused")
        assert present != saved
        assert second.train(2) == made(1, present).train(2), "a refused load has changed the run"
    else:
        event("exact, after a change" if present != saved else "exact")
        assert second.train(STEPS - stop) == whole


@pytest.mark.parametrize(
    ("saved", "present", "words"),
    [
        ({"optimizer": "SGD"}, {}, "was a torch.optim.SGD, not a torch.optim.Adam"),
        ({"optimizer": "SGD", "momentum": 0}, {}, "was a torch.optim.SGD, not a torch.optim.Adam"),
        ({"optimizer": "AdamW"}, {}, "was a torch.optim.AdamW, not a torch.optim.Adam"),
        ({"fused": True}, {}, "had fused=True, not False"),
        ({}, {"order": swapped}, "another order: 1.weight where this one has 1.bias"),
        ({}, {"order": in_two_groups}, "had 1 parameter groups, not 2"),
        ({}, {"dtype": torch.bfloat16}, "0.weight was torch.float32, not torch.bfloat16"),
        ({"scheduler": "step"}, {}, "needs the run's schedulers, which were torch.optim.StepLR"),
        ({}, {"scheduler": "step"}, "schedulers: it has 0 of 1"),
        ({"scheduler": "step"}, {"scheduler": "cosine"}, "scheduler 0 was torch.optim.StepLR"),
    ],
)
def test_a_refusal_names_the_difference(file, saved, present, words):
    (first := Run(0, **saved)).train(2)
    first.checkpoint().save(file, Progress(2))
    with pytest.raises(CheckpointError, match=words):
        Run(0, **present).checkpoint().load(file)


def test_options_come_from_the_file_without_a_scheduler_too(file):
    def make(seed):
        return Run(seed, **({} if seed else {"weight_decay": 0.1, "betas": (0.5, 0.6)}))

    assert_resumes(file, 2, make)


def test_a_scheduler_that_is_left_out_is_refused_before_the_work(file):
    run = Run(0, scheduler="step")
    with pytest.raises(CheckpointError, match="a scheduler that Checkpoint was not given"):
        Checkpoint(run.model, [run.optimizer])
    run.schedulers.clear()
    checkpoint = run.checkpoint()
    run.schedulers.append(SCHEDULERS["cosine"](run.optimizer))
    with pytest.raises(CheckpointError, match="a scheduler that Checkpoint was not given"):
        checkpoint.save(file, Progress())


@pytest.mark.parametrize("scheduler", ["step", "one cycle", "sequence", "plateau"])
def test_a_scheduler_that_the_file_lacks_is_replayed_if_its_steps_decide_it(file, scheduler):
    whole = Run(0, scheduler=scheduler).train(STEPS)
    (first := Run(0, scheduler=scheduler)).train(4)
    first.schedulers.clear()
    first.checkpoint().save(file, Progress(4))
    second = Run(1, scheduler=scheduler)
    if scheduler == "plateau":
        with pytest.raises(CheckpointError, match="ReduceLROnPlateau cannot be replayed"):
            second.checkpoint().load(file, replay_schedulers=True)
    else:
        second.checkpoint().load(file, replay_schedulers=True)
        assert second.train(STEPS - 4) == whole
        with pytest.raises(CheckpointError, match="past step 4 already"):
            second.checkpoint().load(file, replay_schedulers=True)


class Wrapper(torch.optim.Optimizer):
    """It keeps float32 state for parameters of any dtype, and has an option that is code."""

    def __init__(self, inner):
        super().__init__(inner.param_groups[0]["params"], {"blend": lambda old, new: old + new / 3})
        self.inner = inner

    @torch.no_grad()
    def step(self, closure):
        self.inner.step(closure)
        for parameter in (group := self.param_groups[0])["params"]:
            state = self.state[parameter]
            state["sum"] = group["blend"](state.get("sum", 0), parameter.float())
            parameter += state["sum"] % 2**-10 * 2**6


def test_a_users_own_optimizer_resumes_and_so_does_the_one_inside_it(file):
    def make(seed):
        run = Run(seed, dtype=torch.bfloat16)
        run.optimizer = Wrapper(run.optimizer)
        run.checkpoint = lambda: Checkpoint(run.model, [run.optimizer.inner, run.optimizer])
        return run

    assert_resumes(file, 3, make)
    (run := make(0)).train(1)
    with pytest.raises(CheckpointError, match="wraps another"):
        Checkpoint(run.model, [run.optimizer]).save(file, Progress())


def test_a_parameter_outside_the_model_is_restored(file):
    def with_a_temperature(value):
        model, temperature = nn.Linear(1, 1), nn.Parameter(torch.tensor(value))
        optimizer = torch.optim.SGD([*model.parameters(), temperature])
        return Checkpoint(model, [optimizer]), temperature

    with_a_temperature(0.5)[0].save(file, Progress())
    checkpoint, temperature = with_a_temperature(2.0)
    checkpoint.load(file)
    assert temperature == 0.5


def test_a_saved_scaler_is_not_dropped(file):
    model = nn.Linear(1, 1)
    Checkpoint(model, [], python_ref.GradScaler("cpu")).save(file, Progress())
    with pytest.raises(CheckpointError, match="Give Checkpoint the scaler"):
        Checkpoint(model, []).load(file)


@pytest.mark.parametrize(
    ("rank", "size", "words"),
    [(0, 2, None), (1, 2, "the random state of rank 1"), (0, 3, "ranks was 2, not 3")],
)
def test_a_rank_never_resumes_with_anothers_random_state(file, monkeypatch, rank, size, words):
    checkpoint = Run(0).checkpoint()
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    checkpoint.save(file, Progress(7))
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setenv("WORLD_SIZE", str(size))
    with pytest.raises(CheckpointError, match=words) if words else contextlib.nullcontext():
        checkpoint.load(file)
    assert checkpoint.load(file, any_ranks=True).step == 7


@pytest.mark.parametrize(
    ("backends", "device"), [("cuda:nccl", "cuda"), ("cuda:nccl,cpu:gloo", "cpu")]
)
def test_ranks_exchange_on_a_device_that_their_backend_serves(monkeypatch, backends, device):
    """A group that is made with no backend's name is called "undefined", even with NCCL alone."""
    monkeypatch.setattr("torch.distributed.get_backend", lambda: "undefined")
    monkeypatch.setattr("torch.distributed.get_backend_config", lambda: backends)
    assert _ranks._device_of_the_group() == device


class Counting(nn.Linear):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_extra_state_is_restored_unless_it_would_need_code(tmp_path):
    file = tmp_path / "weights"
    saved, loaded = Counting(1, 1), Counting(1, 1)
    saved.calls = 7
    save_weights(file, saved)
    saved.calls = range(3)
    with pytest.raises(CheckpointError, match="without running code"):
        save_weights(file, saved)
    load_weights(file, loaded)
    assert loaded.calls == 7


def test_a_lazy_model_loads_and_a_meta_model_is_refused(tmp_path):
    save_weights(file := tmp_path / "weights", saved := nn.Linear(3, 2))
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
