"""This calls an exported model in Java and the eager one here, and compares all that they give."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from parity_tests.export import situations
from parity_tests.export.batch import Batch
from parity_tests.export.exporter import export
from parity_tests.export.function import Setup
from parity_tests.export.situations import Situation
from parity_tests.processes.natives import wheel_libtorch
from python_ref._digest import digest
from tests.support import java_command


class RefusedInJava(Exception):
    pass


def built(build):
    torch.manual_seed(0)
    setup = Setup(*build())
    return setup, [Batch.of(batch, setup.model) for batch in setup.batches]


def exported(build, file, precision="bf16", batches=None):
    """Returns the notes. With `batches`, export sees only so many."""
    setup, all_batches = built(build)
    return export(setup, iter(all_batches[:batches]), precision, file)


@contextmanager
def started(folder):
    command = [*java_command(Path(__file__).with_name("Calls.java")), wheel_libtorch(), folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as jvm:
        yield Java(jvm, folder)


class Java:
    def __init__(self, jvm, folder):
        self._jvm, self._folder = jvm, folder

    def load(self, build, precision="bf16", batches=None):
        """Returns the model anew, and all its batches."""
        (self._folder / "model").unlink(missing_ok=True)
        self.notes = exported(build, self._folder / "model", precision, batches)
        self._ask("load")
        setup, all_batches = built(build)
        torch.manual_seed(1)
        return setup.model, all_batches

    def require_the_same(self, build, precision="bf16", batches=None):
        """Trains for two passes, and then calls the model in every other way."""
        model, all_batches = self.load(build, precision, batches)
        for batch in all_batches * 2:
            self.compare(model, batch, Situation(True, True, precision))
        self.compare(model, all_batches[0], Situation(True, False, precision))
        model.eval()
        may_lack_labels = situations.without_labels(all_batches[0], model) is not None
        for situation in situations.of_evaluation(precision, may_lack_labels):
            for batch in all_batches:
                given = batch if situation.has_labels else situations.without_labels(batch, model)
                self.compare(model, given, situation)

    def compare(self, model, batch, situation):
        got = self.call(batch, situation)
        expected = _bits(_in_python(model, batch.copy(), situation))
        differing = [name for name in expected | got if expected.get(name) != got.get(name)]
        assert not differing, f"In {situation}, these differ: {differing}"

    def call(self, batch, situation):
        save_file(batch.tensors, self._folder / "batch")
        (self._folder / "results").unlink(missing_ok=True)
        self._ask(f"{situation.training} {situation.gradients} {situation.precision.upper()}")
        return _bits(load_file(self._folder / "results"))

    def _ask(self, line):
        print(line, file=self._jvm.stdin, flush=True)
        answer = self._jvm.stdout.readline().strip()
        assert answer, "The JVM has ended."
        if answer != "ok":
            raise RefusedInJava(answer)


def _in_python(model, batch, situation):
    with situation.entered():
        results = batch.given_to(model)
    loss = next(iter(results.values()))
    if situation.training and loss.requires_grad:
        model.zero_grad()
        loss.sum().backward()
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                if (gradient := parameter.grad) is not None:
                    results |= {f"{name}.grad": gradient, name: parameter.add_(gradient * -0.01)}
    return results | {f"buffer {i}": buffer for i, buffer in enumerate(model.buffers())}


def _bits(tensors):
    return {name: (it.dtype, it.shape, digest(it)) for name, it in tensors.items()}
