"""This writes a model as one file that Java's ExportedModel runs."""

import json
from pathlib import Path
from typing import Any

import torch

from parity_tests.errors import CouldNotRun
from parity_tests.export import settings
from parity_tests.export.capture.tape import Shared
from parity_tests.export.graph import finished
from parity_tests.export.nodes import every_node, name_of, references
from parity_tests.export.survey import Call
from parity_tests.export.weights import Weight, require_apart
from python_ref._files.kinds import MODEL, MODEL_FORMAT
from python_ref._files.output import Output
from python_ref.checkpoint import _file

VERSION = "2"
_LARGEST_HEADER = 30 * 2**20  # readers take 32 MiB, and the list of tensors needs some


def write(
    file: Path, precision: str, calls: list[Call], shared: Shared, pretrained: object
) -> None:
    weights = _needed(shared.weights.all, calls)
    require_apart(weights)
    indices = {weight.index: index for index, weight in enumerate(weights)}
    graphs: list[Any] = []

    def described(call: Call) -> dict[str, Any]:
        way = call.situation._asdict() | {"inputs": _inputs(call)}
        del way["has_labels"]
        if call.refusal:
            return way | {"refusal": call.refusal}
        if (nodes := finished(call.graph.nodes, indices.__getitem__)) not in graphs:
            graphs.append(nodes)
        return way | {"graph": graphs.index(nodes)}

    description = {
        "precision": precision,
        "libtorch": torch.__version__.partition("+")[0],
        "settings": settings.present(),
        "weights": [weight.described() for weight in weights],
        "calls": list(map(described, calls)),
        "graphs": graphs,
        "places": [place._asdict() for place in shared.indices],
        "pretrained": pretrained,
    }
    text = json.dumps(description, separators=(",", ":"))
    if len(json.dumps(text)) > _LARGEST_HEADER:
        raise CouldNotRun(
            "The graphs take more than the limit of 30 MiB. Replace the model's longest Python "
            "loop with an operator over the whole tensor."
        )
    tensors = {weight.name: weight.original for weight in weights}
    metadata = {"format": MODEL_FORMAT, "version": VERSION, "model": text}
    _file.write(Output(file, MODEL), tensors, metadata)


def _needed(weights: list[Weight], calls: list[Call]) -> list[Weight]:
    nodes = (node for call in calls if not call.refusal for node in every_node(call.graph.nodes))
    used = {index for node in nodes for index in references(node["args"], "weight")}
    return [weight for weight in weights if weight.role != "constant" or weight.index in used]


def _inputs(call: Call) -> list[dict[str, Any]]:
    return [
        {"name": name, "dtype": name_of(dtype), "rank": rank} for name, dtype, rank in call.inputs
    ]
