"""Export must refuse each of these. Its docstring is a pattern for the true cause."""

import itertools
import random
import threading
import time

import numpy
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.export.models.small import around, changed, given

CALLS = 0


@around
def layer_drop_from_python(module, x):
    r"""body\.1 \(Calling\), at refused\.py:\d+, draws from Python's random generator"""
    return x if random.random() < 1e-9 else x * 2


@around
def layer_drop_from_numpy(module, x):
    r"""at refused\.py:\d+, draws from NumPy's random generator"""
    return x if numpy.random.uniform() < 1e-9 else x * 2


@around
def new_generator_of_numpys(module, x):
    """draws from Python's random generator"""
    return x if numpy.random.default_rng().uniform() < 1e-9 else x * 2


def kept_generator_of_numpys():
    r"""changes .*generator in Python"""
    generator = numpy.random.default_rng(0)
    return around(lambda module, x: x if generator.uniform() < 1e-9 else x * 2)()


@around
def rare_branch_on_chance(module, x):
    """decides in Python on torch's random numbers"""
    return x if torch.rand(()) < 1e-6 else x * 2


@around
def generator_of_its_own(module, x):
    """generator of its own"""
    return x + torch.rand(4, generator=torch.Generator())


@around
def seed_in_forward(module, x):
    """seeds a generator"""
    torch.default_generator.manual_seed(0)
    return x


@around
def clock(module, x):
    """reads the clock"""
    return x if time.time() > 0 else -x


@around
def late_term_by_an_attribute(module, x):
    r"""changes model\.body\.1\.calls in Python"""
    module.calls += 1
    return x * 2 if module.calls > 100 else x


@around
def late_term_by_a_global(module, x):
    r"""changes .*refused\.CALLS in Python"""
    global CALLS
    CALLS += 1
    return x * 2 if CALLS > 100 else x


def late_term_by_a_closure():
    r"""changes .*\.calls in Python"""
    calls = itertools.count()
    return around(lambda module, x: x * 2 if next(calls) > 100 else x)()


def batch_norm_with_no_momentum():
    r"""makes a Python number of body\.num_batches_tracked, which each call may change"""
    return given(nn.BatchNorm1d(4, momentum=None), [4])


@around
def late_term_by_a_buffer(module, x):
    r"""decides in Python on body\.1\.mean, which each call may change"""
    module.mean += 1
    return x * 2 if module.mean[0] > 100 else x


@around
def late_term_by_a_plain_tensor(module, x):
    r"""changes model\.body\.1\.kept in Python"""
    module.kept = torch.zeros(()) if module.kept is None else module.kept + 1
    return x * (1 + (module.kept > 100))


@around
def state_from_the_last_batch(module, x):
    """uses a tensor that an earlier call has left"""
    last, module.kept = module.kept, x.detach().mean(0)
    return x if last is None else x + 0 * last


@around
def cache_of_a_trained_weight(module, x):
    """uses a tensor that an earlier call has left"""
    if module.kept is None:
        module.kept = module.weight.detach().exp()
    return x * module.kept


@around
def longest_batch_so_far(module, x):
    r"""changes model\.body\.1\.calls in Python"""
    module.calls = max(module.calls, len(x))
    return x / module.calls


@changed
def attribute_that_a_scheduler_moves(layers, optimizer):
    r"""The scheduler changes model\.body\.1\.calls"""

    def rate(step):
        layers[1].calls = step // 5000
        return 1

    return torch.optim.lr_scheduler.LambdaLR(optimizer, rate)


@changed
def two_weights_in_one_storage(layers, optimizer):
    r"""body\.0\.weight and body\.2\.weight are two tensors in the same memory"""
    layers[2].weight.data = layers[0].weight.data.t()


@changed
def view_of_a_weight_in_an_attribute(layers, optimizer):
    """two tensors in the same memory"""
    layers[1].kept = layers[0].bias.detach()
    layers[1].function = lambda module, x: x * module.kept


@changed
def hook_on_a_parameter(layers, optimizer):
    r"""body\.0\.weight has a gradient hook"""
    layers[0].weight.register_hook(lambda gradient: gradient.clamp(-1e9, 1e9))


@changed
def hook_on_a_module(layers, optimizer):
    r"""body\.2 has a backward hook"""
    layers[2].register_full_backward_hook(lambda *arguments: None)


@changed
def hook_on_the_optimizer(layers, optimizer):
    """The optimizer has a hook"""
    optimizer.register_step_post_hook(lambda *arguments: layers[0].weight.data.clamp_(-9, 9))


class _Two(nn.Linear):
    def forward(self, x):
        second = super().forward(x)
        second.register_hook(torch.neg)
        return self.weight.sum(), second


def hook_on_a_second_output():
    r"""refused\.py:\d+, puts a gradient hook on a tensor"""
    return _Two(4, 4), *given(nn.Linear(4, 4), [4])[1:]


class _Clipping(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient.clamp(-1e9, 1e9)


@around
def custom_backward(module, x):
    """custom autograd function _Clipping"""
    return _Clipping.apply(x)


@torch.library.custom_op("mine::double", mutates_args=())
def _double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@around
def custom_operator(module, x):
    r"""body\.1 \(Calling\).*calls mine\.double\.default, which Java does not run"""
    return x + _double(x.detach())


@around
def through_numpy(module, x):
    """memory through numpy"""
    return x + torch.from_numpy(x.detach().float().numpy())


@around
def value_as_a_float(module, x):
    """takes a tensor's value into Python"""
    return x / float(x.detach().std())


@around
def gradient_penalty(module, x):
    """runs a backward pass"""
    return x + torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0]


@around
def caught_error(module, x):
    """catches the error of an operator"""
    try:
        return torch.linalg.cholesky(-torch.eye(4)) @ x
    except RuntimeError:
        return x


@around
def work_on_another_thread(module, x):
    """differs from one call to the next"""
    results = []
    thread = threading.Thread(target=lambda: results.append(x.detach() * 2))
    thread.start()
    thread.join()
    return x + results[0]


@around
def setting_changed_in_forward(module, x):
    """global setting flash_attention"""
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        return x + 1


@around
def checkpoint_that_moves_a_buffer_twice(module, x):
    r"""the new value of body\.1\.mean differs.*checkpoint"""
    return checkpoint(lambda x: x.add(module.mean.add_(1) * 0).sin(), x, use_reentrant=False)


@around
def error_of_its_own(module, x):
    r"""(?s)fails on a batch.*refused\.py.*ValueError: Too few"""
    raise ValueError("Too few")


def lazy_layer():
    r"""body\.weight is lazy"""
    return given(nn.LazyLinear(4), [4])


def batch_of_texts():
    """A batch has a list as its x"""
    return *given(nn.Linear(4, 4), [4])[:2], [{"x": ["a text"]}]


def _cubed(x):
    return x * x * x


def scripted_values():
    r"""at refused\.py:\d+, runs TorchScript"""
    scripted = torch.jit.script(_cubed)
    return around(lambda module, x: scripted(x))()
