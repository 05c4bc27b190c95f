"""A model has eager torch's bits in Java, or is refused with the true cause."""

import gc
import json
import time

import pytest
import torch
from safetensors import safe_open
from torch import nn

from parity_tests.errors import CouldNotRun
from parity_tests.export import optimizers, sample
from parity_tests.export.batch import Batch
from parity_tests.export.child import Source
from parity_tests.export.exporter import export
from parity_tests.export.function import Setup
from parity_tests.export.situations import Situation
from tests.export.beside_java import RefusedInJava, built, exported
from tests.export.models import exact, refused
from tests.export.models.small import Calling, around, builders_in, given

EXACT, REFUSED = builders_in(exact), builders_in(refused)
TRAINING = Situation(True, True, "bf16")
# In a low precision, eager torch's own LSTM and its fast path need a processor with instructions.
ONLY_IN_FP32 = ("last_state_of_an_lstm", "encoder_with_a_fast_path")
SLOW = (
    "gru", "packed_lstm", "encoder_decoder", "channels_last", "spectral_norm", "arithmetic",
    "weight_norm_by_a_hook", "indexing", "ctc_loss",
)  # fmt: skip


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * (name in SLOW)) for name in EXACT]
)
def test_a_model_is_exact(java, name):
    java.require_the_same(EXACT[name], "fp32" if name in ONLY_IN_FP32 else "bf16")


@pytest.mark.long
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", [name for name in EXACT if name not in ONLY_IN_FP32])
def test_a_model_is_exact_in_the_other_precisions(java, name, precision):
    java.require_the_same(EXACT[name], precision)


@pytest.mark.parametrize(
    "name", ["arithmetic_on_sizes", "indexing", "cache_by_size", "contiguous_for_some_sizes"]
)
def test_one_batch_gives_the_graph_for_other_sizes(java, name):
    model, _ = java.load(EXACT[name], batches=1)
    for rows in (9, 1, 5):
        java.compare(model, Batch.of(torch.randn(rows, 4), model), TRAINING)


def test_the_comparison_with_java_can_fail(java):
    model, (batch, *_) = java.load(exact.signs_of_zero)
    model.body[1].function = lambda module, x: x
    with pytest.raises(AssertionError, match="these differ"):
        java.compare(model, batch, TRAINING)


@pytest.mark.parametrize("name", REFUSED)
def test_a_model_is_refused_with_its_cause(name, tmp_path):
    with pytest.raises(CouldNotRun, match=REFUSED[name].__doc__):
        exported(REFUSED[name], tmp_path / "model")
    assert list(tmp_path.iterdir()) == []


def asserting(module, x):
    assert x.abs().max() < 50
    return x


def asserting_in_torch(module, x):
    torch._assert_async(x.abs().max() < 50, "It is too large.")
    return x


@pytest.mark.parametrize(
    ("function", "batch", "words"),
    [
        (asserting, torch.full((4, 4), 1e4), r"value is True.*test_models\.py"),
        (asserting_in_torch, torch.full((4, 4), 1e4), "It is too large"),
        (lambda _, x: -x if x.abs().sum() > 99 else x, torch.ones(4, 4) * 1e4, "value is False"),
        (lambda _, x: x * 2 if len(x) > 8 else x, torch.ones(9, 4), r"size\(0\) > 8\) is False"),
        (lambda _, x: torch.stack([*x]), torch.ones(9, 4), "number of parts is 4 or 3 or 2 or 1"),
        (lambda _, x: x * {str(n): n for n in range(10)}[f"{len(x)}"], torch.ones(9, 4), "is 4 or"),
    ],
)
def test_java_refuses_a_batch_that_would_take_an_unseen_path(java, function, batch, words):
    model, (seen, *_) = java.load(around(function))
    java.compare(model, seen, TRAINING)
    with pytest.raises(RefusedInJava, match=words):
        java.call(Batch.of(batch, model), TRAINING)


def test_weights_keep_the_alignment_that_a_mapped_file_gave_them(java):
    """For one row, BLAS then sums in another order. The address shows it on any processor."""

    def build():
        layer = nn.Linear(96, 96)
        layer.weight.data = torch.randn(6 + 96 * 96)[6:].view(96, 96)
        by_address = Calling(lambda module, x: x + layer.weight.data_ptr() % 64)
        model, optimizer, batches = given(nn.Sequential(layer, by_address), [96])
        return model, optimizer, [*batches, torch.randn(1, 96)]

    java.require_the_same(build, "fp32")


