"""A CUDA script finds a GPU, and its tensors are where and what they would be on one."""

import copy
import io
import pickle
import sys
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import numpy
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import python_ref
from parity_tests.loop import gpu
from tests.loop.forks import on_the_stand_in, started

FIRST, SECOND = torch.device("cuda", 0), torch.device("cuda", 1)


@on_the_stand_in
def test_a_script_finds_a_card_with_bfloat16():
    cuda = torch.cuda
    assert (cuda.is_available(), cuda.device_count(), cuda.is_bf16_supported()) == (True, 2, True)
    assert cuda.get_device_capability() == (8, 0)
    assert "stand-in" in cuda.get_device_name(0)
    assert torch.accelerator.current_accelerator().type == "cuda"
    assert torch.get_device_module() is cuda
    assert torch.backends.cudnn.is_available()
    with cuda.device(1):
        assert torch.zeros(1, device="cuda").device == SECOND
    assert cuda.current_device() == 0
    cuda.set_device("cuda:1")
    assert torch.accelerator.current_device_index() == 1
    assert 0 < cuda.max_memory_allocated() < cuda.mem_get_info()[1]
    assert cuda.memory_stats()["active_bytes.all.peak"] == cuda.memory.memory_reserved(0)


@on_the_stand_in
def test_calls_that_only_wait_or_measure_change_nothing():
    cuda, x = torch.cuda, torch.ones(2).cuda()
    start, end, side = cuda.Event(enable_timing=True), cuda.Event(True), cuda.Stream()
    start.record()
    with cuda.stream(side), side, cuda.nvtx.range("a"), torch.accelerator.device_index(0):
        x.record_stream(cuda.current_stream())
        with torch.backends.cudnn.flags(enabled=True, benchmark=True), cuda.device_of(x):
            x = x + 1
    cuda.current_stream().wait_stream(side)
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    end.record()
    for call in (cuda.synchronize, cuda.empty_cache, cuda.reset_peak_memory_stats, end.synchronize):
        call()
    assert start.elapsed_time(end) > 0
    assert x.tolist() == [2, 2]


def _under(context):
    with context:
        return nn.Linear(2, 2).weight


def _by_default(set_default, value):
    set_default(value)
    return torch.ones(2)


