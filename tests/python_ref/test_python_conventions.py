"""What belongs to Python's calling conventions, which ports are not asked about.

Each test of `amp` runs on torch too, so torch is the oracle here as well.
"""

import contextlib
import copy
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import python_ref

ONE = torch.tensor(1.0)


@pytest.fixture(params=[torch.amp, python_ref], ids=["torch", "reference"])
def amp(request):
    return request.param


class Optimizer:
    def __init__(self, gradient=8.0, failures=0):
        self.parameter = torch.ones(1, requires_grad=True)
        self.parameter.grad = torch.tensor([gradient])
        self.param_groups = [{"params": [self.parameter]}]
        self.failures = failures

    def step(self, *args, **kwargs):
        self.failures -= 1
        if self.failures >= 0:
            raise KeyError("failed")
        return args, kwargs


def started(amp):
    scaler = amp.GradScaler("cpu", 4.0)
    scaler.scale(ONE)
    return scaler


def flags():
    return torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")


def test_the_default_device_is_cuda_and_without_one_the_scaler_is_disabled(amp, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="CUDA is not available"):
        scaler = amp.GradScaler()
    assert (scaler.is_enabled(), scaler.get_scale(), scaler.state_dict()) == (False, 1.0, {})


def test_an_empty_list_does_not_start_the_scaler(amp):
    scaler = amp.GradScaler("cpu")
    assert scaler.scale([]) == []
    with pytest.raises(AssertionError):
        scaler.update(2.0)


def test_containers_keep_their_type(amp):
    four = torch.tensor(4.0)
    assert started(amp).scale([ONE, (ONE, [ONE])]) == [four, (four, [four])]


@pytest.mark.parametrize("value", [1.0, [1.0], None])
def test_only_tensors_are_scaled(amp, value):
    with pytest.raises(ValueError, match=r"[Tt]ensor"):
        started(amp).scale(value)


def test_step_forwards_arguments_and_the_result(amp):
    assert started(amp).step(Optimizer(), 1, k=2) == ((1,), {"k": 2})
    assert started(amp).step(Optimizer(float("inf"))) is None


def test_any_object_with_groups_and_a_step_is_an_optimizer(amp):
    plain = types.SimpleNamespace(param_groups=Optimizer(float("inf")).param_groups, step=None)
    assert started(amp).step(plain) is None


def test_a_step_that_raised_can_be_retried_without_unscaling_again(amp):
    scaler, optimizer = started(amp), Optimizer(failures=1)
    with pytest.raises(KeyError):
        scaler.step(optimizer)
    with pytest.raises(RuntimeError):
        scaler.unscale_(optimizer)
    assert scaler.step(optimizer) == ((), {})
    assert optimizer.parameter.grad.item() == 2


def test_a_closure_is_refused_before_anything_else(amp):
    with pytest.raises(RuntimeError, match=r"[Cc]losure"):
        amp.GradScaler("cpu").step(Optimizer(), closure=None)


def test_a_disabled_scaler_passes_anything_through_and_has_no_settings(amp):
    scaler = amp.GradScaler("cpu", enabled=False)
    assert scaler.scale(5) == 5
    assert scaler.scale(ONE) is ONE
    assert scaler.step(Optimizer(), closure=1) == ((), {"closure": 1})
    scaler.load_state_dict({})
    scaler.update(torch.ones(2))
    for getter in (scaler.get_growth_factor, scaler.get_backoff_factor, scaler.get_growth_interval):
        with pytest.raises(AttributeError):
            getter()
    scaler.set_growth_factor(3.0)
    assert scaler.get_growth_factor() == 3


def test_a_new_scale_may_be_a_tensor_which_is_copied(amp):
    scaler, scale = started(amp), torch.tensor(8)
    scaler.update(scale)
    scale.zero_()
    assert scaler.get_scale() == 8
    for unfit in (torch.ones(2), torch.ones((), requires_grad=True)):
        with pytest.raises(AssertionError):
            scaler.update(unfit)


def test_the_state_holds_plain_numbers(amp):
    scaler = started(amp)
    scaler.step(Optimizer())
    scaler.update()
    assert [type(value) for value in scaler.state_dict().values()] == [float] * 3 + [int] * 2