def test_another_default_dtype_goes_to_java(java):
    torch.set_default_dtype(torch.float64)
    try:
        java.require_the_same(around(lambda module, x: x + torch.rand(4)), "fp32")
    finally:
        torch.set_default_dtype(torch.float32)


def test_what_only_evaluation_does_wrong_stops_only_evaluation(java):
    build = around(lambda module, x: x if module.training else x / float(x.detach().std()))
    model, (batch, *_) = java.load(build)
    assert "Java refuses evaluation" in java.notes[-1]
    java.compare(model, batch, TRAINING)
    with pytest.raises(RefusedInJava, match="takes a tensor's value into Python"):
        java.call(batch, Situation(False, False, "fp32"))


def test_what_the_garbage_collector_calls_is_not_taken_for_the_model(tmp_path):
    def makes_garbage(module, x):
        return x * len([[] for _ in range(5000)])

    gc.callbacks.append(lambda *_: time.time())
    try:
        notes = exported(around(makes_garbage), tmp_path / "model", batches=1)
    finally:
        gc.callbacks.pop()
    assert (len(notes), gc.isenabled()) == (1, True)


def test_a_graph_does_not_name_the_cpu(tmp_path):
    exported(exact.arithmetic, tmp_path / "model")
    graphs = json.dumps(
        json.loads(safe_open(tmp_path / "model", "pt").metadata()["model"])["graphs"]
    )
    assert '"device": "model"' in graphs
    assert "cpu" not in graphs


def test_export_leaves_the_model_and_torch_as_they_were(tmp_path):
    setup, batches = built(sample.build)
    model = setup.model
    model.layer.eval()

    def facts():
        tensors = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
        modes = [module.training for module in model.modules()]
        gradients = [parameter.grad for parameter in model.parameters()]
        return (
            tensors,
            modes,
            gradients,
            torch.get_rng_state().tolist(),
            {**vars(torch.Tensor)},
            len,
        )

    before = facts()
    notes = export(setup._replace(scheduler=None), iter(batches[:1]), "fp32", tmp_path / "model")
    assert facts() == before
    assert "modules in evaluation mode" in notes[-1]


def with_batches_that_move_an_attribute():
    model, optimizer, batches = around(lambda module, x: x * module.calls)()

    def counted():
        for model.body[1].calls, batch in enumerate(batches):
            yield batch

    return model, optimizer, counted()


def with_other_keys_later():
    model, optimizer, batches = exact.mappings_and_a_loss_by_name()
    return model, optimizer, [batches[0], batches[1] | {"smoothing": 0.2}]


def with_a_path_for_each_batch():
    model, optimizer, _ = around(lambda module, x: x * int(x.detach().sum() * 1000))()
    return model, optimizer, torch.randn(99, 2, 4)


def only_a_model():
    return nn.Linear(4, 4)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (
            "with_batches_that_move_an_attribute",
            r"Reading the batches changes model\.body\.1\.calls",
        ),
        ("with_other_keys_later", r"One batch has .*smoothing=0\.1.*another .*smoothing=0\.2"),
        ("with_a_path_for_each_batch", r"more than 32 paths.*test_models\.py"),
        ("only_a_model", r"returned a Linear.*\(model, optimizer, batches\)"),
        ("missing", "has no function named missing"),
    ],
)
def test_a_function_is_refused_with_its_cause(name, words, tmp_path):
    def run(source):
        source.start(f"{__name__}:{name}", seed=0, threads=1)
        source.export(tmp_path / "model", "fp32")

    with pytest.raises(CouldNotRun, match=words):
        run(Source())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"optimizer": torch.optim.Adagrad}, "Java has no optimizer Adagrad"),
        ({"maximize": True}, "Adam has no maximize"),
    ],
)
def test_an_optimizer_that_java_lacks_is_refused(options, words):
    with pytest.raises(CouldNotRun, match=words):
        optimizers.describe(Setup(*given(nn.Linear(4, 4), [4], **options)))
