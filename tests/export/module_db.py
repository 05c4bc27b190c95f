"""This exports torch's own samples of its modules, runs them in Java, and prints the outcomes.

It has a process to itself, since importing those samples changes torch's global flags.
"""

import copy
import json
import sys
import warnings
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.testing._internal.common_modules import module_db
from torch.utils import _pytree

from parity_tests.errors import CouldNotRun
from parity_tests.export.situations import Situation
from tests.export import beside_java

SAMPLES = 4  # of each module, spread over its list


class Sampled(nn.Module):
    """Its weight gives every module a gradient, and leaves the sample's values as they are."""

    def __init__(self, module, leaves, structure):
        super().__init__()
        self.module, self.leaves, self.structure = module, leaves, structure
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, first, *others):
        zero = self.weight - self.weight.detach()
        given = iter([first + zero if first.is_floating_point() else first, *others])
        leaves = [next(given) if leaf is ... else leaf for leaf in self.leaves]
        args, kwargs = _pytree.tree_unflatten(leaves, self.structure)
        results = _pytree.tree_leaves(self.module(*args, **kwargs))
        tensors = [it for it in results if isinstance(it, torch.Tensor)]
        return sum(it.float().sin().sum() for it in tensors), *tensors


def build(info, sample):
    made, called = copy.deepcopy((sample.constructor_input, sample.forward_input))
    leaves, structure = _pytree.tree_flatten((called.args, called.kwargs))
    blanks = [... if torch.is_tensor(leaf) else leaf for leaf in leaves]
    model = Sampled(info.module_cls(*made.args, **made.kwargs), blanks, structure)
    model.float()  # fractional pooling's samples are always float64
    batch = tuple(filter(torch.is_tensor, leaves))
    if info.is_lazy:
        model(*batch)
    return model, None, [batch]


def outcome(java, build, precision):
    try:
        setup, (batch,) = beside_java.built(build)
        with Situation(True, True, precision).entered():
            loss = next(iter(batch.given_to(setup.model).values()))
        loss.backward()
    except (RuntimeError, ValueError, AssertionError):
        return "eager torch fails"
    try:
        java.require_the_same(build, precision)
    except (CouldNotRun, beside_java.RefusedInJava) as refusal:
        return f"refused: {refusal}"
    except (AssertionError, RuntimeError) as error:
        return f"wrong: {error}"
    return "exact"


def main(folder):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with beside_java.started(folder) as java:
        for info in module_db:
            torch.manual_seed(0)
            samples = info.module_inputs_func(
                info, device="cpu", dtype=torch.float32, requires_grad=False, training=True
            )
            for number in sorted({len(samples) * i // SAMPLES for i in range(SAMPLES)}):
                for precision in ("fp32", "bf16") if number == 0 else ("fp32",):
                    result = outcome(java, partial(build, info, samples[number]), precision)
                    print(json.dumps([f"{info.name} {number} {precision}", result]), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