def test_a_scaler_is_copied_between_iterations_only(amp):
    scaler = started(amp)
    assert copy.deepcopy(scaler).state_dict() == scaler.state_dict()
    scaler.step(Optimizer())
    with pytest.raises(AssertionError):
        copy.deepcopy(scaler)


def _half():
    optimizer = Optimizer()
    optimizer.parameter.data = optimizer.parameter.data.half()
    optimizer.parameter.grad = torch.ones(1).half()
    return optimizer


def _bare():
    optimizer = Optimizer()
    optimizer.parameter.grad = None
    return optimizer


def _both(first, second):
    def calls(amp):
        scaler, optimizer = started(amp), Optimizer()
        getattr(scaler, first)(optimizer)
        getattr(scaler, second)(optimizer)

    return calls


@pytest.mark.parametrize(
    ("misuse", "error"),
    [
        (lambda amp: amp.GradScaler("cpu", growth_factor=1.0), AssertionError),
        (lambda amp: amp.GradScaler("cpu", backoff_factor=1.0), AssertionError),
        (lambda amp: amp.GradScaler("cpu").step(Optimizer()), AssertionError),
        (lambda amp: amp.GradScaler("cpu").unscale_(Optimizer()), AssertionError),
        (lambda amp: amp.GradScaler("cpu").load_state_dict({}), RuntimeError),
        (lambda amp: started(amp).load_state_dict({"scale": 2.0}), KeyError),
        (lambda amp: started(amp).update(), AssertionError),
        (lambda amp: started(amp).update(1e39), RuntimeError),
        (lambda amp: started(amp).step(_half()), ValueError),
        (lambda amp: started(amp).step(_bare()), AssertionError),
        (_both("unscale_", "unscale_"), RuntimeError),
        (_both("step", "unscale_"), RuntimeError),
        (_both("step", "step"), RuntimeError),
        (lambda amp: amp.autocast("bogus"), RuntimeError),
        (lambda amp: amp.autocast("meta"), RuntimeError),
        (lambda amp: amp.autocast(torch.device("cpu")), ValueError),
        (lambda amp: amp.autocast("cpu", enabled=1).__enter__(), TypeError),
    ],
)
def test_misuse_raises_torchs_type(amp, misuse, error):
    with pytest.raises(error) as raised:
        misuse(amp)
    assert raised.type is error


