"""This goes through every way of calling a model, and gets a graph or a refusal for each."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain

import torch

from parity_tests.export import modes, outside, situations
from parity_tests.export.batch import Batch
from parity_tests.export.capture.python_state import State
from parity_tests.export.capture.tape import Shared
from parity_tests.export.explorer import Explorer
from parity_tests.export.function import Setup
from parity_tests.export.graph import Graph
from parity_tests.export.refusal import KeptInPython, Refusal
from parity_tests.export.situations import Situation

_BATCHES_WITH_NOTHING_NEW = 8
Inputs = tuple[tuple[str, torch.dtype, int], ...]


@dataclass
class Call:
    situation: Situation
    inputs: Inputs
    graph: Graph = field(default_factory=Graph)
    refusal: str = ""


class Survey:
    def __init__(self, setup: Setup, precision: str, shared: Shared) -> None:
        self._setup, self._precision, self._shared = setup, precision, shared
        self._calls: dict[tuple[Situation, Inputs], Call] = {}
        self._telling: list[Batch] = []  # the user's batches that took a new path in training

    def run(self, batches: Iterator[Batch]) -> list[Call]:
        """Training must be exact, and comes first. The model is left as it was."""
        model, weights = self._setup.model, self._shared.weights
        outside.require_no_hooks(model, self._setup.optimizer)
        with self._left_as_it_was():
            explorer = Explorer(model, self._shared)
            self._train(explorer, batches)
            self._try(explorer, Situation(True, False, self._precision))
            explorer.require_no_history()
            if self._setup.scheduler:
                outside.require_only_rates_scheduled(self._setup.scheduler, explorer.state, weights)
            modes.require_a_plain_train(model, weights)
            self._evaluate()
        return list(self._calls.values())

    def _train(self, explorer: Explorer, batches: Iterator[Batch]) -> None:
        situation = Situation(True, True, self._precision)
        quiet, kinds = 0, set[object]()
        for batch in batches:
            # Later batches count only if they are unusual, as the last of an epoch is.
            kind = (_inputs_of(batch), next(iter(batch.tensors.values())).shape[:1])
            if quiet < _BATCHES_WITH_NOTHING_NEW or kind not in kinds:
                outside.require_unmoved("Reading the batches", explorer.state, self._shared.weights)
                is_new = explorer.add(self._call(situation, batch).graph, situation, batch)
                self._telling += [batch] * is_new
                quiet = 0 if is_new else quiet + 1
                kinds.add(kind)
        outside.require_unmoved("Reading the batches", explorer.state, self._shared.weights)
        first = self._telling[0]
        variants = chain(situations.variants_of(first), situations.shortened(first))
        self._complete(explorer, situation, self._telling, variants)

    def _evaluate(self) -> None:
        model = self._setup.model
        may_lack_labels = situations.without_labels(self._telling[0], model) is not None
        ways = list(situations.of_evaluation(self._precision, may_lack_labels))
        with self._refusing(ways, Refusal):
            modes.require_a_plain_eval(model, self._shared.weights)
            model.eval()
            explorer = Explorer(model, self._shared)
            # A cache may keep the dtype of its first call. That spoils only the second precision.
            for precision in dict.fromkeys((self._precision, "fp32")):
                alike = [way for way in ways if way.precision == precision]
                with self._refusing(alike, KeptInPython):
                    for situation in alike:
                        self._try(explorer, situation)
                    explorer.require_no_history()

    def _try(self, explorer: Explorer, situation: Situation) -> None:
        """What is refused here stops only this way of calling."""
        batches = self._batches_for(situation)
        with self._refusing([situation], Refusal):
            for batch in batches:
                explorer.add(self._call(situation, batch).graph, situation, batch)
            self._complete(explorer, situation, batches, situations.variants_of(batches[0]))

    def _complete(
        self, explorer: Explorer, situation: Situation, batches: list[Batch], made: Iterable[Batch]
    ) -> None:
        for batch in made:
            with suppress(Refusal):  # the batch is our own, and Java will refuse one like it
                explorer.add(self._call(situation, batch).graph, situation, batch)
        for batch in {_inputs_of(batch): batch for batch in batches}.values():
            explorer.settle(self._call(situation, batch).graph, situation, batch)

    @contextmanager
    def _refusing(self, ways: list[Situation], kind: type[Exception]) -> Iterator[None]:
        """An error of that kind becomes Java's answer to these ways of calling."""
        try:
            yield
        except kind as reason:
            for situation in ways:
                for batch in self._batches_for(situation):
                    self._call(situation, batch).refusal = str(reason)

    def _batches_for(self, situation: Situation) -> list[Batch]:
        if situation.has_labels:
            return self._telling
        unlabelled = (situations.without_labels(it, self._setup.model) for it in self._telling)
        return list(filter(None, unlabelled))

    def _call(self, situation: Situation, batch: Batch) -> Call:
        key = (situation, _inputs_of(batch))
        return self._calls.setdefault(key, Call(*key))

    @contextmanager
    def _left_as_it_was(self) -> Iterator[None]:
        model = self._setup.model
        with ExitStack() as undo:
            undo.callback(self._shared.weights.restore)
            undo.callback(State(model).restore)
            for parameter in model.parameters():
                undo.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None
            yield


def _inputs_of(batch: Batch) -> Inputs:
    return tuple((name, tensor.dtype, tensor.dim()) for name, tensor in batch.tensors.items())
