"""This writes a model as one file that Java's ExportedModel runs."""

import json
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export.graph_signature import InputKind

from parity_tests.errors import CouldNotRun
from parity_tests.export.script import CODES, Script
from parity_tests.export.sizes import Sizes
from parity_tests.export.trial import Compiled, Region, Trial
from parity_tests.export.weights import Weights
from parity_tests.processes.user_code import users_code
from python_ref._files.kinds import MODEL, MODEL_FORMAT
from python_ref._files.output import Output
from python_ref.checkpoint import _file
from python_ref.workloads.trainer import DTYPES

VERSION = "1"


def export(
    model: nn.Module, batches: Sequence[list[Tensor]], precision: str, file: Path
) -> list[str]:
    """Tries it on these batches first. Returns what there is to say about it."""
    dtype = DTYPES[precision]
    region = partial(torch.autocast, "cpu", dtype, enabled=dtype is not None)
    weights = Weights(model)
    if odd := [t.dtype for t in (*batches[0], *weights.present()) if t.dtype not in CODES]:
        raise CouldNotRun(f"Tensors of {odd[0]} cannot be exported. Convert them to another dtype.")
    at_rest = sum(not module.training for module in model.modules())
    with _left_as_it_was(model, weights):
        graphs = [_Graph("training", model, weights, region, batches)]
        model.eval()
        graphs.append(_Graph("evaluation", model, weights, region, batches[:1]))
    description = {
        "precision": precision,
        "libtorch": torch.__version__.partition("+")[0],
        "weights": [weight.described() for weight in weights.all],
        "source": "".join(graph.source() for graph in graphs),
        **{graph.name: graph.script.outline for graph in graphs},
    }
    tensors = {weight.name: weight.original for weight in weights.all}
    metadata = {"format": MODEL_FORMAT, "version": VERSION, "model": json.dumps(description)}
    _file.write(Output(file, MODEL), tensors, metadata)
    notes = [f"Its inputs are {graphs[0].sizes}, where each n is free."]
    for graph in graphs:
        if not graph.sizes.takes_one_row:
            notes.append(f"A batch of one row is refused in {graph.name}.")
    if at_rest:
        notes.append(f"{at_rest} modules are in evaluation mode, and stay so in training.")
    return notes


@contextmanager
def _left_as_it_was(model: nn.Module, weights: Weights) -> Iterator[None]:
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng([]))
        undo.callback(weights.restore)
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        for parameter in model.parameters():
            undo.callback(setattr, parameter, "grad", parameter.grad)
        yield


class _Graph:
    """This is the graph of the model in its present mode. It is tried as it is made."""

    def __init__(
        self, name: str, model: nn.Module, weights: Weights, region: Region,
        batches: Sequence[list[Tensor]],
    ) -> None:  # fmt: skip
        self.name, self._weights = name, weights
        self._new_trial = partial(Trial, model, weights, region)
        example = _with_two_rows(batches[0])
        program = _exported(model, example, region)
        arguments, inputs = [], list[Any]()
        nodes = program.graph.find_nodes(op="placeholder")
        for spec, node in zip(program.graph_signature.input_specs, nodes, strict=True):
            if spec.kind is InputKind.USER_INPUT:
                arguments.append(f"t[{len(inputs)}]")
                inputs.append(node.meta["val"])
            elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
                arguments.append(f"w[{weights.index_of(spec.target)}]")
            elif spec.kind is InputKind.CONSTANT_TENSOR:
                arguments.append(f"w[{weights.add_constant(program.constants[spec.target])}]")
            else:
                raise CouldNotRun(
                    f"{spec.target} is no tensor, and so cannot be exported. Take it out."
                )
        self.sizes = Sizes(inputs)
        self.script = Script(name, program.graph_module, arguments, len(inputs))
        self._try(batches, example)

    def source(self) -> str:
        checks = self.sizes.source(f"{self.name}_refusal", list(self._weights.present()))
        return "".join(f"{line}\n" for line in (*checks, *self.script.source()))

    def _try(self, batches: Sequence[list[Tensor]], example: list[Tensor]) -> None:
        try:
            compiled = Compiled(self.source(), self.script.outline)
        except RuntimeError as error:
            line = str(error).partition("<--- HERE")[0].splitlines()[-2:][0].strip()
            raise CouldNotRun(
                f"TorchScript cannot compile `{line[:200]}`. Write that with other operators."
            ) from None
        shorter, one_row = (self.sizes.shortened(example, to_one_row=it) for it in (False, True))
        for batch in (example, *batches[1:], shorter):
            if compiled.call(f"{self.name}_refusal", list(self._weights.present()), batch):
                continue
            try:
                with users_code("model(*batch)"):
                    trial = self._new_trial(batch)
            except CouldNotRun:
                if batch is shorter:  # since we have cut it, an index may be out of range now
                    continue
                raise
            if difference := trial.difference(compiled):
                raise CouldNotRun(
                    f"The {self.name} graph does not give eager torch's bits: {difference}. Export "
                    "loses custom backward passes, gradient hooks, and what Python itself keeps or "
                    "draws. Write that part without them."
                )
        with suppress(Exception):  # batch norm, for one, may need two rows
            self.sizes.takes_one_row = not self._new_trial(one_row).difference(compiled)


def _with_two_rows(batch: list[Tensor]) -> list[Tensor]:
    """Export takes a size of 1 for a constant."""
    if batch[0].shape[:1] != (1,):
        return batch
    return [torch.cat([tensor] * 2) if tensor.shape[:1] == (1,) else tensor for tensor in batch]


def _exported(model: nn.Module, example: list[Tensor], region: Region) -> Any:
    free: Any = torch.export.ShapesCollection()
    for tensor in example:
        free[tensor] = [torch.export.Dim.AUTO] * tensor.dim()
    try:
        # In the region, since a dtype that the model reads becomes a constant.
        with region():
            return torch.export.export(model, tuple(example), dynamic_shapes=free, strict=False)
    except Exception as error:
        names = {id(module): name or "The model" for name, module in model.named_modules()}
        where = "The model"
        for frame, line in traceback.walk_tb(error.__traceback__):
            module = frame.f_locals.get("self")
            if id(module) in names and not frame.f_code.co_filename.endswith("module.py"):
                place = f"{frame.f_code.co_filename}, line {line}"
                where = f"{names[id(module)]} ({type(module).__name__}, at {place})"
        reason = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:300]
        raise CouldNotRun(
            f"{where} cannot be exported.\n    {reason}\nWrite it so that torch.export takes it: "
            "for one, no `if` may depend on a tensor's values."
        ) from None
