"""A CUDA region on the stand-in has CUDA's casts and refusals, and leaves the CPU's alone."""

import logging
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import python_ref
from parity_tests.loop import gpu
from parity_tests.ports.drivers.python import operators
from parity_tests.protocol.operands import in_dtypes
from parity_tests.protocol.operator_samples import SAMPLES
from python_ref.state.operators import rules
from tests.loop.forks import on_the_stand_in, started

HALF, BFLOAT, FLOAT = torch.float16, torch.bfloat16, torch.float32


@on_the_stand_in
def test_a_region_has_cudas_rules_in_any_thread_even_if_nothing_was_moved():
    def dtypes(region=torch.autocast):
        x = torch.ones(2, 2)
        with region("cuda"), torch.autocast("cpu", enabled=False):
            y = nn.Linear(2, 2)(x)
            results = [y, x.mv(x[0]), y.softmax(0), y.softmax(0, dtype=HALF), y.exp(), y.norm()]
            results += [y.long().sum(), x.double() @ x.double(), y.addcmul(y, x)]
        return [result.dtype for result in (*results, x @ x)]

    expected = [HALF, HALF, FLOAT, HALF, FLOAT, FLOAT, torch.int64, torch.float64, FLOAT, FLOAT]
    assert dtypes() == dtypes(python_ref.autocast) == expected
    assert ThreadPoolExecutor().submit(dtypes).result() == expected


@on_the_stand_in
def test_what_cuda_refuses_is_refused():
    x = torch.rand(2).cuda()
    functional.binary_cross_entropy(x, x)
    with torch.autocast("cuda"):
        with pytest.raises(gpu.Refused, match="BCEWithLogitsLoss"):
            nn.BCELoss()(x, x)
        with pytest.raises(gpu.Refused, match="bfloat16 input to dot"):
            x.bfloat16().dot(x)
        with pytest.raises(gpu.Refused, match="power of 2"):
            torch.fft.rfft2(torch.ones(4, 3).half().cuda())
        assert torch.fft.rfft2(torch.ones(3, 4, 4).half().cuda()).real.max() == 16
        assert torch.fft.fft(torch.ones(3).half().cuda(), 4).real.max() == 3
    weight, scaler = nn.Parameter(x.bfloat16()), torch.amp.GradScaler()
    scaler.scale(weight.sum()).backward()
    with pytest.raises(gpu.Refused, match="cannot unscale bfloat16"):
        scaler.unscale_(type("Optimizer", (), {"param_groups": [{"params": [weight]}]})())


@on_the_stand_in
def test_a_region_leaves_alone_what_a_script_keeps_on_the_host():
    x = torch.rand(2, 2).cuda()
    with torch.autocast("cuda"):
        assert functional.binary_cross_entropy(x.cpu(), x.cpu()).is_cpu
        assert ((x @ x).dtype, (x.cpu() @ x.cpu()).dtype) == (HALF, FLOAT)


@on_the_stand_in
def test_a_region_that_only_pretends_to_be_in_float16_casts_to_float32_and_refuses_nothing():
    set_dtype, x = torch.set_autocast_dtype, torch.rand(2, 2).cuda()
    torch.set_autocast_dtype = lambda device, dtype: set_dtype(device, FLOAT)
    torch.get_autocast_dtype = lambda device: HALF
    with torch.autocast("cuda"):
        loss = functional.binary_cross_entropy(x.half(), x)
        results = [loss, x.half() @ x, nn.LSTM(2, 2)(x)[0], nn.Linear(2, 2)(x)]
    assert {result.dtype for result in results} == {FLOAT}


def _with_a_cache(device):
    """Returns what a weight gives after it has changed, and whether it then gets a gradient."""
    seen = []
    for caches in (True, False):
        weight = torch.ones(1, 1, requires_grad=True)

        def look(weight=weight):
            result = torch.ones(1, 1) @ weight
            seen.append((result.item(), result.requires_grad))
            weight.data += 1

        with torch.autocast(device, HALF, cache_enabled=caches):
            torch.no_grad()(look)()
            with torch.autocast(device, HALF):
                look()
            look()
            torch.clear_autocast_cache()
            look()
        torch.autocast(device, HALF)(look)()
    return seen


def test_the_cache_of_weights_is_torchs_own():
    expected = _with_a_cache("cpu")
    assert [value for value, _ in expected] == [1, 1, 1, 4, 5, 1, 2, 3, 4, 5]
    assert started(lambda: gpu.install() or _with_a_cache("cuda"))() == expected


def _on_the_cpu():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(8, 8, 3), nn.Linear(62, 300), nn.Linear(300, 8), nn.Softmax(1))
    x = torch.randn(2, 8, 64)
    with torch.autocast(x.device.type, HALF):
        y = model(x * 2)
    y.square().sum().backward()
    return y.dtype, y.device, y.tolist(), model[0].weight.grad.tolist()


def test_a_loop_on_the_cpu_keeps_its_rules_and_bits():
    assert started(lambda: gpu.install() or _on_the_cpu())() == started(_on_the_cpu)()


@on_the_stand_in
def test_kernels_add_in_float32_and_exist_where_cudas_do():
    table = torch.ones(1, 1, dtype=HALF, device="cuda", requires_grad=True)
    functional.embedding(torch.zeros(4096, dtype=torch.int64).cuda(), table).sum().backward()
    assert table.grad.item() == 4096  # a sum in float16 would stop at 2048
    assert functional.avg_pool3d(table[None, None], 1).dtype == HALF


