"""What a model does in train(), in eval() or only in evaluation is exported, or refused."""

import pytest
import torch
from torch import nn

from parity_tests.errors import CouldNotRun
from parity_tests.export.situations import Situation
from tests.export.beside_java import RefusedInJava, exported
from tests.export.models.small import Calling, given

TRAINING = Situation(True, True, "bf16")
EVALUATION, IN_FLOAT32 = Situation(False, False, "bf16"), Situation(False, False, "fp32")


class Switching(Calling):
    def __init__(self, on_switch, function):
        super().__init__(function)
        self.on_switch, self.inner, self.cache = on_switch, nn.Dropout(), {}

    def train(self, mode=True):
        super().train(mode)
        self.on_switch(self, mode)
        return self


def switching(on_switch, function=lambda module, x: module.inner(x) * module.weight):
    return lambda: given(nn.Sequential(nn.Linear(4, 4), Switching(on_switch, function)), [4])


def keeps_a_part_at_rest(module, mode):
    module.inner.eval()


def merges_an_adapter_that_is_still_0(module, mode):
    if not mode:
        module.weight.data += module.mean


def keeps_a_copy(module, mode):
    module.kept = None if mode else module.weight.detach() * 2


def counts_evaluations(module, mode):
    module.calls += not mode


def fails(module, mode):
    assert mode, "no"


def cached_in_evaluation(module, x):
    if module.training:
        return x * module.weight
    if not module.cache:
        module.cache["weight"] = module.weight * 1
    return x * module.cache["weight"]


def cached_in_its_first_dtype(module, x):
    if not module.cache:
        module.cache["angles"] = torch.arange(4.0).cos().to(x.dtype)
    return x * module.cache["angles"]


def clears_the_cache(module, mode):
    module.cache = {}


@pytest.mark.parametrize(
    ("on_switch", "words"),
    [
        (keeps_a_part_at_rest, r"train\(\) changes model\.body\.1\.inner\.training"),
        (lambda module, mode: module.mean.zero_(), r"train\(\) uses or changes body\.1\.mean"),
        (lambda module, mode: setattr(module, "mean", torch.zeros(4)), r"train\(\) changes .*mean"),
    ],
)
def test_a_train_that_does_more_is_refused(on_switch, words, tmp_path):
    with pytest.raises(CouldNotRun, match=words):
        exported(switching(on_switch), tmp_path / "model")


def test_it_is_exact_once_the_function_has_called_it(java):
    def build():
        model, *rest = switching(keeps_a_part_at_rest)()
        return model.train(), *rest

    java.require_the_same(build)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (switching(merges_an_adapter_that_is_still_0), r"eval\(\) uses or changes body\.1\.weight"),
        (switching(keeps_a_copy), r"eval\(\) uses or changes body\.1\.weight"),
        (switching(counts_evaluations), r"eval\(\) .* changes model\.body\.1\.calls"),
        (switching(fails), r"eval\(\) fails: AssertionError"),
        (switching(clears_the_cache, cached_in_evaluation), r"A call changes .*cache\['weight'\]"),
    ],
)
def test_an_evaluation_that_does_more_stops_only_evaluation(java, build, words):
    model, (batch, *_) = java.load(build)
    java.compare(model, batch, TRAINING)
    with pytest.raises(RefusedInJava, match=words):
        java.call(batch, EVALUATION)


def test_a_cache_that_keeps_its_dtype_stops_only_the_other_precision(java):
    model, (batch, *_) = java.load(switching(clears_the_cache, cached_in_its_first_dtype))
    java.compare(model, batch, TRAINING)
    java.compare(model.eval(), batch, EVALUATION)
    with pytest.raises(RefusedInJava, match=r"A call changes .*cache\['angles'\]"):
        java.call(batch, IN_FLOAT32)