def test_a_fused_optimizers_own_divisor_counts_too(amp):
    parameter = torch.ones(1, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([parameter], 1.0, fused=True), started(amp)
    scaler.scale(parameter.sum()).backward()
    optimizer.grad_scale = torch.tensor(8.0)
    scaler.step(optimizer)
    assert parameter.item() == 0.875


class Fused(Optimizer):
    _step_supports_amp_scaling = True

    def step(self):
        return self.found_inf.item()


class TakesTheScaler(Fused):
    def step(self, grad_scaler):
        return grad_scaler


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop")
def test_an_optimizer_that_asks_for_the_scaler_is_handed_it(amp):
    scaler = started(amp)
    assert scaler.step(TakesTheScaler()) is scaler


def test_sparse_float16_duplicates_overflow_in_their_sum(amp):
    optimizer = Fused()
    optimizer.parameter.data = optimizer.parameter.data.half()
    optimizer.parameter.grad = torch.sparse_coo_tensor([[0, 0]], [6e4] * 2, dtype=torch.float16)
    assert started(amp).step(optimizer) == 1


class WithARegion(torch.nn.Module):
    def forward(self, matrix):
        with python_ref.autocast("cpu"):
            return matrix @ matrix


@pytest.mark.parametrize(
    "capture",
    [
        lambda model, matrix: torch.export.export(model, (matrix,), strict=False).module(),
        lambda model, matrix: torch.compile(model, fullgraph=True, backend="eager"),
        lambda model, matrix: torch.jit.script(model),
    ],
    ids=["export", "compile", "script"],
)
@pytest.mark.filterwarnings("ignore")
def test_a_captured_graph_keeps_the_references_region_or_is_refused(capture):
    matrix, dtypes = torch.ones(2, 2), [WithARegion()(torch.ones(2, 2)).dtype]
    with contextlib.suppress(Exception):
        dtypes.append(capture(WithARegion(), matrix)(matrix).dtype)
    assert set(dtypes) == {torch.bfloat16}
    assert flags() == (False, torch.bfloat16)


def test_a_region_returns_itself_and_can_be_used_again(amp):
    region = amp.autocast("cpu", torch.float16)
    for _ in range(2):
        with region as entered:
            assert entered is region
            assert flags() == (True, torch.float16)
        assert flags() == (False, torch.bfloat16)


def test_a_region_decorates(amp):
    decorated = amp.autocast("cpu", torch.float16)(flags)
    assert decorated() == (True, torch.float16)
    assert decorated.__name__ == "flags"
    assert flags() == (False, torch.bfloat16)


@pytest.mark.filterwarnings("error")
def test_only_a_region_that_was_to_be_enabled_warns(amp):
    amp.autocast("cpu", torch.float32, enabled=False)
    with pytest.warns(UserWarning, match="Disabling autocast"):
        amp.autocast("cpu", torch.float32)


def test_the_reference_may_recurse_where_torch_leaks():
    @python_ref.autocast("cpu")
    def descend(depth):
        return descend(depth - 1) if depth else flags()

    assert descend(3) == (True, torch.bfloat16)
    assert flags() == (False, torch.bfloat16)


def test_the_reference_refuses_a_second_exit():
    with python_ref.autocast("cpu") as region:
        pass
    with pytest.raises(RuntimeError, match="not open"):
        region.__exit__(None, None, None)


def test_the_reference_refuses_early_what_torch_trips_over_later():
    with pytest.raises(TypeError, match="is the device"):
        python_ref.GradScaler(1024.0)
    with pytest.raises(TypeError, match="dtype must be"):
        python_ref.autocast("cpu", "float16")
    optimizer = Optimizer()
    optimizer.param_groups[0]["params"] = [types.SimpleNamespace(grad=torch.tensor([1j]))]
    with pytest.raises(NotImplementedError):
        started(python_ref).step(optimizer)


def test_the_reference_enables_a_cuda_region_if_there_is_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="CUDA is not available"):
        python_ref.autocast("cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with python_ref.autocast("cuda"):
        assert torch.is_autocast_enabled("cuda")


class AsIfOnCuda(torch.Tensor):
    is_cuda = True


def test_the_reference_has_cudas_rules_for_float64_and_bfloat16():
    """tests/train/test_cuda.py holds them to torch."""
    optimizer, scaler = Optimizer(), started(python_ref)

    def step_on(value, dtype):
        gradient = torch.tensor([value], dtype=dtype).as_subclass(AsIfOnCuda)
        optimizer.param_groups[0]["params"] = [types.SimpleNamespace(grad=gradient)]
        scaler.step(optimizer)
        scaler.update()
        return scaler.was_skipped(optimizer)

    assert [step_on(value, torch.float64) for value in (1e38, 1e39)] == [False, True]
    with pytest.raises(NotImplementedError, match="bfloat16"):
        step_on(1.0, torch.bfloat16)


def test_the_reference_treats_other_devices_like_the_cpu():
    assert python_ref.GradScaler("xpu").is_enabled()
    with python_ref.autocast("xpu", torch.float16):
        assert torch.is_autocast_enabled("xpu")
    with pytest.warns(UserWarning, match="use float16 or bfloat16"):
        python_ref.autocast("xpu", torch.float32)


def test_the_reference_does_not_lean_on_torchs_amp():
    leaning = re.compile(r"(?<!`)torch\.(amp|autocast\b|cuda\.amp|_amp_)")
    assert leaning.search("torch._amp_update_scale_(")
    package = Path(python_ref.__file__).parent
    sources = [*package.glob("*.py"), *package.glob("state/*.py")]
    assert [source.name for source in sources if leaning.search(source.read_text())] == []


def test_the_specification_and_the_runner_import_no_torch():
    code = "import sys, python_ref.state.scaler, parity_tests.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
