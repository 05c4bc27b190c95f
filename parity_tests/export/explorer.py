"""This finds the paths of a model in its present mode, and proves each against the eager model."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from parity_tests.export import trial
from parity_tests.export.batch import Batch
from parity_tests.export.capture.call import failures_named, record
from parity_tests.export.capture.origins import CHANCE
from parity_tests.export.capture.python_calls import Calls
from parity_tests.export.capture.python_state import State
from parity_tests.export.capture.tape import Shared
from parity_tests.export.graph import (
    Graph,
    Mismatch,
    fingerprint,
    in_words,
    is_boolean,
    is_two_sided,
)
from parity_tests.export.nodes import Node
from parity_tests.export.refusal import KeptInPython, Refusal, Unexplained
from parity_tests.export.situations import Situation

MOST_PATHS = 32
_CALLS_IN_A_ROW = 40
_BY_ARITHMETIC = "Compute with the tensor itself, or with its item() and plain arithmetic."
_IN_A_BUFFER = "Keep it in a registered buffer and compute with that, or pass it in as an input."


class Explorer:
    def __init__(self, model: nn.Module, shared: Shared) -> None:
        self._model, self._shared, self._weights = model, shared, shared.weights
        self.state = State(model)
        self._calls = Calls(shared, self.state)
        self._proven: set[tuple[str, str]] = set()
        self._history: list[tuple[Situation, Batch, trial.Results]] = []
        self._remembered: list[str] = []  # what a call leaves in Python for the next

    def add(self, graph: Graph, situation: Situation, batch: Batch) -> bool:
        """Tells whether the batch takes a new path. The model is left as it was."""
        with self._undone(keeps_state=True):
            try:
                path, results = self._record(situation, batch)
            finally:
                changed = self.state.restore()
        self._history.append((situation, batch, results))
        if changed:
            self._require_a_cache(situation, batch, changed, results)
        return self._take(graph, situation, batch, path)

    def settle(self, graph: Graph, situation: Situation, batch: Batch) -> None:
        """A branch on chance, or on a buffer that moves, will go both ways in any long run."""
        with self._undone():
            for _ in range(_CALLS_IN_A_ROW):
                if not (condition := self._unsettled(graph)) or not is_boolean(condition):
                    break
                with self._undone(to_the_start=False):
                    path, _ = self._record(situation, batch)
                self._take(graph, situation, batch, path, to_the_start=False)
                self._record(situation, batch)
                self.state.restore()
        if not (condition := self._unsettled(graph)):
            return
        place = self._shared.place_of(condition)
        causes = " and ".join([*(condition["origin"] & CHANCE), *self._moving_weights(condition)])
        if is_boolean(condition):
            raise Refusal(
                f"{place}, decides in Python on {causes}. After {_CALLS_IN_A_ROW} calls, some of "
                "its branches have still not run. Compute both sides, and choose with torch.where."
            )
        is_batch_norm = "num_batches_tracked" in causes
        raise Refusal(
            f"{place}, makes a Python number of {causes}. The graph cannot follow it into int(), "
            "float(), a function of math or the index of a list. "
            + ("Give batch norm a momentum." if is_batch_norm else _BY_ARITHMETIC)
        )

    def require_no_history(self) -> None:
        """Each path starts from the model as it was given. So a cache must change no result."""
        if not self._remembered:
            return
        with self._undone():
            for situation, batch, expected in (*self._history, *reversed(self._history)):
                with self._undone(keeps_state=True), failures_named(), situation.entered():
                    outputs = batch.copy().given_to(self._model)
                    self._weights.take_back_replaced()
                    if trial.of_outputs(outputs) != expected:
                        raise self._kept_in_python(self._remembered)

    def _take(
        self, graph: Graph, situation: Situation, batch: Batch, path: list[Node],
        to_the_start: bool = True,
    ) -> bool:  # fmt: skip
        if (situation.precision, fingerprint(path)) not in self._proven:
            path = self._repeatable(situation, batch, path, to_the_start)
            self._prove(situation, batch, path, to_the_start)
            self._proven.add((situation.precision, fingerprint(path)))
        paths = graph.paths
        with self._mismatch_named():
            graph.add(path)
        if graph.paths > MOST_PATHS:
            fork = next(node for node in graph.conditions() if node["op"] == "switch")
            raise Refusal(
                f"The model takes more than {MOST_PATHS} paths. They first part in "
                f"{self._shared.place_of(fork)}, where {in_words(fork)[:200]}. Write that without "
                "a Python loop or `if` on tensors, or pad the batches to a few sizes."
            )
        return graph.paths > paths

    def _record(self, situation: Situation, batch: Batch) -> tuple[list[Node], trial.Results]:
        path, outputs = record(self._model, batch, situation, self._shared, self._calls)
        return path, trial.of_outputs(outputs)

    def _require_a_cache(
        self, situation: Situation, batch: Batch, names: list[str], results: trial.Results
    ) -> None:
        """A call may leave something in Python, if the next leaves the same and gives the same."""
        self._remembered += names
        left = []
        with self._undone():
            for _ in range(2):
                with self._undone(keeps_state=True):
                    try:
                        _, again = self._record(situation, batch)
                    except Refusal as refusal:
                        raise self._kept_in_python(names, f"Then {refusal}") from None
                    left.append(self.state.changes())
        moving = [name for name in left[0] | left[1] if left[0].get(name) != left[1].get(name)]
        if moving or again != results:
            raise self._kept_in_python(moving or names)

    def _kept_in_python(self, names: list[str], detail: str = "") -> KeptInPython:
        return KeptInPython(
            f"A call changes {', '.join(list(dict.fromkeys(names))[:3])} in Python, and a graph "
            f"cannot carry that to the next call. {detail or _IN_A_BUFFER}"
        )

    def _repeatable(
        self, situation: Situation, batch: Batch, path: list[Node], to_the_start: bool
    ) -> list[Node]:
        """The first call may fill a cache that no one can see or empty, such as lru_cache."""
        for is_last in (False, True):
            with self._undone(to_the_start=to_the_start):
                again, _ = self._record(situation, batch)
            if fingerprint(again) == fingerprint(path):
                break
            if is_last:
                pair = next(it for it in zip(path, again, strict=False) if it[0] != it[1])
                raise self._unexplained(*pair)
            path = again
        return path

    def _prove(
        self, situation: Situation, batch: Batch, path: list[Node], to_the_start: bool
    ) -> None:
        with self._undone(to_the_start=to_the_start), failures_named():
            expected = trial.of_the_model(self._model, self._weights, situation, batch)
        with self._undone(to_the_start=to_the_start):
            try:
                got = trial.of_the_path(path, self._weights, situation, batch)
            except Exception as error:
                raise Refusal(f"The graph of {situation} fails in its trial: {error}") from None
        if what := trial.first_difference(expected, got):
            raise Refusal(
                f"The graph of {situation} does not give eager torch's bits: {what} differs. "
                "Something works outside torch's operators: compiled code, another thread, a hook "
                "on saved tensors, or a checkpoint around batch norm or with no input that needs "
                "a gradient. Write that part without it."
            )

    @contextmanager
    def _undone(self, to_the_start: bool = True, keeps_state: bool = False) -> Iterator[None]:
        """Afterwards, the weights are as export found them, or else as this block did."""
        moved = [] if to_the_start else [it for it in self._weights.all if it.is_written]
        values = [weight.tensor.detach().clone() for weight in moved]
        try:
            with torch.random.fork_rng([]):
                yield
        finally:
            if not keeps_state:
                self.state.restore()
            for weight in self._weights.restore():
                weight.is_written = True
            for weight, value in zip(moved, values, strict=True):
                weight.tensor.data = value

    def _unsettled(self, graph: Graph) -> Node | None:
        for condition in graph.conditions():
            will_vary = condition["origin"] >= CHANCE or self._moving_weights(condition)
            if will_vary and not is_two_sided(condition):
                return condition
        return None

    def _moving_weights(self, condition: Node) -> list[str]:
        weights = (it for it in self._weights.all if it.index in condition["origin"])
        return [
            f"{weight.name}, which each call may change" for weight in weights if weight.is_written
        ]

    @contextmanager
    def _mismatch_named(self) -> Iterator[None]:
        try:
            yield
        except Mismatch as mismatch:
            raise self._unexplained(*mismatch.args) from None

    def _unexplained(self, one: Node, other: Node) -> Unexplained:
        place = self._shared.place_of(other if "at" in other else one)
        return Unexplained(
            f"{place}, differs from one call to the next in {other['op']}, for no reason that a "
            "tensor shows. It may read a file, a cache or another thread's work. Pass that in as "
            "an input."
        )