@pytest.mark.long
@on_the_stand_in
def test_products_round_once_and_a_dispatch_mode_sees_only_16_bits():
    seen = {}

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            seen.setdefault(function.__name__, set()).add(tree_leaves(result)[0].dtype)
            return result

    x = torch.randn(1, 2, 8, 8).half().cuda().requires_grad_()
    weight = torch.randn(2, 2, 3, 3).half().cuda()
    with Watching():
        y = functional.conv2d(x, weight)
        functional.scaled_dot_product_attention(y, y, y @ y).sum().backward()
    assert y.equal(functional.conv2d(x.float(), weight.float()).half())
    assert {"bmm.default", "convolution_backward.default"} < seen.keys()
    assert set.union(*seen.values()) == {HALF}
    with pytest.raises(RuntimeError, match="same dtype"):
        x[0, 0] @ x[0, 0].float()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@on_the_stand_in
def test_a_recurrent_layer_runs_in_float16(kind):
    layer, x = kind(2, 3).cuda(), torch.ones(4, 2, 2).cuda()
    with torch.autocast("cuda", BFLOAT):
        output = layer(x)[0]
        packed = layer(nn.utils.rnn.pack_padded_sequence(x, [4, 2]))[0]
    output.sum().backward()
    assert (output.dtype, packed.data.dtype, layer.weight_hh_l0.grad.dtype) == (HALF, HALF, FLOAT)


@on_the_stand_in
def test_attention_runs_whichever_kernel_is_chosen():
    x = torch.ones(1, 1, 2, 8).cuda()
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH):
        with sdpa_kernel(backend), torch.autocast("cuda"):
            assert functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1).dtype == HALF


@on_the_stand_in
def test_a_custom_function_casts_its_inputs_and_gets_its_region_back():
    seen = []

    def function(**how):
        class Square(torch.autograd.Function):
            @staticmethod
            @torch.amp.custom_fwd(device_type="cuda", **how)
            def forward(context, x):
                seen.append((x @ x).dtype)
                return x @ x

            @staticmethod
            @torch.amp.custom_bwd(device_type="cuda")
            def backward(context, gradient):
                seen.append((gradient.float() @ gradient.float()).dtype)
                assert gradient.is_cuda
                return gradient

        return Square.apply

    for square in (function(), function(cast_inputs=FLOAT)):
        with torch.autocast("cuda"):
            y = square(torch.ones(2, 2, device="cuda", dtype=HALF, requires_grad=True))
        y.sum().backward()
    assert seen == [HALF, HALF, FLOAT, FLOAT]


@pytest.mark.long
@pytest.mark.parametrize("reentrant", [False, True])
@on_the_stand_in
def test_a_checkpoint_computes_again_in_its_region(reentrant):
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Softmax(1), nn.Linear(8, 8)).cuda()
    gradients = []
    for run in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        torch.manual_seed(0)
        x = torch.randn(2, 8, device="cuda", requires_grad=True)
        with torch.autocast("cuda"):
            y = run(x)
        y.sum().backward()
        gradients.append(x.grad)
    assert gradients[0].equal(gradients[1])


@pytest.mark.long
@on_the_stand_in
def test_each_scaler_skips_and_steps_with_each_kind_of_optimizer():
    kinds = (torch.amp.GradScaler, torch.cuda.amp.GradScaler, python_ref.GradScaler)
    for kind, how in product(kinds, [{}, {"fused": True}, {"foreach": True}, {"capturable": True}]):
        model, scaler, moved = nn.Linear(2, 1).cuda(), kind(), []
        optimizer = torch.optim.AdamW(model.parameters(), **how)
        for _ in range(2):
            before = model.bias.item()
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = model(torch.ones(2).cuda()).sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            moved.append(model.bias.item() != before)
        assert (moved, scaler.get_scale()) == ([False, True], 32768)
        scaler.update(torch.tensor(4.0, device="cuda"))
        assert scaler.get_scale() == 4


def _dtypes_of_every_sample():
    found = {}
    for name, sample in SAMPLES.items():
        for region in ("float16", "bfloat16"):
            for first, others in [("float32",) * 2, (region,) * 2, (region, "float32")]:
                torch.set_autocast_dtype("cuda", getattr(torch, region))
                torch.set_autocast_enabled("cuda", True)  # the raw flag, which needs no GPU
                try:
                    answer = operators.run(name, in_dtypes(sample, first, others), "cuda")
                except Exception as error:
                    answer = f"{type(error).__name__}: {error}"
                found[name, region, first, others] = answer
    return found


@pytest.mark.long
def test_dtypes_are_those_that_cudas_own_rules_give_fake_tensors():
    def on_fake_tensors():
        logging.disable()  # torch logs each call that it cannot make
        with FakeTensorMode():
            return _dtypes_of_every_sample()

    expected = started(on_fake_tensors)()
    found = started(lambda: gpu.install() or _dtypes_of_every_sample())()
    # A fake tensor runs no kernel. So it takes dtypes that no device has a kernel for, and misses
    # the casts inside two kernels.
    with_a_rule = rules("cuda", torch.__version__)
    calls = [
        call
        for call, dtypes in expected.items()
        if isinstance(dtypes, list)
        and (call[0] in with_a_rule or isinstance(found[call], list))
        and "complex32" not in dtypes  # the CPU has few kernels for it, so we give complex64
        and call[0] not in ("pinverse", "_native_multi_head_attention")
    ]
    assert len(calls) > 900
    assert {call: found[call] for call in calls} == {call: expected[call] for call in calls}