def _saved_on_a_gpu():
    saved, rewritten = io.BytesIO(), io.BytesIO()
    torch.save(torch.ones(2), saved)
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(rewritten, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:0"))
    return io.BytesIO(rewritten.getvalue())


WAYS_TO_THE_GPU = [
    lambda: torch.ones(2).cuda(),
    lambda: torch.ones(2).to("cuda", torch.float16, non_blocking=True),
    lambda: torch.ones(2).to(dtype=torch.float16, device=FIRST),
    lambda: torch.ones(2).to(0),
    lambda: torch.ones(2).to(torch.ones(1).cuda()),
    lambda: torch.ones(2).type_as(torch.ones(1).cuda()),
    lambda: torch.ones(2).type(torch.cuda.HalfTensor),
    lambda: torch.ones(2).type("torch.cuda.FloatTensor"),
    lambda: torch.cuda.FloatTensor([1, 2]),
    lambda: torch.cuda.LongTensor(2, 3),
    lambda: torch.tensor([1.0], device="cuda"),
    lambda: torch.as_tensor(numpy.ones(2), device="cuda"),
    lambda: torch.arange(3, device=0),
    lambda: torch.scalar_tensor(1, device="cuda"),
    lambda: torch.fft.fftfreq(4, device="cuda"),
    lambda: torch.hann_window(4, device="cuda"),
    lambda: torch.tril_indices(2, 2, device="cuda"),
    lambda: torch.zeros_like(torch.ones(2), device="cuda"),
    lambda: torch.ones(2).new_zeros(3, device="cuda"),
    lambda: torch.ones(2).cuda().new_tensor([1.0]),
    lambda: torch.vmap(lambda x: x.to("cuda") + 1)(torch.ones(2).cuda()),
    lambda: nn.LazyLinear(2).to(0)(torch.ones(2).cuda()),
    lambda: nn.LazyLinear(2).cuda()(torch.ones(2).cuda()),
    lambda: torch.randn(2, device="cuda", generator=torch.Generator("cuda").manual_seed(1)),
    lambda: torch.normal(0, 1, (2,), device="cuda"),
    lambda: torch.eye(2).to_sparse().cuda(),
    lambda: torch.sparse_coo_tensor([[0]], [1.0], (2,), device="cuda"),
    lambda: (torch.ones(2).cuda() * 2)[:1],
    lambda: copy.deepcopy(nn.Linear(2, 2).cuda()).weight,
    lambda: nn.Linear(2, 2).to("cuda").half().weight,
    lambda: nn.LSTM(2, 2).cuda().weight_hh_l0,
    lambda: _under(torch.device("cuda")),
    lambda: torch.load(_saved_on_a_gpu()),
    lambda: torch.load(_saved_on_a_gpu(), map_location=FIRST),
    lambda: torch.load(_saved_on_a_gpu(), map_location=lambda storage, _: storage.cuda(0)),
    lambda: ThreadPoolExecutor().submit(torch.ones, 2, device="cuda").result(),
    lambda: _by_default(torch.set_default_device, "cuda"),
    lambda: torch.tensor([1.0]) + torch.as_tensor(1),  # still by default
    lambda: _by_default(torch.set_default_tensor_type, torch.cuda.FloatTensor),
]
WAYS_TO_THE_HOST = [
    lambda: torch.ones(2),
    lambda: torch.ones(2, device="cpu")[:1],
    lambda: torch.empty(2, pin_memory=True),
    lambda: torch.ones(2).pin_memory(),
    lambda: torch.from_numpy(numpy.ones(2)),
    lambda: (torch.ones(2).cuda() * 2).cpu(),
    lambda: torch.ones(2).cuda().to("cpu"),
    lambda: torch.ones(2).cuda().type(torch.FloatTensor),
    lambda: nn.Linear(2, 2).weight,
    lambda: nn.Linear(2, 2).cuda().to("cpu").weight,
    lambda: torch.load(_saved_on_a_gpu(), map_location="cpu"),
]


@on_the_stand_in
def test_a_tensor_tells_where_it_would_be():
    torch.ones(1).cuda()
    for number, way in enumerate(WAYS_TO_THE_HOST):
        made = way()
        assert (made.device.type, made.is_cpu, made.get_device()) == ("cpu", True, -1), number
    for number, way in enumerate(WAYS_TO_THE_GPU):
        made = way()
        assert (made.device, made.is_cuda, made.get_device()) == (FIRST, True, 0), number
    assert (made.type(), isinstance(made, torch.cuda.FloatTensor)) == ("torch.cuda.FloatTensor", 1)
    assert (made.to("cuda:1") + 1).device == SECOND
    assert made.to("meta").device.type == "meta"


@pytest.mark.long
@on_the_stand_in
def test_a_model_is_built_without_memory_and_then_compiled_traced_and_profiled():
    model, x = nn.Linear(2, 2, device="meta").to_empty(device="cuda"), torch.ones(2).cuda()
    torch.compiler.set_stance("force_eager")
    with torch.profiler.profile(), torch.autocast("cuda"):
        forms = [
            torch.compile(model),
            torch.jit.script(model),
            torch.jit.trace(model, x, check_trace=False),
        ]
        assert {(form(x).dtype, form(x).device) for form in forms} == {(torch.float16, FIRST)}


@on_the_stand_in
def test_a_move_copies_and_staying_does_not():
    data = torch.ones(2) * 1
    moved = data.to("cuda").add_(1)
    best = moved.cpu()
    moved.add_(1)
    assert (data.tolist(), best.tolist(), moved.tolist()) == ([1, 1], [2, 2], [3, 3])
    assert moved.cuda() is moved.to(moved.device) is torch.as_tensor(moved, device="cuda") is moved
    assert best.cpu() is best
    model = nn.Linear(2, 2)
    weight, first = model.weight, model.state_dict()
    assert model.cuda().weight is weight is weight.to("cuda")
    nn.init.zeros_(weight)
    assert first["weight"].any()


@on_the_stand_in
def test_a_seed_for_the_gpu_leaves_the_hosts_draws_alone():
    torch.manual_seed(1)
    expected = torch.rand(2)
    torch.manual_seed(1)
    torch.cuda.manual_seed_all(2)
    torch.cuda.set_rng_state(torch.zeros(16, dtype=torch.uint8))  # as a real GPU saves it
    assert torch.rand(2).equal(expected)
    states, drawn = torch.cuda.get_rng_state_all(), torch.rand(2, device="cuda")
    torch.cuda.set_rng_state_all(states)
    with torch.random.fork_rng([0]):
        torch.rand(2, device="cuda")
    assert torch.rand(2, device="cuda").equal(drawn)
    assert torch.Generator(device="cuda").device.type == "cuda"
    assert isinstance(torch.default_generator, torch.Generator)
    assert copy.deepcopy(torch.Generator("cuda").manual_seed(3)).initial_seed() == 3


@on_the_stand_in
def test_safetensors_loads_to_the_gpu(tmp_path):
    save_file({"a": torch.ones(2).cuda()}, tmp_path / "a")
    assert load_file(tmp_path / "a", device="cuda:1")["a"].device == SECOND
    assert pickle.loads(pickle.dumps(torch.ones(2).cuda())).is_cuda


@pytest.mark.parametrize("workers", [0, 1])
@on_the_stand_in
def test_a_loader_pins_its_batches(workers):
    torch.ones(1).cuda()
    warnings.simplefilter("error", UserWarning)
    (batch,) = next(
        iter(DataLoader(TensorDataset(torch.ones(4)), 2, None, None, None, workers, None, True))
    )
    assert (batch.is_pinned(), batch.is_cuda, batch.cuda().is_cuda) == (True, False, True)


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.device = FIRST

    def forward(self, x):
        return x + torch.ones(x.shape, device=x.device).to(self.device)


@on_the_stand_in
def test_torchscript_compiles_what_we_wrap():
    @torch.jit.script
    def padded(x: torch.Tensor):
        return torch.cat([x, torch.zeros(1, device=x.device), x.to("cuda") * x.cuda()])

    assert padded(torch.ones(1).cuda()).tolist() == [1, 0, 1]
    assert torch.jit.script(Shifted())(torch.ones(1).cuda()).item() == 2
    assert torch.fx.symbolic_trace(Shifted())(torch.ones(1).cuda()).item() == 2


@on_the_stand_in
def test_a_graph_is_declined_with_its_cause():
    with pytest.raises(NotImplementedError, match="cannot capture a CUDA graph"):
        torch.cuda.CUDAGraph()


def test_a_number_is_a_gpu_to_a_torch_without_cuda_too():
    def run():
        torch.cuda._is_compiled = lambda: False
        gpu.install(2)

        @torch.jit.script
        def on(device: torch.device):
            return torch.ones(1).to(device) + torch.ones(1, device=torch.device("cpu"))

        device, saved = torch.device(1), io.BytesIO()
        torch.save(device, saved)
        assert device == torch.load(io.BytesIO(saved.getvalue())) == SECOND
        assert isinstance(device, torch.device | None)
        assert nn.Linear(1, 1).to(1).weight.device == SECOND
        return on(device).item()

    assert started(run)() == 2


def test_a_module_that_was_imported_earlier_gets_the_stand_in_too():
    def run():
        early = sys.modules["early"] = ModuleType("early")
        exec("from torch.cuda import is_available, synchronize, Stream", vars(early))
        gpu.install()
        early.synchronize()
        return early.is_available() and early.Stream().query()

    assert started(run)()


@pytest.mark.parametrize(
    ("code", "is_used"),
    [
        (lambda: torch.ones(1).cuda(), True),
        (lambda: torch.autocast("cuda").__enter__(), True),
        (lambda: torch.amp.GradScaler(), True),
        (lambda: python_ref.GradScaler(), True),
        (lambda: (torch.cuda.is_available(), torch.manual_seed(0), torch.ones(1).cpu()), False),
        (lambda: torch.autocast("cuda", enabled=False).__enter__(), False),
        (lambda: (torch.amp.GradScaler("cpu"), torch.amp.GradScaler(enabled=False)), False),
    ],
)
@on_the_stand_in
def test_it_says_whether_it_was_used(code, is_used):
    code()
    assert gpu.was_used() is is_used
